import json
import string
from contextlib import closing

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from forkwright.grammar import Compiler, GrammarError
from forkwright.grammar.engines import ENGINES
from forkwright.grammar.masks import tokens_of
from forkwright.grammar.vocabulary import Vocabulary
from forkwright.hub.tokenizer_data import TokenizerData

MERGES = [("▁", '"'), ('"', ":"), ("{", '"'), ("h", "i"), ("▁", "hi")]


@pytest.fixture(scope="module")
def pieces():
    """As Llama 2's: ▁ for a space, one put before the text, and a fallback for every byte."""
    tokens = ["<unk>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁"]
    tokens += [*string.ascii_lowercase, *'{}":,', *map("".join, MERGES)]
    ids = {token: index for index, token in enumerate(tokens)}
    backend = Tokenizer(models.BPE(ids, MERGES, unk_token="<unk>", byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", unk_token="<unk>")
    return Vocabulary(TokenizerData.of(tokenizer), len(tokens) + 7, [1])


@pytest.mark.parametrize("text", ["hi hi", " hi", "é🦔\n", "</s>", "<|im_end|>"])
def test_encoding_round_trips(pieces, vocabulary, text):
    for one in (pieces, vocabulary):
        assert one.join(one.encode(text)) == text.encode()


def test_bytes_fall_back(pieces, generate):
    schema = {
        "type": "object",
        "properties": {"é": {"enum": ["hi 🦔"]}},
        "required": ["é"],
        "maxProperties": 1,
    }
    with closing(Compiler(pieces)) as compiler:
        grammar = compiler.json_schema(schema)
        for fast_forward in (True, False):
            text = generate(grammar.guide(), fast_forward=fast_forward, vocabulary=pieces)
            assert json.loads(text) == {"é": "hi 🦔"}
        assert compiler.regex(" hi").accepts(" hi")
        assert not compiler.regex(" hi").accepts("hi")


@pytest.mark.parametrize("engine", ENGINES)
def test_masks_span_the_padding_and_allow_only_text_and_ends(compilers, vocabulary, engine):
    mask = compilers(engine).regex(".*").guide().mask()
    assert len(mask) * 32 >= vocabulary.size
    assert {token for token in tokens_of(mask) if not vocabulary.text_bytes[token]} == {0, 2}


def test_text_that_no_token_can_write_is_refused(compiler, vocabulary):
    with pytest.raises(GrammarError):
        compiler.choice([chr(vocabulary.byte_tokens.index(-1))])
