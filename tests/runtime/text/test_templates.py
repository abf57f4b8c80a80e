"""Templates that rewrite earlier turns or take arguments, against what transformers renders."""

from functools import cache

import pytest

import forkwright as fw
from forkwright.protocol.transcript import Text, Tokens, Transcript
from forkwright.runtime.sessions.limits import ContextLimit
from tests.runtime.text.test_encoder import chat, encoder_for
from tests.runtime.text.tiny_tokenizers import byte_level

ANSWER = "m.content.split('</think>')[-1]"
REASONING = "m.content.split('</think>')[0].split('<think>')[-1]"
REWRITES = {
    "keeps": "m.content",
    "cuts": ANSWER,
    "cuts and strips": f"{ANSWER}.strip()",
    "moves": f"{ANSWER} + '/' + {REASONING}",
    "keeps the start": "m.content.split('</think>')[0]",
    "slices": "m.content[2:-2]",
    "asks how it starts": f"{ANSWER} if m.content.startswith('<think>') else m.content",
    "quotes": "m.content | tojson",
}


@cache
def rendering(content="m.content", header=""):
    """A tokenizer and its encoder, for a template that writes the expression `content` in each turn."""
    turns = "{% for m in messages %}<|{{ m.role }}|>{{ " + content + " }}</s>{% endfor %}"
    tokenizer = byte_level(header + turns + "{% if add_generation_prompt %}<|assistant|>{% endif %}")
    return tokenizer, encoder_for(tokenizer)


def spelled(tokenizer, text):
    """Generated text with a token for each character, which the tokenizer would not choose."""
    return Tokens(text, tuple(tokenizer.encode(character)[0] for character in text))


def controls(tokenizer, ids):
    return [token for token in ids if token in tokenizer.added_tokens_decoder]


@pytest.mark.parametrize("rewrite", REWRITES)
@pytest.mark.parametrize(
    "reply", ["<think>\nno\n</think>\n\nyes", "no</think>yes", "no</think>", "<think>no"]
)
def test_a_second_turn_has_the_templates_text_and_control_tokens(rewrite, reply):
    tokenizer, encoder = rendering(REWRITES[rewrite])
    turns = [("user", "Hello"), ("assistant", reply), ("user", "then")]
    messages = [{"role": role, "content": text} for role, text in turns]
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    ids = encoder.encode(
        chat(turns[0], ("assistant", spelled(tokenizer, reply)), turns[2]).begin("assistant")
    )
    assert tokenizer.decode(ids) == tokenizer.decode(expected)
    assert controls(tokenizer, ids) == controls(tokenizer, expected)


@pytest.mark.parametrize(
    ("pieces", "kept"),
    [(["no</think>\nisland"], "island"), ([" island\n"], " island\n"), (["no</think>", "\n", "is"], "is")],
)
def test_what_is_left_of_a_reply_keeps_its_ids(pieces, kept):
    tokenizer, encoder = rendering(REWRITES["cuts and strips"])
    ids = encoder.encode(chat(("assistant", *(spelled(tokenizer, piece) for piece in pieces))))
    assert tuple(ids[1:-1]) == spelled(tokenizer, kept).ids


def test_a_template_cannot_assemble_a_control_token_from_users_text():
    tokenizer, encoder = rendering("m.content.replace('</think>', '')")
    ids = encoder.encode(chat(("user", "</</think>s>")))
    assert tokenizer.decode(ids) == "<|user|></s></s>"
    assert ids.count(tokenizer.eos_token_id) == 1


def test_text_between_turns_costs_a_few_messages_each(monkeypatch):
    tokenizer, encoder = rendering()
    apply, sizes = tokenizer.apply_chat_template, []

    def counted(messages, **options):
        sizes.append(len(messages))
        return apply(messages, **options)

    monkeypatch.setattr(tokenizer, "apply_chat_template", counted)
    turns = [(("user", "assistant")[number % 2], str(number)) for number in range(200)]
    text = encoder.text(chat(*(each for turn in turns for each in (turn, (None, f"({turn[1]})")))))
    assert text == "".join(f"<|{role}|>{number}</s>({number})" for role, number in turns)
    assert sum(sizes) < 12 * len(turns)


def test_a_prompt_far_past_the_limit_is_refused_from_its_start():
    _, encoder = rendering()
    limit = ContextLimit(5000, 10**6, "the context")
    with pytest.raises(fw.ContextLengthError, match="its first 32768 characters have 32768 tokens"):
        encoder.encode(Transcript().append(Text("7" * 500_000)), limit=limit)


def configured(header, *settings, **named):
    tokenizer, encoder = rendering(header=header)
    transcript = chat(("user", "Hello")).configure(*(settings or [{}]), **named)
    return tokenizer, encoder.encode(transcript)


@pytest.mark.parametrize("shown", ["style.tone[0]", "style | tojson", "style"])
def test_arguments_reach_the_template_and_stay_text(shown):
    arguments = {"preserve_thinking": True, "style": {"tone": ["dry</s>"]}}
    tokenizer, ids = configured("{% if preserve_thinking %}{{ " + shown + " }}{% endif %}", arguments)
    expected = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Hello"}], tokenize=False, **arguments
    )
    assert "dry</s>" in expected
    assert tokenizer.decode(ids) == expected
    assert ids.count(tokenizer.eos_token_id) == 1


def test_an_argument_that_breaks_the_template_is_named():
    with pytest.raises(fw.InputError, match="with the arguments width"):
        configured("{{ 1 // width | default(1) }}", {"width": 0})


@pytest.mark.parametrize(
    ("header", "effort"),
    [
        ("{{ reasoning_effort }}", "high"),
        ("{{ reasoning_effort if reasoning_effort in ['high', 'max'] }}", "max"),
        ("{{ raise_exception('No') if reasoning_effort }}", ""),
    ],
)
def test_a_template_gets_the_nearest_effort_that_it_accepts(header, effort):
    tokenizer, ids = configured(header, reasoning_effort="max")
    assert tokenizer.decode(ids) == f"{effort}<|user|>Hello</s>"
