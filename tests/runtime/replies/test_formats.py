"""Each syntax of calls: what its grammar allows, and what its text means."""

import json
import re
from functools import cache
from random import Random

import jsonschema
import pytest

import forkwright as fw
from forkwright.grammar import Compiler
from forkwright.grammar.calls import CallSyntax
from forkwright.grammar.masks import allows, tokens_of
from forkwright.grammar.vocabulary import Vocabulary
from forkwright.hub.tokenizer_data import TokenizerData
from forkwright.protocol.tools import ToolCall, ToolSpec
from forkwright.protocol.transcript import Text, Transcript, Turn
from forkwright.runtime.replies.parser import ReplyParser
from forkwright.runtime.text.formats import NATIVE_FORMATS
from tests.puppet import puppet_runtime
from tests.runtime.replies import templates
from tests.runtime.replies.test_replies import ask
from tests.runtime.text.test_encoder import chat, encoder_for
from tests.runtime.text.test_templates import spelled
from tests.runtime.text.tiny_tokenizers import byte_level

CONTROLS = ['<|"|>', "[ARGS]", "<|start|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|tool_call>"]
CONTROLS += ["<tool_call|>", "<|channel>", "<channel|>", "<|tool_response>"]
SCHEMA = {
    "properties": {
        "s": {"type": "string"},
        "n": {"type": "number", "maximum": 9},
        "maybe": {"type": ["string", "null"]},
        "any": {},
        "code": {"type": "string", "pattern": "^[A-Z]{2}$"},
        "mode": {"anyOf": [{"enum": ["none"]}, {"type": ["null", "integer"]}]},
        "items": {"type": "array", "items": {"$ref": "#/$defs/Item"}, "uniqueItems": True},
    },
    "required": ["s", "n"],
    "$defs": {
        "Item": {"properties": {"a:b": {"type": "string"}, "on": {"type": "boolean"}}, "type": "object"}
    },
}
TOOLS = [ToolSpec("f", "", SCHEMA), ToolSpec("f2", "", {})]
TEXT = "a \"b\"\n<c> 'é' \\"
VALUE = {"n": -1.5, "s": TEXT, "maybe": "123", "mode": None, "items": [{"on": True, "a:b": "it's"}]}
WORDS = {"n": "-1.5", "s": TEXT, "maybe": "123", "mode": "null", "items": json.dumps(VALUE["items"])}
PYTHON = WORDS | {"mode": "None", "items": repr(VALUE["items"])}


def tokenizer_with(template=None):
    tokenizer = byte_level.__wrapped__(template)
    tokenizer.add_tokens(CONTROLS, special_tokens=True)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    return tokenizer


@pytest.fixture(scope="module")
def grammar_for():
    tokenizer = tokenizer_with()
    compiler = Compiler(Vocabulary(TokenizerData.of(tokenizer), len(tokenizer), [tokenizer.eos_token_id]))

    def compile_calls(signature, tools=TOOLS):
        return compiler.calls(tools, next(one.calls for one in NATIVE_FORMATS if signature in one.signature))

    yield compile_calls
    compiler.close()


def each(form, words):
    return "".join(form.format(*pair) for pair in words.items())


def qwen(words):
    return "\n<function=f>\n" + each("<parameter={}>\n{}\n</parameter>\n", words) + "</function>\n"


def gemma(text):
    return text.replace("~", '<|"|>')


CALLS = {
    "<function=": qwen(PYTHON),
    "<arg_key>": "f" + each("<arg_key>{}</arg_key><arg_value>{}</arg_value>", WORDS) + "</tool_call>",
    "<param name": ' name="f">'
    + each('<param name="{}">{}</param>', PYTHON | {"s": f"<![CDATA[{TEXT}]]>"})
    + "</function>",
    "[probe(": "[f(" + ", ".join(f"{key}={value!r}" for key, value in VALUE.items()) + ")]",
    "call:probe": gemma(f"call:f{{items:[{{a:b:~it's~,on:true}}],maybe:~123~,mode:null,n:-1.5,s:~{TEXT}~}}"),
    "[CALL_ID]": f"f[CALL_ID]a1b2c3d4e[ARGS]{json.dumps(VALUE)}",
    " to=": "<|channel|>commentary to=functions.f <|constrain|>json<|message|>"
    + json.dumps(VALUE, separators=(",", ":")),
}


