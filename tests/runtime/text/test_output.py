from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from forkwright.runtime.text.detokenizer import Detokenizer

texts = st.text("ab é🦔", max_size=12)


@given(
    texts, st.lists(texts.filter(bool).map(lambda text: text[:3]), max_size=1), st.sets(st.integers(1, 40))
)
def test_any_split_into_tokens_streams_the_text_before_the_stop(text, stops, cuts):
    data, output, streamed = text.encode(), Detokenizer(stops), ""
    for start, end in pairwise([0, *sorted(cut for cut in cuts if cut < len(data)), len(data)]):
        output.add(data[start:end])
        if output.stopped:
            break
        streamed += output.take_delta(final=False)[0]
    expected = text.partition(stops[0])[0] if stops else text
    assert streamed + output.take_delta(final=True)[0] == output.text == expected
    assert expected.startswith(output.whole_tokens()[1])


def test_only_what_could_become_a_stop_is_held_back():
    output = Detokenizer(["END"])
    output.add(b"the EN")
    assert output.take_delta(final=False) == ("the ", 0)
    output.add(b"emy")
    assert output.take_delta(final=False) == ("ENemy", 2)


def test_half_a_character_is_left_out():
    output = Detokenizer()
    output.add(b"a" + "🦔".encode()[:2])
    assert output.text == output.take_delta(final=True)[0] == "a"


@given(texts, st.lists(texts.filter(bool), max_size=6))
def test_the_longest_start_of_any_stop_is_held_back(text, stops):
    output, streamed = Detokenizer(stops), ""
    for end, character in enumerate(text, 1):
        output.add(character.encode(), may_stop=False)
        streamed += output.take_delta(final=False)[0]
        tails = (text[start:end] for start in range(end))
        held = next((tail for tail in tails if any(s != tail and s.startswith(tail) for s in stops)), "")
        assert text[:end].startswith(streamed)
        assert len(streamed) == end - len(held)
