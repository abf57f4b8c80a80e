import copy
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

import forkwright as fw
from forkwright.runtime.replies.parser import ReplyParser
from tests.puppet import puppet_runtime
from tests.runtime.replies import templates

ONE, TWO = (json.dumps({"name": "double", "arguments": {"number": number}}) for number in (1, 2))
BLOCKS = f"<tool_call>\n{ONE}\n</tool_call>\n<tool_call>\n{TWO}\n</tool_call>"
CHATML = "<|im_start|>assistant\n"

# By family: a template or a model, plain and special tokens to add, and what the model says to call.
FAMILIES = {
    "hermes": (templates.HERMES, ["<tool_call>", "</tool_call>"], [], BLOCKS),
    "hermes without tokens": (templates.HERMES, [], [], BLOCKS),
    "thinks first": (
        templates.THINKS_FIRST,
        ["<think>", "</think>"],
        [],
        f"<think>\nHm.</think>\n\n{BLOCKS}",
    ),
    "llama": (templates.LLAMA, [], [], ONE.replace("arguments", "parameters")),
    "mistral": (templates.MISTRAL, [], ["[TOOL_CALLS]"], f"[TOOL_CALLS] [{ONE}, {TWO}]"),
    "granite": ("ibm-granite/granite-3.1-1b-a400m-instruct", [], [], f"<|tool_call|>[{ONE}, {TWO}]"),
    "smollm3": ("HuggingFaceTB/SmolLM3-3B", [], [], f"<think>\nHm.\n</think>\n{BLOCKS}"),
}


@pytest.fixture(scope="module")
def family(tokenizer, tmp_path_factory):
    runtimes = {}

    def load(name):
        source, plain, special, _ = FAMILIES[name]
        if name not in runtimes:
            own = copy.deepcopy(tokenizer) if "{%" in source else AutoTokenizer.from_pretrained(source)
            own.chat_template = source if "{%" in source else own.chat_template
            own.add_tokens(plain)
            own.add_tokens(special, special_tokens=True)
            opening = "assistant<|end_of_role|>" if name == "granite" else CHATML
            runtimes[name] = puppet_runtime(own, tmp_path_factory.mktemp("family"), opening)
        return runtimes[name]

    yield load
    for runtime in runtimes.values():
        runtime.close()


@fw.tool
def double(number: int) -> int:
    """Doubles, unlike <|im_end|>."""
    return 2 * number


@fw.program
def ask(s, **options):
    s += fw.user("Double one and two.")
    s += fw.agent("answer", [double], **options)
    return s.text()


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_calls_tools_in_its_own_format(family, name):
    runtime, line = family(name), FAMILIES[name][3]
    reasoning = "<think>\nSo.</think>" if name == "thinks first" else ""
    runtime.say(line, reasoning + "Two and four.")
    result = runtime.run(ask())
    first, _ = result.details("answer").steps
    assert result["answer"] == "Two and four."
    assert [run.result for run in first.calls] == (["2"] if name == "llama" else ["2", "4"])
    assert (first.text, first.reasoning) == ("", "Hm." if "<think>" in line else "")
    assert line.rpartition("</think>")[2].strip().removeprefix("<|tool_call|>") in result.value
    assert "You can call these functions" not in result.value


@pytest.mark.parametrize("name", ["hermes", "mistral", "granite"])
def test_text_may_lead_to_a_call_unless_the_step_is_the_last(family, name):
    runtime = family(name)
    runtime.say("Let me see.\n" + FAMILIES[name][3], "Done.")
    first, _ = runtime.run(ask()).details("answer").steps
    assert (first.text.strip(), len(first.calls)) == ("Let me see.", 2)
    (only,) = runtime.run(ask(max_steps=1, max_tokens=20)).details("answer").steps
    assert only.text.startswith("Let me see.")
    assert not only.calls


def test_granite_may_open_a_call_with_plain_text(family):
    family("granite").say(f"<tool_call>[{ONE}]", "Done.")
    first, *_ = family("granite").run(ask(max_steps=2)).details("answer").steps
    assert (first.text, [call.name for call in first.calls]) == ("", ["double"])


def test_llama_may_state_that_a_call_is_a_function(family):
    family("llama").say('{"type": "function", "name": "double", "parameters": {"number": 3}}', "Six.")
    first, _ = family("llama").run(ask()).details("answer").steps
    assert (first.text, [run.result for run in first.calls]) == ("", ["6"])


def test_an_answer_that_holds_json_is_no_call(family):
    answer = 'It is {"name": "Ada"}.'
    family("llama").say(answer)
    assert family("llama").run(ask())["answer"] == answer


def test_a_typed_answer_is_told_from_a_call_that_starts_alike(family):
    schema = {"properties": {"name": {"type": "string"}}, "required": ["name"], "additionalProperties": False}
    family("llama").say(FAMILIES["llama"][3], '{"name": "doubled"}')
    result = family("llama").run(ask(schema=schema))
    assert (result["answer"], len(result.details("answer").steps)) == ({"name": "doubled"}, 2)


