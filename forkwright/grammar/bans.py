"""Bans text that failed a check from later masks, under every tokenization of that text."""

from typing import NamedTuple, Self

from forkwright.grammar.masks import is_empty
from forkwright.grammar.reader import END, Violation
from forkwright.grammar.vocabulary import Vocabulary
from forkwright.protocol.step import Mask


class Bans(NamedTuple):
    """The byte prefixes that one generation must not write again."""

    prefixes: tuple[bytes, ...] = ()
    """Hard bans: no valid text starts with one of these, or none that the model means to write."""
    soft_prefixes: tuple[bytes, ...] = ()
    """Soft bans: prefixes whose continuations kept failing. They apply only if another token is allowed."""
    failure_starts: tuple[int, ...] = ()
    """For each failed check, the byte offset at which the invalid part may start."""

    def with_violation(self, violation: Violation) -> Self:
        return self.with_ban(violation.prefix)._replace(
            failure_starts=(*self.failure_starts, violation.start)
        )

    def with_ban(self, prefix: bytes) -> Self:
        return self._replace(prefixes=(*(one for one in self.prefixes if not one.startswith(prefix)), prefix))

    def with_soft_ban(self, prefix: bytes) -> Self:
        return self._replace(soft_prefixes=(*self.soft_prefixes, prefix))

    def restrict(self, text: bytes) -> bool:
        """Whether some continuation of `text` is banned."""
        return any(prefix.startswith(text) for prefix in self.prefixes)

    def forbids_end(self, text: bytes) -> bool:
        return bool(self.prefixes) and text + END in self.prefixes

    def apply(self, mask: Mask, text: bytes, healed_bytes: bytes, vocabulary: Vocabulary) -> Mask:
        """Remove from `mask` the tokens that would extend `text` to a banned prefix.

        Under token healing, each token starts with `healed_bytes`, which belong to the prompt.
        """

        def without(mask: Mask, prefixes: tuple[bytes, ...]) -> Mask:
            for rest in (prefix[len(text) :] for prefix in prefixes if prefix.startswith(text)):
                if rest != END:
                    mask = mask & ~vocabulary.starting_with(healed_bytes + rest)
                elif not healed_bytes:
                    mask = mask & ~vocabulary.end_mask
            return mask

        allowed = without(mask, self.prefixes)
        preferred = without(allowed, self.soft_prefixes)
        return allowed if is_empty(preferred) else preferred
