"""Builds a tokenizer and a generation config from GGUF metadata.

transformers' own conversion is not used: it drops control tokens that are not spelled in the byte alphabet,
adds tokens that the file does not have, and treats unused ones as text.
"""

import re
from collections.abc import Mapping
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast
from transformers.tokenization_utils_base import generate_merges

from forkwright.hub.gguf_pre_tokenizers import find_splitting
from forkwright.hub.gguf_vocabulary import GgufVocabulary

Metadata = Mapping[str, Any]

_SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN)
_TEXT = (TokenType.NORMAL, TokenType.USER_DEFINED)

_NAMED_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}

_PHI_3 = re.compile(r"\bphi[-_ ]?3", re.IGNORECASE)
_PHI_3_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")

_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


class GgufTokenizer(PreTrainedTokenizerFast):
    """Its length counts the file's unused tokens, which the backend lacks, so every id is below it."""

    def __init__(self, size: int, **options: Any) -> None:
        self._size = size
        super().__init__(**options)  # type: ignore[no-untyped-call]

    def __len__(self) -> int:
        return self._size


def build_tokenizer(metadata: Metadata) -> PreTrainedTokenizerFast:
    vocabulary = GgufVocabulary(metadata)
    backend = _sentencepiece(vocabulary, metadata) if vocabulary.is_sentencepiece else _byte_level(vocabulary)
    _add_whole_tokens(backend, vocabulary, strips=vocabulary.is_sentencepiece and _is_phi_3(metadata))
    tokenizer = GgufTokenizer(
        len(vocabulary.texts), tokenizer_object=backend, chat_template=_template(metadata)
    )
    # The constructor would make these control tokens, but some files pad with ordinary text such as "!".
    for name, role in _NAMED_TOKENS.items():
        if (token := vocabulary.named(role)) is not None:
            setattr(tokenizer, name, vocabulary.texts[token])
    if (bos := vocabulary.named("bos")) is not None and _adds_bos(vocabulary):
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            "BOS $A", special_tokens=[{"id": "BOS", "ids": [bos], "tokens": [vocabulary.texts[bos]]}]
        )
    return tokenizer


def generation_config(metadata: Metadata) -> dict[str, Any]:
    sampling = {name: metadata.get(f"general.sampling.{key}") for name, key in _SAMPLING.items()}
    return sampling | {"eos_token_id": GgufVocabulary(metadata).end_tokens}


def _byte_level(vocabulary: GgufVocabulary) -> Tokenizer:
    splitting = find_splitting(vocabulary.fields.get("pre"))
    backend = _bpe(vocabulary, vocabulary.fields["merges"], ignore_merges=splitting.ignores_merges)
    if vocabulary.fields.get("normalizer.nfc", splitting.is_nfc):
        backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = splitting.pre_tokenizer()
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece(vocabulary: GgufVocabulary, metadata: Metadata) -> Tokenizer:
    merges = vocabulary.fields.get("merges") or _merges_from_scores(vocabulary)
    unknown = next(iter(vocabulary.of_type(TokenType.UNKNOWN)), None)
    backend = _bpe(vocabulary, merges, byte_fallback=True, unk_token=unknown, fuse_unk=True)
    is_gemma = metadata["general.architecture"].startswith("gemma")
    adds_space = vocabulary.fields.get("add_space_prefix", not is_gemma)
    if adds_space and _is_phi_3(metadata):
        # Unlike Metaspace, this adds the space after each control token too, and before another space.
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        scheme = "first" if adds_space else "never"
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=int(adds_space))])
    return backend


def _bpe(vocabulary: GgufVocabulary, merges: list[str], **options: Any) -> Tokenizer:
    """Unused tokens are left out, so they have no text. No merge of users' text gives a control token."""
    pieces = vocabulary.of_type(*_TEXT)
    pairs = [(left, right) for left, _, right in (merge.partition(" ") for merge in merges)]
    pairs = [(left, right) for left, right in pairs if {left, right, left + right} <= pieces.keys()]
    return Tokenizer(models.BPE(pieces | vocabulary.of_type(TokenType.BYTE, *_SPECIAL), pairs, **options))


def _merges_from_scores(vocabulary: GgufVocabulary) -> list[str]:
    pieces, scores = vocabulary.of_type(*_TEXT), vocabulary.fields.get("scores", ())
    # A file converted without its tokenizer.model has one score for all. Ids follow the merges' order too.
    if len(set(scores)) < 2:
        scores = range(0, -len(vocabulary.texts), -1)
    merges = generate_merges(pieces, {text: scores[token] for text, token in pieces.items()})
    return [" ".join(pair) for pair in merges]


def _add_whole_tokens(backend: Tokenizer, vocabulary: GgufVocabulary, strips: bool) -> None:
    """Add the tokens that are matched in raw text. Phi-3's also consume the whitespace that follows them."""
    special = vocabulary.of_type(*_SPECIAL)
    backend.add_tokens(
        [
            AddedToken(
                text,
                special=text in special,
                normalized=False,
                rstrip=strips and text not in _PHI_3_UNSTRIPPED,
            )
            for text in vocabulary.of_type(TokenType.USER_DEFINED) | special
        ]
    )


def _is_phi_3(metadata: Metadata) -> bool:
    """GGUF does not record how Phi-3's tokenizer differs. Some copies of the model are stored as Llama."""
    return bool(_PHI_3.search(f"{metadata['general.architecture']} {metadata.get('general.name')}"))


def _adds_bos(vocabulary: GgufVocabulary) -> bool:
    default = vocabulary.is_sentencepiece or find_splitting(vocabulary.fields.get("pre")).adds_bos
    return bool(vocabulary.fields.get("add_bos_token", default))


def _template(metadata: Metadata) -> str | dict[str, str] | None:
    template: str | None = metadata.get("tokenizer.chat_template")
    if for_tools := metadata.get("tokenizer.chat_template.tool_use"):
        return {"default": template or for_tools, "tool_use": for_tools}
    return template
