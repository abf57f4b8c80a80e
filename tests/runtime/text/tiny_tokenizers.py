"""Tiny tokenizers, of each style that real models have."""

from functools import cache

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

WORDS = ["yes", "no", "not", "the", "then", "Hello", "is", "island"]
CONTROLS = ["<s>", "</s>", "<|user|>", "<|assistant|>"]


def _pieces(alphabet, space):
    """Every word, with a space and without, is a token, and so is each of its beginnings."""
    spaced = [space + word for word in (*WORDS, '"', "{")]
    merges = [(word[:end], word[end]) for word in (*spaced, *WORDS) for end in range(1, len(word))]
    merges = list(dict.fromkeys(merges))
    tokens = dict.fromkeys([*CONTROLS, *alphabet, *map("".join, merges)])
    return {token: number for number, token in enumerate(tokens)}, merges


def _finished(backend, template, strips=False):
    backend.add_special_tokens([AddedToken(token, rstrip=strips, normalized=False) for token in CONTROLS])
    backend.add_tokens([AddedToken("<|end|>", rstrip=strips, normalized=False)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )


@cache
def byte_level(template=None):
    backend = Tokenizer(models.BPE(*_pieces(sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġ")))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return _finished(backend, template)


def sentencepiece(template, space_goes):
    """A space goes "first", as in Mistral; "always", after control tokens too, as in Phi-3; or "never"."""
    alphabet = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", *map(chr, range(33, 127))]
    backend = Tokenizer(models.BPE(*_pieces(alphabet, "▁"), byte_fallback=True))
    if space_goes == "always":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=space_goes, split=False)
    stages = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*stages, decoders.Strip(" ", int(space_goes != "never"))])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return _finished(backend, template, strips=space_goes == "always")
