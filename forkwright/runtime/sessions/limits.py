"""The longest prompt that a runtime can take."""

from dataclasses import dataclass

from forkwright.grammar.vocabulary import Vocabulary
from forkwright.protocol.errors import ContextLengthError


@dataclass(frozen=True)
class ContextLimit:
    tokens: int
    characters: int
    """No longer text can fit, so it is refused without being tokenized."""
    source: str
    """What sets the limit, as errors name it."""

    @classmethod
    def of(cls, model_context: int, pool_capacity: int, vocabulary: Vocabulary) -> "ContextLimit":
        tokens = min(model_context, pool_capacity)
        source = "the context" if tokens == model_context else "the KV pool (kv_cache_tokens)"
        return cls(tokens, tokens * max(map(len, vocabulary.token_bytes)), source)

    def error(self, what: str) -> ContextLengthError:
        return ContextLengthError(
            f"The prompt is too long: {what}, but {self.source} holds {self.tokens} tokens"
        )
