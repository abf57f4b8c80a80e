"""What a checkpoint says about text: its tokenizer, its end tokens and its sampling defaults."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from transformers import AutoTokenizer, GenerationConfig

from forkwright.grammar.vocabulary import Vocabulary
from forkwright.protocol.errors import ModelError
from forkwright.protocol.sampling import Sampling
from forkwright.runtime.text.encoder import Encoder


@dataclass(frozen=True)
class Language:
    vocabulary: Vocabulary
    encoder: Encoder
    defaults: Sampling

    @classmethod
    def load(cls, model: str, vocabulary_size: int) -> "Language":
        try:
            tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=False)
        except Exception as error:  # Each tokenizer class fails in its own way.
            raise ModelError(f"Cannot load the tokenizer of {model!r}: {error}") from error
        config = _generation_config(model)
        named = config.get("eos_token_id")
        ends = [tokenizer.eos_token_id, *(named if isinstance(named, list) else [named])]
        vocabulary = Vocabulary(tokenizer, vocabulary_size, [token for token in ends if token is not None])
        return cls(vocabulary, Encoder(tokenizer, vocabulary), _sampling_defaults(config))

    def spelling(self, token: int) -> bytes:
        """For people to read: a control token too has its text here."""
        return self.vocabulary.token_bytes[token] or self._control_texts.get(token, b"")

    @cached_property
    def _control_texts(self) -> dict[int, bytes]:
        return {token: text.encode() for text, token in self.vocabulary.control_tokens.items()}


def _generation_config(model: str) -> dict[str, Any]:
    try:
        return GenerationConfig.from_pretrained(model).to_diff_dict()
    except OSError:
        return {}


def _sampling_defaults(config: dict[str, Any]) -> Sampling:
    names = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
    defaults = {name: config.get(name) for name in names} | {"max_tokens": config.get("max_new_tokens")}
    if config.get("do_sample") is False:
        defaults["temperature"] = 0
    return Sampling.of(defaults)
