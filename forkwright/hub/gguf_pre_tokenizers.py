"""How each byte-level BPE vocabulary splits text before merging. A GGUF file stores only a name for this."""

from typing import NamedTuple

from tokenizers import Regex, pre_tokenizers
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

from forkwright.protocol.errors import ModelError


class Splitting(NamedTuple):
    patterns: tuple[str, ...]
    """Each one splits the pieces that the one before it left."""
    ignores_merges: bool = False
    """Whether a piece that is in the vocabulary becomes that token, whatever the merges would make of it."""
    adds_bos: bool = False
    """The default for files that have no `add_bos_token`."""
    is_nfc: bool = False

    def pre_tokenizer(self) -> pre_tokenizers.PreTokenizer:
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        return pre_tokenizers.Sequence([*splits, to_bytes])


_GPT_2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA_3, _QWEN_2, _QWEN_3_5, _TEKKEN = (
    GGUF_PRE_TOKENIZER_SPLITS[name] for name in ("llama3", "qwen2", "qwen35", "tekken")
)
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"

# What transformers' table lacks, or has without these options.
_NAMES = {
    Splitting((_GPT_2,)): "gpt-2 phi-2 mellum a.x-4.0 trillion granite-docling",
    Splitting((r"\p{N}", _GPT_2)): "smollm starcoder refact minerva-7b",
    Splitting((_LLAMA_3,), ignores_merges=True, adds_bos=True): (
        "llama3 llama-v3 llama-bpe falcon3 midm-2.0 lfm2"
    ),
    Splitting((_LLAMA_3,), ignores_merges=True): "smaug-bpe",
    Splitting((r"\p{N}{1,3}", _LLAMA_3), ignores_merges=True): "minicpm5",
    Splitting((_TEKKEN,), ignores_merges=True, adds_bos=True): "tekken pixtral",
    Splitting((_QWEN_2,), is_nfc=True): "qwen2 deepseek-r1-qwen",
    Splitting((_QWEN_3_5,), is_nfc=True): "qwen35",
    Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}")): "deepseek-coder",
}

_SPLITTINGS = {name: Splitting((pattern,)) for name, pattern in GGUF_PRE_TOKENIZER_SPLITS.items()} | {
    name: splitting for splitting, names in _NAMES.items() for name in names.split()
}


def find_splitting(name: str | None) -> Splitting:
    if name not in _SPLITTINGS:
        raise ModelError(
            f"tokenizer.ggml.pre={name!r} is not supported (supported: {', '.join(sorted(_SPLITTINGS))})"
        )
    return _SPLITTINGS[name]
