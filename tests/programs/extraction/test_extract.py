import datetime
import enum
import itertools

import pytest
from pydantic import BaseModel

import forkwright as fw
from forkwright.programs.extraction.pieces import split


class Invoice(BaseModel):
    vendor: fw.Quote
    due: datetime.date


class Topic(enum.Enum):
    BILLING = "billing"
    SHIPPING = "shipping"


INVOICES = [
    ("Acme Ltd asks for payment by 2024-05-17.", Invoice(vendor="Acme Ltd", due="2024-05-17")),
    ("Invoice from Borealis, due 2023-11-02.", Invoice(vendor="Borealis", due="2023-11-02")),
]
TICKETS = [
    ("I was charged twice.", Topic.BILLING),
    ("The invoice has the wrong sum.", Topic.BILLING),
    ("My parcel is late.", Topic.SHIPPING),
    ("The courier lost the box.", Topic.SHIPPING),
]


def test_a_record_comes_with_its_type_and_spans(client):
    text = "Invoice from Cobalt, due 2025-03-14."
    result = client.run(fw.extract(Invoice, examples=INVOICES)(text))
    assert result.value == result["value"] == Invoice(vendor="Cobalt", due="2025-03-14")
    assert result.details("value").fields["/vendor"].span == (13, 19)
    assert result.details("value").confidence > 0.5


def test_a_date_in_any_spelling_is_right_or_doubted(runtime):
    read = fw.extract(Invoice, examples=INVOICES)
    spellings = ["3/14/2025", "14.03.2025", "March 14, 2025", "14th of March 2025", "14-Mar-25", "3/1/2025"]
    *clear, ambiguous = runtime.map(read(f"Invoice from Cobalt, due {each}.") for each in spellings)
    assert [result.value.due for result in clear] == [datetime.date(2025, 3, 14)] * 5
    assert all(result.details("value").fields["/due"].confidence > 0.01 for result in clear)
    assert ambiguous.value.due in (datetime.date(2025, 3, 1), datetime.date(2025, 1, 3))
    assert ambiguous.details("value").fields["/due"].confidence <= 0.5


def test_an_enum_is_classified(client):
    classify = fw.extract(Topic, examples=TICKETS)
    results = list(client.map(map(classify, ["Where is my package?", "Why did you bill my card again?"])))
    assert [result.value for result in results] == [Topic.SHIPPING, Topic.BILLING]
    assert sum(results[0].details("value").probabilities.values()) == pytest.approx(1, abs=1e-4)


def test_a_text_without_a_record_gives_none(runtime):
    read = fw.extract(Invoice | None, examples=INVOICES)
    note, invoice = runtime.map(map(read, ["See you at lunch!", "Invoice from Cobalt, due 2025-03-14."]))
    assert (note.error, note.value, invoice.value.vendor) == (None, None, "Cobalt")


def test_many_examples_teach_where_a_field_ends(runtime):
    cities, days = (
        ["New York", "Oslo", "San Jose", "Lima", "Cape Town"],
        ["today", "next week", "on Monday", "soon"],
    )
    examples = [
        (f"fly to {city} {day} please", {"city": city, "when": day})
        for city, day in itertools.product(cities, days)
    ]
    quote = {"type": "string", "format": "quote"}
    read = fw.extract({"type": "object", "properties": {"city": quote, "when": quote}}, examples=examples)
    result = runtime.run(read("fly to Las Vegas on Friday please"))
    assert result.value == {"city": "Las Vegas", "when": "on Friday"}
    assert result.details("value").fields["/city"].span == (7, 16)


def test_a_document_of_five_contexts_is_read_in_pieces(model_name):
    filler = "The weather was mild, and the team went for a walk along the river.\n\n"
    document = filler * 70 + "Invoice from Cobalt, due 2025-03-14.\n\n" + filler * 50
    with fw.Runtime(model_name, device="cpu", max_context=384, kv_cache_tokens=4096) as runtime:
        result = runtime.run(fw.extract(Invoice, examples=INVOICES[1:])(document))
    assert result.value == Invoice(vendor="Cobalt", due="2025-03-14")
    assert document[slice(*result.details("value").fields["/vendor"].span)] == "Cobalt"


def test_pieces_that_disagree_are_reported(puppet):
    class Names(BaseModel):
        first: fw.Quote
        every: list[fw.Quote]

    puppet.say('{"first": "Ann", "every": ["Ann"]}')
    document = "Ann" + " . " * 9000 + "Al"
    result = puppet.run(fw.extract(Names)(document))
    first = result.details("value").fields["/first"]
    assert first.conflicts
    assert "Ann" in [result.value.first, *first.conflicts]
    assert result.details("value").fields["/every/0"].span == (0, 3)


def test_pieces_cover_the_document_and_overlap(prose):
    document = prose(2000)
    pieces = split(document, lambda text: len(text) < 900)
    assert all(document[start:].startswith(text) and len(text) < 900 for start, text in pieces)
    assert all(after.start < start + len(text) for (start, text), after in itertools.pairwise(pieces))
    assert (pieces[0].start, pieces[-1].start + len(pieces[-1].text)) == (0, len(document))


@pytest.mark.parametrize(
    ("example", "complaint"),
    [
        (("Acme, 2024-05-17", {"vendor": "Zenith", "due": "2024-05-17"}), "does not stand in the text"),
        (("Acme, soon", {"vendor": "Acme", "due": "soon"}), "value/due"),
        (("Acme", {"vendor": "Acme"}), "'due' is a required"),
        ("Acme", "a text and its value"),
    ],
)
def test_a_bad_example_is_refused(example, complaint):
    with pytest.raises(fw.InputError, match=rf"examples\[2\].*{complaint}"):
        fw.extract(Invoice, examples=[*INVOICES, example])