@pytest.mark.parametrize("name", ["smollm3", "thinks first"])
def test_reasoning_is_bounded_and_the_schema_holds_after_it(family, name):
    family(name).say("<think>\n" + " ".join(map(str, range(300))))

    @fw.program
    def decide(s):
        s += fw.user("Is it so?")
        s += fw.assistant(fw.gen("so", schema=bool, reasoning_tokens=12))

    events = list(family(name).stream(decide()))
    details = events[-1].details("so")
    assert isinstance(events[-1]["so"], bool)
    assert details.reasoning == "".join(event.text for event in events if event.kind == "reasoning")
    assert details.reasoning.startswith("0 1 2")
    assert len(details.token_ids) < 20


def test_reasoning_can_be_turned_off(family):
    family("smollm3").say("<think>\n\n</think>\nFour.")
    result = family("smollm3").run(ask(reasoning_tokens=0))
    assert result["answer"] == "Four."
    assert "/no_think" in result.value


def reply_of(runtime, *parts):
    """The variables of an assistant turn, and its text as the model last saw it."""
    with runtime.state() as s:
        s += fw.user("Is it so?")
        with s.assistant():
            for part in parts:
                s += part
            return s["so"], s.text().rpartition(CHATML)[2]


@pytest.mark.parametrize(
    ("parts", "turn"),
    [
        ([fw.gen("so", schema=bool)], "\n</think>\n\ntrue"),
        ([fw.gen("so", schema=bool, reasoning_tokens=0)], "\n</think>\n\ntrue"),
        ([fw.select("so", ["true"])], "\n</think>\n\ntrue"),
        (["So: ", fw.select("so", ["true"])], "\n</think>\n\nSo: true"),
        ([fw.gen("why", stop="</think>"), "So: ", fw.select("so", ["true"])], "Hm.\n</think>\n\nSo: true"),
        (["Hm.</think>", fw.select("so", ["true"])], "Hm.</think>true"),
        ([fw.select("a", ["1"]), fw.select("so", ["true"])], "\n</think>\n\n1true"),
    ],
)
def test_a_value_comes_after_the_reasoning_that_a_template_opens(family, parts, turn):
    family("thinks first").say("<think>\nHm.\n</think>\n\ntrue")
    value, text = reply_of(family("thinks first"), *parts)
    assert value in (True, "true")
    assert text == f"<think>\n{turn}"


def test_a_value_comes_after_the_reasoning_that_the_model_opens(family):
    family("smollm3").say("<think>\nHm.\n</think>\n\ntrue")
    parts = fw.gen("why", stop="</think>"), fw.gen("so", schema=bool)
    assert reply_of(family("smollm3"), *parts) == (True, "<think>\nHm.\n</think>\n\ntrue")


def test_free_text_continues_the_reasoning_that_a_template_opens(family):
    family("thinks first").say("<think>\nHm.</think>Yes.")
    assert reply_of(family("thinks first"), fw.gen("so")) == ("Hm.</think>Yes.", "<think>\nHm.</think>Yes.")


def test_a_template_that_writes_tools_as_python_still_keeps_their_text_as_text(family):
    family("smollm3").say("Fine.")

    @fw.program
    def count_endings(s):
        s += fw.system("Hello.", tools=[double]) + fw.gen("probe", max_tokens=0, prompt_logprobs=True)
        return s.details("probe").prompt_token_ids, s.text()

    ids, text = family("smollm3").run(count_endings()).value
    assert ids.count(128012) == 1
    assert "unlike <|im_end|>." in text


JSON = st.recursive(
    st.none() | st.integers() | st.text('a"\\{}[]é🦔'),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["name", '"}']), inner),
    max_leaves=6,
)


@given(st.lists(st.dictionaries(st.sampled_from(["name", "x"]), JSON), min_size=1, max_size=3), st.data())
def test_streamed_calls_equal_whole_ones_however_the_text_is_cut(some_arguments, data):
    all_arguments = [
        one | {"index": index} for index, one in enumerate(some_arguments)
    ]  # A repeat is dropped.
    listed = [{"name": 'a"b', "arguments": arguments} for arguments in all_arguments]
    text = f"<tool_call>{json.dumps(listed, ensure_ascii=False)}</tool_call>".encode()
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)))))
    parser, streamed = ReplyParser(b"key"), {}
    for start, stop in zip([0, *cuts], [*cuts, len(text)], strict=True):
        parser.add_calls(text[start:stop])
        for delta in parser.release()[1]:
            streamed[delta.id] = streamed.get(delta.id, "") + delta.arguments
    assert streamed == {call.id: call.arguments for call in parser.calls}
    assert [(call.name, json.loads(call.arguments)) for call in parser.calls] == [
        ('a"b', one) for one in all_arguments
    ]