def parsed(grammar, text):
    """The calls in the text, which is given to the parser byte by byte."""
    parser = ReplyParser(b"key", grammar)
    for byte in text.encode():
        parser.add_calls(bytes([byte]))
    return [(call.name, json.loads(call.arguments)) for call in parser.calls]


@pytest.mark.parametrize("signature", CALLS)
def test_a_call_comes_back_with_its_types_unless_it_breaks_the_schema(grammar_for, signature):
    grammar, text = grammar_for(signature), CALLS[signature]
    assert grammar.accepts(text)
    other = text.replace("-1.5", "-2.5")
    assert parsed(grammar, text + other + text) == [("f", VALUE), ("f", VALUE | {"n": -2.5})]
    for good, bad in (("-1.5", "9.5"), ("-1.5", "x"), ("maybe", "code"), ("maybe", "s"), ("on", "off")):
        assert not grammar.accepts(text.replace(good, bad))


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("s", "123", "123"),
        ("s", "", ""),
        ("s", "\n</parameter> \n", "\n</parameter> \n"),
        ("maybe", "None", None),
        ("maybe", "Nonesuch", "Nonesuch"),
        ("any", "12", 12),
        ("any", "012", "012"),
        ("any", "{'a': [None]}", {"a": [None]}),
        ("any", "[sic", "[sic"),
        ("mode", "none", "none"),
        ("mode", "null", None),
        ("mode", "7", 7),
        ("code", "FR", "FR"),
    ],
)
def test_the_schema_says_what_unquoted_text_is(grammar_for, key, text, value):
    grammar, call = grammar_for("<function="), qwen({"n": 1, "s": "x", key: text})
    assert grammar.accepts(call)
    assert parsed(grammar, call) == [("f", {"n": 1, "s": "x", key: value})]


@pytest.mark.parametrize(
    "words", [{"n": 1}, {"n": 1, "s": "", "items": "[{}, {}]"}, {"n": 1, "s": "", "z": 1}]
)
def test_keys_and_checked_keywords_hold(grammar_for, words):
    assert not grammar_for("<function=").accepts(qwen(words))


@pytest.mark.parametrize("most", [12, 2000, 65536])
@pytest.mark.parametrize("signature", ["<function=", "<arg_key>", "<param name", "call:probe"])
def test_unquoted_text_keeps_to_its_length(grammar_for, signature, most):
    bounded = {"type": ["string", "null"], "minLength": 12, "maxLength": most}
    tool = ToolSpec("f", "", SCHEMA | {"properties": SCHEMA["properties"] | {"s": bounded}})
    grammar = grammar_for(signature, [tool])
    text = CALLS[signature].replace(TEXT, "a <b> \n text")
    guide = grammar.guide()
    for token in grammar._vocabulary.tokenize(text.encode()):
        assert allows(guide.mask(), token)
        assert not guide.advance(token)
    assert parsed(grammar, text) == [("f", VALUE | {"s": "a <b> \n text"})]
    for size in (11, 13, 2001):
        assert grammar.accepts(CALLS[signature].replace(TEXT, "a" * size)) == (12 <= size <= most)


@pytest.mark.parametrize("form", [one for one in NATIVE_FORMATS if isinstance(one.calls, CallSyntax)])
def test_random_calls_are_valid(grammar_for, form):
    grammar, random = grammar_for(form.signature), Random(form.signature)
    vocabulary, finished = grammar._vocabulary, 0
    for _ in range(4):
        guide, tokens = grammar.guide(), []
        while not guide.finished and len(tokens) < 400:
            options = tokens_of(guide.mask()).tolist()
            # Text ends only by luck, so it is steered to the syntax's own markers.
            wish = random.choice([*form.calls.markers(), *"\"'"]) if len(options) > 100 else ""
            for token in vocabulary.tokenize(wish.encode()) or [random.choice(options)]:
                if guide.finished or not allows(guide.mask(), token):
                    break
                tokens.append(token)
                del tokens[len(tokens) - guide.advance(token) :]
        if guide.finished:
            finished += 1
            for name, arguments in parsed(grammar, vocabulary.join(tokens).decode()):
                jsonschema.validate(arguments, SCHEMA if name == "f" else {"const": {}})
    assert finished


