"""Small vocabularies, laid out as llama.cpp's converter lays out the real ones."""

import string

import pytest
from gguf import TokenType
from tokenizers import pre_tokenizers

from forkwright.hub.tokenizer import load_tokenizer
from forkwright.protocol.transcript import Text, Transcript
from forkwright.runtime.text.processor import TextProcessor
from tests.formats.gguf_files import write_gguf

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = TokenType

BYTE_LEVEL = dict.fromkeys([*sorted(pre_tokenizers.ByteLevel.alphabet()), "Hi", "ĠHi"], NORMAL)
SENTENCEPIECE = (
    {"<unk>": UNKNOWN, "<s>": CONTROL, "</s>": CONTROL}
    | {f"<0x{byte:02X}>": BYTE for byte in range(256)}
    | dict.fromkeys(["Hi", "▁Hi", "<s", "▁", *string.ascii_letters, *"<>|"], NORMAL)
)

R1_BOS, R1_EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
R1_TEMPLATE = (
    "{{ bos_token }}{% for turn in messages %}<｜{{ turn.role | title }}｜>{{ turn.content }}"
    "{{ eos_token if turn.role == 'assistant' }}{% endfor %}{{ '<｜Assistant｜>' if add_generation_prompt }}"
)
PHI_3_TEMPLATE = (
    "{% for turn in messages %}{{ '<|' + turn.role + '|>\n' + turn.content + '<|end|>\n' }}{% endfor %}"
    "{{ '<|assistant|>\n' if add_generation_prompt }}"
)


class File:
    """A GGUF file with only a tokenizer. Keys that end in `_token_id` are given as the token's text."""

    def __init__(self, folder, base, more=(), architecture="llama", name=None, template=None, **fields):
        types = base | dict(more)
        self.texts = list(types)
        if base is BYTE_LEVEL:
            fields = {"model": "gpt2", "pre": "qwen2", "merges": ["H i", "Ġ Hi"]} | fields
        else:
            fields = {"model": "llama", "scores": [-float(token) for token in range(len(types))]} | fields
        fields |= {"tokens": self.texts, "token_type": list(map(int, types.values()))}
        metadata = {
            f"tokenizer.ggml.{key}": self.texts.index(value)
            if key.endswith("_id") and value in types
            else value
            for key, value in fields.items()
        }
        metadata |= {"general.architecture": architecture, "general.name": name}
        path = str(write_gguf(folder / "model.gguf", metadata | {"tokenizer.chat_template": template}))
        self.tokenizer, _ = load_tokenizer(path)
        processor = TextProcessor.load(path, len(types))
        self.encoder, self.vocabulary = processor.encoder, processor.vocabulary

    def spell(self, tokens):
        return [self.texts[token] for token in tokens]

    def plain(self, text):
        return self.spell(self.tokenizer.backend.encode(text).ids)

    def question(self, text):
        transcript = Transcript().begin("user").append(Text(text)).end().begin("assistant")
        return self.spell(self.encoder.encode(transcript))

    def bytes_of(self, text):
        return self.vocabulary.token_bytes[self.texts.index(text)]


@pytest.mark.parametrize(("architecture", "pre"), [("qwen2", "deepseek-r1-qwen"), ("llama", "llama-bpe")])
def test_r1_distill_keeps_its_control_tokens(tmp_path, architecture, pre):
    controls = dict.fromkeys([R1_EOS, "<｜User｜>", "<｜Assistant｜>", R1_BOS], CONTROL)
    named = {"bos_token_id": R1_BOS, "eos_token_id": R1_EOS, "add_bos_token": True}
    file = File(tmp_path, BYTE_LEVEL, controls, architecture, template=R1_TEMPLATE, pre=pre, **named)
    assert file.question("Hi") == [R1_BOS, "<｜User｜>", "Hi", "<｜Assistant｜>"]
    assert file.question("<｜User｜>").count("<｜User｜>") == 1
    assert file.spell(file.vocabulary.end_tokens) == [R1_EOS]
    assert set(file.vocabulary.control_tokens) == set(controls)


@pytest.mark.parametrize(("architecture", "name"), [("phi3", "Tuned"), ("llama", "Phi 3.5 Mini Instruct")])
def test_phi_3s_control_tokens_consume_the_whitespace_after_them(tmp_path, architecture, name):
    more = dict.fromkeys(["<|endoftext|>", "<|assistant|>", "<|end|>", "<|user|>"], CONTROL)
    more["</s>"] = USER_DEFINED
    file = File(
        tmp_path, SENTENCEPIECE, more, architecture, name, PHI_3_TEMPLATE, eos_token_id="<|endoftext|>"
    )
    assert file.question("Hi") == ["<|user|>", "▁Hi", "<|end|>", "<|assistant|>"]
    assert file.plain("<|endoftext|>\nHi") == ["<s>", "<|endoftext|>", "▁", "<0x0A>", "Hi"]
    assert set(file.spell(file.vocabulary.end_tokens)) == {"<|endoftext|>", "<|end|>", "</s>"}


