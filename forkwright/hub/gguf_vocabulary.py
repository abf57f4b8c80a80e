"""The tokens of a GGUF file: their ids and types, and which of them begin and end a sequence."""

from collections.abc import Mapping
from typing import Any

from gguf import TokenType

from forkwright.protocol.errors import ModelError

_PREFIX = "tokenizer.ggml."

_MODELS = ("gpt2", "llama", "gemma4")

_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}

# Most files name only one of the tokens that end generation. llama.cpp finds the rest by their text.
_END_TEXTS = {
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|eot|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end|>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<turn|>",
    "<|tool_response>",
    "<|return|>",
    "<|call|>",
    "<｜end▁of▁sentence｜>",
}

# Some vocabularies have these as plain text: in Qwen's and Gemma's, `</s>` is an HTML tag.
_AMBIGUOUS_END_TEXTS = {"</s>", "<eos>", "<EOT>", "[EOT]", "[EOS]"}

# The converter makes these control tokens of Gemma 4 user-defined, so that llama.cpp prints them.
_GEMMA_4_CONTROLS = {
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<tool_response|>",
    '<|"|>',
}


class GgufVocabulary:
    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self.fields = {
            key.removeprefix(_PREFIX): value for key, value in metadata.items() if key.startswith(_PREFIX)
        }
        if (model := self.fields.get("model")) not in _MODELS:
            raise ModelError(f"{_PREFIX}model={model!r} is not supported (supported: {', '.join(_MODELS)})")
        self.is_sentencepiece, self._is_gemma_4 = model != "gpt2", model == "gemma4"
        self._default_ids = _SENTENCEPIECE_IDS if model == "llama" else {}
        self.texts: list[str] = self.fields["tokens"]
        self.types: list[int] = list(self.fields.get("token_type") or [TokenType.NORMAL] * len(self.texts))
        if len(self.types) < len(self.texts):
            raise ModelError(f"{_PREFIX}token_type has {len(self.types)} values for {len(self.texts)} tokens")
        self.end_tokens = self._end_tokens()
        self._correct_control_types()

    def named(self, role: str) -> int | None:
        """The token that `<role>_token_id` names. As in llama.cpp, an id out of range is ignored."""
        tokens = (self.fields.get(f"{role}_token_id"), self._default_ids.get(role))
        return next((token for token in tokens if token is not None and 0 <= token < len(self.texts)), None)

    def of_type(self, *types: TokenType) -> dict[str, int]:
        """The ids of the tokens of these types, by their text."""
        return {text: token for token, text in enumerate(self.texts) if text and self.types[token] in types}

    def _end_tokens(self) -> list[int]:
        named = [token for role in ("eos", "eot", "eom") if (token := self.named(role)) is not None]
        # In gpt-oss's format, `<|end|>` ends one of the several messages of a reply.
        texts = _END_TEXTS - {"<|end|>"} if "<|return|>" in self.texts else _END_TEXTS
        found = [
            token
            for token, text in enumerate(self.texts)
            if text in texts or (text in _AMBIGUOUS_END_TEXTS and self._is_reserved(token))
        ]
        return list(dict.fromkeys(named + found))

    def _is_reserved(self, token: int) -> bool:
        """Whether it is a control token, or SentencePiece's own EOS, which Phi-3 has as user-defined."""
        return token == self._default_ids.get("eos") or self.types[token] == TokenType.CONTROL

    def _correct_control_types(self) -> None:
        """Make the BOS and the end tokens control tokens, which older converters did not always do."""
        demoted = self.of_type(TokenType.USER_DEFINED) if self._is_gemma_4 else {}
        for token in [*self.end_tokens, *(demoted[text] for text in _GEMMA_4_CONTROLS & demoted.keys())]:
            self.types[token] = TokenType.CONTROL
        # A model without a BOS may name llama.cpp's default, token 11, which is a comma.
        if (bos := self.named("bos")) is not None and len(self.texts[bos]) > 1:
            self.types[bos] = TokenType.CONTROL
