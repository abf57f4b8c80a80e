"""What a checkpoint says about text: its tokenizer, its end tokens and its sampling defaults."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from forkwright.grammar.vocabulary import Vocabulary
from forkwright.hub.tokenizer import load_tokenizer
from forkwright.protocol.sampling import Sampling
from forkwright.runtime.text.encoder import Encoder


@dataclass(frozen=True)
class Language:
    vocabulary: Vocabulary
    encoder: Encoder
    defaults: Sampling

    @classmethod
    def load(cls, model: str, vocabulary_size: int) -> "Language":
        tokenizer, config = load_tokenizer(model)
        vocabulary = Vocabulary(tokenizer, vocabulary_size, config["eos_token_id"])
        return cls(vocabulary, Encoder(tokenizer, vocabulary), _sampling_defaults(config))

    def spelling(self, token: int) -> bytes:
        """For people to read: a control token too has its text here."""
        return self.vocabulary.token_bytes[token] or self._control_texts.get(token, b"")

    @cached_property
    def _control_texts(self) -> dict[int, bytes]:
        return {token: text.encode() for text, token in self.vocabulary.control_tokens.items()}


def _sampling_defaults(config: dict[str, Any]) -> Sampling:
    names = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
    defaults = {name: config.get(name) for name in names} | {"max_tokens": config.get("max_new_tokens")}
    if config.get("do_sample") is False:
        defaults["temperature"] = 0
    return Sampling.of(defaults)
