"""Text that checks have refused, kept out of later masks however it is cut into tokens."""

from typing import NamedTuple, Self

from forkwright.grammar.masks import is_empty
from forkwright.grammar.reader import END, Violation
from forkwright.grammar.vocabulary import Vocabulary
from forkwright.protocol.step import Mask


class Bans(NamedTuple):
    prefixes: tuple[bytes, ...] = ()
    """No valid text starts with one of these."""
    suspects: tuple[bytes, ...] = ()
    """Starts of text that kept failing. They are avoided only while there is another way."""
    faults: tuple[int, ...] = ()
    """For each failed check, where its fault may begin."""

    def after(self, violation: Violation) -> Self:
        return self.banning(violation.prefix)._replace(faults=(*self.faults, violation.start))

    def banning(self, prefix: bytes) -> Self:
        return self._replace(prefixes=(*(one for one in self.prefixes if not one.startswith(prefix)), prefix))

    def suspecting(self, prefix: bytes) -> Self:
        return self._replace(suspects=(*self.suspects, prefix))

    def forbids_end(self, text: bytes) -> bool:
        return bool(self.prefixes) and text + END in self.prefixes

    def apply(self, mask: Mask, text: bytes, owed: bytes, vocabulary: Vocabulary) -> Mask:
        """The mask after `text`, for tokens that start with the bytes `owed` to the prompt."""

        def without(mask: Mask, prefixes: tuple[bytes, ...]) -> Mask:
            for rest in (prefix[len(text) :] for prefix in prefixes if prefix.startswith(text)):
                if rest != END:
                    mask = mask & ~vocabulary.starting_with(owed + rest)
                elif not owed:
                    mask = mask & ~vocabulary.end_mask
            return mask

        allowed = without(mask, self.prefixes)
        preferred = without(allowed, self.suspects)
        return allowed if is_empty(preferred) else preferred
