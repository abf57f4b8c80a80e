"""Which programs compile, and that a compiled program gives the results of its Python source."""

import dataclasses
import enum
import json
from pathlib import Path
from typing import Literal, TypedDict

import msgspec
import pydantic
import pytest

import forkwright as fw
from forkwright.programs.interface import ProgramInterface
from forkwright.programs.schemas.data import to_data
from forkwright.server.programs.compiled import bind_compiled
from tests.server.served_programs import review

VERSION_1 = Path(__file__).parent / "compiled_version_1.json"


class Colour(enum.Enum):
    RED = "red"


class Size(enum.IntEnum):
    BIG = 3


class Spot(msgspec.Struct, rename="camel"):
    far_left: float


@dataclasses.dataclass
class Tin:
    colour: Colour
    size: Size


class Paint(pydantic.BaseModel):
    is_dry: bool = pydantic.Field(alias="dry")
    tin: Tin
    count: Literal[1, 2]


class Order(pydantic.BaseModel):
    title: str
    price: float
    colour: Colour | None = None
    tags: list[str] = pydantic.Field(default_factory=list)


class Label(TypedDict):
    text: str


def compiled_call(data, arguments):
    return bind_compiled(json.loads(json.dumps(data)), arguments, 128)


def both(runtime, program, arguments, **fixed):
    """The compiled program's result, having checked it against the Python one's, token for token."""
    calls = (
        ProgramInterface(program).bind(arguments | fixed),
        compiled_call(program.compile(**fixed), arguments),
    )
    python, compiled = (runtime.run(call, seed=5, temperature=1) for call in calls)
    assert json.dumps(compiled.value) == json.dumps(to_data(python.value))
    assert compiled.variables == to_data(python.variables)
    assert compiled.usage.prompt_tokens == python.usage.prompt_tokens
    for name in python.variables:
        assert compiled.details(name).token_ids == python.details(name).token_ids
        assert compiled.details(name).logprobs == python.details(name).logprobs
    return compiled


@fw.program
def elaborate(s, hint: str):
    s += f"{hint}:" + fw.gen("word", max_tokens=2)
    inner = s.fork(2)
    inner += " " + s["word"] + fw.gen("word", max_tokens=2)
    return "/".join(inner.join("word"))


@fw.program
async def everything(s, topic, tags: list[str], width: int, times: int = 2):
    s += fw.system("Be brief.")
    with s.user():
        s += "Paint " + topic + f" {times} times: {', '.join(tags)}"
    s += fw.assistant(fw.gen("paint", schema=Paint))
    paint = await s.get("paint")
    s += fw.user(f"{paint.is_dry} {paint.tin.colour} {paint.tin.size} {paint.tin.colour.name} {paint.count}")
    forks = s.fork(width)
    words = await forks.amap(elaborate, [topic, paint.tin.colour.value])
    s.adopt(forks[1])
    forks.close()
    s += fw.select("best", [f"1 {words[0]}", "2 " + words[1]])
    s += fw.gen("digit", regex="[0-9]") + fw.gen("pair", grammar='root ::= "(" [ab] ")"')
    return {"paint": paint, "all": [s["best"], (s["digit"], 1.5, None)], "more": s.call(elaborate("so"))}


EVERYTHING = {"topic": "a door", "tags": ["wet", "new"]}


def test_review_compiles(runtime):
    assert both(runtime, review, {"essay": "Cats are quiet."}).value["score"] in range(1, 6)


def test_every_kind_of_step_does_what_python_did(runtime):
    assert both(runtime, everything, EVERYTHING, width=2).value["paint"]["tin"] == {
        "colour": "red",
        "size": 3,
    }


def test_a_stored_program_of_version_1_still_runs(runtime):
    """The file is never regenerated, because it stands for files that users have stored."""
    stored = runtime.run(compiled_call(json.loads(VERSION_1.read_text()), EVERYTHING), seed=5, temperature=1)
    assert stored.value == to_data(
        runtime.run(everything(**EVERYTHING, width=2), seed=5, temperature=1).value
    )


def test_fields_are_written_as_python_writes_them(runtime):
    @fw.program
    def write(s, order: Order, spot: Spot, label: Label, loose, ratio: float | None, pair: tuple[int, str]):
        fields = f"{order.title} {order.price} {order.colour} {order.tags} {spot.far_left} {ratio}"
        return [fields, "{} {}".format(label["text"], loose["a"]), str(pair[0]) + pair[-1], order, loose]

    given = {"spot": {"farLeft": 2}, "label": {"text": "x"}, "loose": {"a": [True]}, "pair": [1, "b"]}
    result = both(runtime, write, given | {"order": {"title": "T", "price": 3}, "ratio": 1})
    assert result.value[:3] == ["T 3.0 None [] 2.0 1.0", "x [True]", "1b"]
    order = {"title": "", "price": 0.1, "colour": "red", "tags": ["it's"]}
    both(runtime, write, given | {"order": order, "ratio": None})


def test_a_schema_given_as_a_dict_has_items(runtime):
    @fw.program
    def listed(s):
        s += "JSON:\n" + fw.gen("x", schema={"const": {"a": [1, "b"]}})
        return f"{s['x']['a'][0]}" + s["x"]["a"][1] + f"{s['x']}"

    assert both(runtime, listed, {}).value == "1b{'a': [1, 'b']}"