@pytest.fixture(scope="module")
def puppet(tmp_path_factory):
    runtimes = []

    @cache
    def load(template, opening="<|assistant|>"):
        tokenizer = tokenizer_with(template)
        tokenizer.add_special_tokens({"additional_special_tokens": ["<|end|>"]})
        runtimes.append(puppet_runtime(tokenizer, tmp_path_factory.mktemp("format"), opening))
        return runtimes[-1]

    yield load
    for runtime in runtimes:
        runtime.close()


THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
RECIPIENT = '<|channel|>commentary to=functions.double <|constrain|>json<|message|>{"number":2}'
FINAL = "<|channel|>final<|message|>4<|end|>"


@pytest.mark.parametrize("preamble", ["", "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"])
@pytest.mark.parametrize("schema", [None, int])
def test_harmony_has_reasoning_a_preamble_a_call_and_an_answer(puppet, preamble, schema):
    runtime, preamble = puppet(templates.HARMONY), "" if schema else preamble
    runtime.say(THOUGHT + preamble + RECIPIENT, FINAL)
    result = runtime.run(ask(schema=schema, max_tokens=200))
    first, _ = result.details("answer").steps
    assert (first.reasoning, first.text, first.calls[0].result) == ("Hm.", "Wait." * bool(preamble), "4")
    assert result["answer"] == (4 if schema else "4")
    assert result.value.count("<|channel|>final<|message|>") == 1


@pytest.mark.parametrize(
    "part",
    [fw.gen("x"), fw.gen("x", prompt_logprobs=True), fw.gen("x", regex="[0-9]"), fw.select("x", ["4"])],
)
def test_harmonys_plain_text_goes_in_the_final_channel(puppet, part):
    puppet(templates.HARMONY).say(FINAL)
    with puppet(templates.HARMONY).state() as s:
        s += fw.user("Two and two?")
        with s.assistant():
            s += part
            assert (s["x"], s.text().rpartition("<|assistant|>")[2]) == ("4", "<|channel|>final<|message|>4")


def test_harmony_may_reason_twice(puppet):
    puppet(templates.HARMONY).say(THOUGHT + THOUGHT + FINAL)
    (step,) = puppet(templates.HARMONY).run(ask(max_tokens=300)).details("answer").steps
    assert (step.reasoning, step.text) == ("Hm.Hm.", "4")


def test_reasoning_that_would_end_the_turn_is_closed(puppet):
    puppet(templates.HARMONY).say("<|channel|>analysis<|message|>Hm.")
    result = puppet(templates.HARMONY).run(ask(max_tokens=300, schema=bool))
    assert result.details("answer").steps[0].reasoning == "Hm."


@pytest.mark.parametrize(
    ("template", "text"),
    [(templates.QWEN_XML, "Write `<function=name>` for it."), (templates.LLAMA, '{"name": "Ada", "age": 3}')],
    ids=["qwen", "llama"],
)
def test_text_that_only_starts_like_a_call_is_an_answer(puppet, template, text):
    runtime = puppet(template, "<|assistant|>" if "<|assistant|>" in template else "<|im_start|>assistant\n")
    runtime.say(text)
    assert runtime.run(ask(max_tokens=200))["answer"] == text


def test_gemma_reasons_and_calls_twice(puppet):
    call = "<|tool_call>call:double{number:2}<tool_call|>"
    calls = call + call.replace("2", "3")
    puppet(templates.GEMMA).say(f"<|channel>thought\nHm.\n<channel|>{calls}<|tool_response>", "4")
    result = puppet(templates.GEMMA).run(ask(max_tokens=200))
    first, _ = result.details("answer").steps
    assert (first.reasoning, [run.result for run in first.calls], result["answer"]) == (
        "Hm.",
        ["4", "6"],
        "4",
    )