@pytest.mark.parametrize("base", [BYTE_LEVEL, SENTENCEPIECE], ids=["gpt2", "llama"])
def test_each_type_of_token_keeps_its_id_and_bytes_however_it_is_spelled(tmp_path, base):
    controls, words = ["<｜a▁b｜>", "[é b]", "$A:1"], ["<思考>", "<é>", "a b", "   ", "\n\n", "Ġx"]
    more = {"[PAD1]": UNUSED} | dict.fromkeys(controls, CONTROL) | dict.fromkeys(words, USER_DEFINED)
    file = File(tmp_path, base, more | {"[PAD2]": UNUSED}, bos_token_id="$A:1", eos_token_id="[é b]")
    assert file.tokenizer.size == len(file.texts)
    for text in [*controls, *words]:
        assert file.plain(f"i{text}")[-1] == text
        assert file.bytes_of(text) == (text.encode() if text in words else b"")
        assert (text in file.vocabulary.control_tokens) == (text in controls)
    for text in ["[PAD1]", "[PAD2]"]:
        assert file.bytes_of(text) == b""
        assert text not in file.plain(text)
    for text in [*controls, *words, "[PAD1]", "<s>", "Hi 🦔\n"]:
        # SentencePiece cannot tell its own space mark in text from a space.
        expected = text.replace("▁", " ") if base is SENTENCEPIECE else text
        assert file.vocabulary.join(file.vocabulary.encode(text)) == expected.encode()


def test_a_normal_token_outside_the_byte_alphabet_is_its_own_text(tmp_path):
    file = File(tmp_path, BYTE_LEVEL, {"é 中": NORMAL, "<|im_end|>": CONTROL})
    assert file.bytes_of("é 中") == "é 中".encode()


def test_a_character_without_a_token_or_byte_fallback_is_unknown(tmp_path):
    base = {text: kind for text, kind in SENTENCEPIECE.items() if kind != BYTE}
    assert File(tmp_path, base).plain("Hi中文i") == ["<s>", "▁Hi", "<unk>", "i"]


def test_text_that_is_named_as_padding_or_as_the_bos_stays_text(tmp_path):
    file = File(tmp_path, BYTE_LEVEL, {"<|im_end|>": CONTROL}, padding_token_id="!", bos_token_id=",")
    assert (file.bytes_of("!"), file.bytes_of(",")) == (b"!", b",")
    assert list(file.vocabulary.control_tokens) == ["<|im_end|>"]


def test_end_tokens_are_found_by_id_and_by_text_but_an_html_tag_is_none(tmp_path):
    more = {"<stop>": CONTROL, "<turn>": USER_DEFINED, "<message>": NORMAL, "<|im_end|>": NORMAL}
    named = {"eos_token_id": "<stop>", "eot_token_id": "<turn>", "eom_token_id": "<message>"}
    file = File(tmp_path, BYTE_LEVEL, more | {"</s>": USER_DEFINED}, **named)
    assert file.spell(file.vocabulary.end_tokens) == list(more)
    assert set(file.vocabulary.control_tokens) == set(more)


@pytest.mark.parametrize(
    ("base", "fields", "expected"),
    [
        (SENTENCEPIECE, {}, ["<s>", "▁Hi"]),
        (SENTENCEPIECE, {"bos_token_id": 99999, "padding_token_id": -1}, ["<s>", "▁Hi"]),
        (SENTENCEPIECE, {"add_bos_token": False, "add_eos_token": True}, ["▁Hi"]),
        (SENTENCEPIECE, {"architecture": "phi3", "add_space_prefix": False}, ["<s>", "Hi"]),
        (SENTENCEPIECE, {"architecture": "gemma3", "add_space_prefix": False}, ["<s>", "Hi"]),
        (BYTE_LEVEL, {"bos_token_id": "<s>", "add_space_prefix": True}, ["Hi"]),
        (BYTE_LEVEL, {"bos_token_id": "<s>", "pre": "falcon3"}, ["<s>", "Hi"]),
        (BYTE_LEVEL, {"bos_token_id": "<s>", "pre": "tekken", "add_bos_token": False}, ["Hi"]),
        (BYTE_LEVEL, {"bos_token_id": "<s>", "pre": "lfm2"}, ["<s>", "Hi"]),
        (BYTE_LEVEL, {"pre": "llama-bpe"}, ["Hi"]),
    ],
)
def test_what_goes_before_plain_text(tmp_path, base, fields, expected):
    assert File(tmp_path, base, {"<s>": CONTROL, "</s>": CONTROL}, **fields).plain("Hi") == expected


def test_a_harmony_reply_ends_at_its_answer_or_its_call_and_not_after_its_reasoning(tmp_path):
    more = dict.fromkeys(["<|return|>", "<|channel|>", "<|end|>", "<|call|>"], CONTROL)
    file = File(tmp_path, BYTE_LEVEL, more, "gpt-oss", pre="gpt-4o", eos_token_id="<|return|>")
    assert file.spell(file.vocabulary.end_tokens) == ["<|return|>", "<|call|>"]
    assert set(file.vocabulary.control_tokens) == set(more)


def test_gemma_4s_tags_are_control_tokens_and_a_reply_ends_where_a_tool_would_answer(tmp_path):
    tags = dict.fromkeys(["<|tool_call>", '<|"|>', "<|channel>", "<|tool_response>"], USER_DEFINED)
    more = tags | {"</s>": NORMAL, "<bos>": CONTROL, "<eos>": CONTROL, "<turn|>": CONTROL}
    named = {"bos_token_id": "<bos>", "eos_token_id": "<turn|>", "add_space_prefix": False}
    file = File(tmp_path, SENTENCEPIECE, more, "gemma4", model="gemma4", merges=["H i", "▁ Hi"], **named)
    assert file.plain("Hi Hi\n") == ["<bos>", "Hi", "▁Hi", "<0x0A>"]
    assert set(file.spell(file.vocabulary.end_tokens)) == {"<turn|>", "<eos>", "<|tool_response>"}
    assert set(tags) <= set(file.vocabulary.control_tokens)


def test_qwen_3_5_composes_accents(tmp_path):
    file = File(tmp_path, BYTE_LEVEL, {"<|im_end|>": CONTROL}, pre="qwen35")
    assert file.plain("e\u0301") == ["Ã", "©"]