def test_values_are_never_scanned_for_markers(runtime):
    echo = fw.program(lambda s, a, b: f"<{a}>" + b)
    for text in ("\ufdd01\ufdd1", "{b}", '{"is": "reference", "source": "b"}'):
        assert both(runtime, echo, {"a": text, "b": "!"}).value == f"<{text}>!"


def test_adding_what_is_not_text_fails_rather_than_joins(runtime):
    with pytest.raises(fw.InputError, match="must be a string"):
        runtime.run(compiled_call(fw.program(lambda s, a, b: a + b).compile(), {"a": 1, "b": 2}))


def swallows(text):
    try:
        return len(text)
    except Exception:
        return 0


def is_missing(value):
    return value is None


MISUSES = {
    "branch": lambda s, text, paint: 1 if text else 0,
    "compare": lambda s, text, paint: text == "yes",
    "compare formatted": lambda s, text, paint: f"{text}" == "yes",
    "order": lambda s, text, paint: paint.count > 1,
    "search": lambda s, text, paint: "yes" in text,
    "search around": lambda s, text, paint: "yes" in f"Answer: {text}",
    "len": lambda s, text, paint: len(text),
    "len around": lambda s, text, paint: len(f"<{text}>"),
    "loop": lambda s, text, paint: [letter for letter in text],  # noqa: C416
    "slice": lambda s, text, paint: text[:10],
    "index": lambda s, text, paint: text[0],
    "cut around": lambda s, text, paint: f"<{text}>"[:20_000],
    "upper": lambda s, text, paint: text.upper(),
    "upper around": lambda s, text, paint: f"<{text}>".upper(),
    "strip around": lambda s, text, paint: f"Text: {text}".strip(),
    "replace around": lambda s, text, paint: f"<{text}>".replace("colour", "color"),
    "format spec": lambda s, text, paint: f"{paint.count:02}",
    "repr": lambda s, text, paint: f"{text!r}",
    "dumps": lambda s, text, paint: json.dumps(text),
    "arithmetic": lambda s, text, paint: paint.count + 1,
    "int": lambda s, text, paint: int(text),
    "whole model": lambda s, text, paint: f"{paint}",
    "no such field": lambda s, text, paint: paint.smell,
    "key": lambda s, text, paint: {text: 1},
    "key around": lambda s, text, paint: {f"<{text}>": 1},
    "identity": lambda s, text, paint: is_missing(paint.is_dry),
    "class": lambda s, text, paint: isinstance(paint, Paint),
    "caught": lambda s, text, paint: swallows(text),
    "fork": lambda s, text, paint: s.fork(paint.count),
    "regex": lambda s, text, paint: s.__iadd__(fw.gen(regex=text)) and None,
    "stop": lambda s, text, paint: s.__iadd__(fw.gen(stop=f"<{text}>")) and None,
    "max_tokens": lambda s, text, paint: fw.gen(max_tokens=paint.count),
    "details": lambda s, text, paint: s.details("paint"),
    "context": lambda s, text, paint: s.text(),
    "first": lambda s, text, paint: s.fork(2).first(bool),
    "errors": lambda s, text, paint: s.fork(2).join("text", return_errors=True),
    "agent": lambda s, text, paint: s.__iadd__(fw.agent("a", tools=[fw.tool(is_missing)])),
}


@pytest.mark.parametrize("misuse", MISUSES.values(), ids=MISUSES)
def test_any_other_use_says_what_to_do_instead(misuse):
    inner = fw.program(misuse)

    @fw.program
    def outer(s):
        s += "Go" + fw.gen("text") + fw.gen("paint", schema=Paint)
        return s.call(inner(s["text"], s["paint"]))

    with pytest.raises(fw.CompileError, match=r"by name.*fw\.connect"):
        outer.compile()


@pytest.mark.parametrize(
    "use",
    [
        lambda tags: "\n".join(f"- {tag}" for tag in tags),
        lambda tags: [tag for tag in tags],  # noqa: C416
        lambda tags: sum(1 for _ in tags),
        lambda tags: next(iter(tags)),
        lambda tags: ",".join(sorted(tags)),
    ],
)
def test_a_list_can_only_be_joined(use):
    def body(s, tags: list[str]):
        return use(tags)

    with pytest.raises(fw.CompileError):
        fw.program(body).compile()


def test_an_argument_that_steers_the_program_can_be_fixed():
    @fw.program
    def styled(s, essay: str, style: str | None = None):
        return essay if style is None else f"{style}: {essay}"

    with pytest.raises(fw.CompileError, match=r"compile\(style=\.\.\.\)"):
        styled.compile()
    with pytest.raises(fw.CompileError, match="no argument 'stile'"):
        styled.compile(stile=None)
    assert list(styled.compile(style="dry")["arguments"]["properties"]) == ["essay"]


def test_a_type_with_a_validator_is_not_compiled_without_it():
    class Picky(pydantic.BaseModel):
        name: str
        _upper = pydantic.field_validator("name")(lambda value: value.upper())

    def body(s):
        s += "Go" + fw.gen("x", schema=list[Picky])

    with pytest.raises(fw.CompileError, match="validator"):
        fw.program(body).compile()
