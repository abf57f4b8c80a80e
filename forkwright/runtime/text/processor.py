"""Loads a model's text processing: its vocabulary, prompt encoder and default sampling parameters."""

from dataclasses import dataclass
from typing import Any

from forkwright.grammar.vocabulary import Vocabulary
from forkwright.hub.tokenizer import load_tokenizer
from forkwright.protocol.sampling import Sampling
from forkwright.runtime.images.reader import ImageReader
from forkwright.runtime.text.encoder import Encoder


@dataclass(frozen=True)
class TextProcessor:
    vocabulary: Vocabulary
    encoder: Encoder
    defaults: Sampling

    @classmethod
    def load(cls, model: str, vocabulary_size: int, images: ImageReader | None = None) -> "TextProcessor":
        tokenizer, config = load_tokenizer(model)
        vocabulary = Vocabulary(tokenizer, vocabulary_size, config["eos_token_id"])
        return cls(vocabulary, Encoder(tokenizer, vocabulary, images), _sampling_defaults(config))


def _sampling_defaults(config: dict[str, Any]) -> Sampling:
    names = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
    defaults = {name: config.get(name) for name in names} | {"max_tokens": config.get("max_new_tokens")}
    if config.get("do_sample") is False:
        defaults["temperature"] = 0
    return Sampling.of(defaults)