@pytest.mark.parametrize("opening", ["<tool_call>\n", ""])
def test_qwens_xml_call_may_lack_its_outer_tag(puppet, opening):
    call = "<function=double>\n<parameter=number>\n2\n</parameter>\n</function>\n</tool_call>"
    puppet(templates.QWEN_XML).say(f"Wait.\n{opening}{call}", "4")
    first, _ = puppet(templates.QWEN_XML).run(ask(max_tokens=200)).details("answer").steps
    assert (first.text.strip(), [run.result for run in first.calls]) == ("Wait.", ["4"])


@pytest.mark.parametrize("template", [templates.QWEN_XML, templates.GEMMA], ids=["qwen", "gemma"])
@pytest.mark.parametrize(
    ("sent", "shown"),
    [('{"n": 1, "s": "cu', '{"n": 1, "s": "cu"}'), ('{"n": 1, "', '{"n": 1}'), ("null", "{}"), ("no", "{}")],
)
def test_an_earlier_call_that_was_cut_off_is_shown_as_far_as_it_went(template, sent, shown):
    def text(arguments):
        turn = Turn("assistant", (), (ToolCall("1", "f", arguments),))
        return encoder.text(chat(("user", "Hello")).add(turn))

    encoder = encoder_for(tokenizer_with(template))
    assert text(sent) == text(shown)


def test_tags_that_are_no_tokens_delimit_reasoning_and_answer(puppet):
    puppet(templates.RESPONSE).say("<think>a < b</think><response>a <b></response>")
    result = puppet(templates.RESPONSE).run(ask(max_tokens=200))
    assert (result.details("answer").steps[0].reasoning, result["answer"]) == ("a < b", "a <b>")


@pytest.mark.parametrize("text", ["<tool_call>", "</think>"])
def test_an_unmarked_tag_of_the_template_or_of_reasoning_stays_text_except_in_a_reply(text):
    tokenizer = tokenizer_with(templates.HERMES)
    tokenizer.add_tokens(["<think>", "</think>"])
    tag = tokenizer.convert_tokens_to_ids(text)
    for role, count in (("user", 0), ("tool", 0), ("assistant", 1)):
        ids = encoder_for(tokenizer).encode(chat((role, f"a {text} b")))
        assert (ids.count(tag), f"a {text} b" in tokenizer.decode(ids)) == (count, True)


def test_a_template_with_an_unknown_format_gets_one_warning(caplog):
    encoder = encoder_for(byte_level("{{ tools }}{% for m in messages %}{{ m.content }}{% endfor %}"))
    for text in "ab":
        encoder.encode(Transcript().declare(tuple(TOOLS)).begin("user").append(Text(text)).end())
    assert caplog.text.count("speaks of tools") == 1


def test_a_call_that_the_template_writes_as_generated_keeps_its_ids():
    tokenizer = tokenizer_with(templates.HERMES)
    call = ToolCall("1", "f", '{"s": "island"}')
    written = spelled(tokenizer, '<tool_call>\n{"name": "f", "arguments": {"s": "island"}}\n</tool_call>')
    turn = Turn("assistant", (), (call,), verbatim=(written,))
    ids = encoder_for(tokenizer).encode(chat(("user", "Hello")).add(turn))
    assert str(list(written.ids))[1:-1] in str(ids)


def test_a_template_that_takes_one_call_gets_each_before_its_result():
    calls = tuple(ToolCall(name, name, "{}") for name in "ab")
    transcript = chat(("user", "Hello")).add(Turn("assistant", (), calls))
    for name in "ba":
        transcript = transcript.add(Turn("tool", (Text(f"from {name}"),), tool_call_id=name))
    text = encoder_for(tokenizer_with(templates.HARMONY)).text(transcript)
    assert re.findall(r"functions\.\w|from \w", text) == ["functions.b", "from b", "functions.a", "from a"]
