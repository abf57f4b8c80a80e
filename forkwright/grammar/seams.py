"""Keeps a model that wanted other white space than ours on the tokens that it was trained on.

No text is ruled out here, only ways of cutting it into tokens. A model that means to break the line after a
bracket takes the bare bracket, and finds no line break allowed. Left alone, it would close the array at once.
"""

from forkwright.grammar.masks import is_empty
from forkwright.grammar.reader import Gap
from forkwright.grammar.trail import Trail
from forkwright.protocol.step import Mask

_CLOSERS = {b"[": b"]", b"{": b"}"}


def without_seams(mask: Mask, trail: Trail) -> Mask:
    """Drops a lone space before a string or a word, and the closer after a bracket that was taken bare."""
    if not (gap := trail.last.reader.gap(trail.text)):
        return mask
    if _is_bare(gap, trail):
        wanted = mask & ~trail.vocabulary.starting_with(_CLOSERS[gap.mark])
    else:
        wanted = mask if gap.may_be_number else mask & ~trail.vocabulary.lone_spaces
    return mask if is_empty(wanted) else wanted


def retake(trail: Trail) -> Mask | None:
    """The tokens to choose among in place of the last, if that was a bare bracket before a string."""
    gap = trail.last.reader.gap(trail.text)
    if gap and gap.is_string and _is_bare(gap, trail) and trail.vocabulary.has(trail.last.piece + b'"'):
        return trail.vocabulary.starting_with(trail.last.piece + b'"')
    return None


def _is_bare(gap: Gap, trail: Trail) -> bool:
    """Whether a bracket has just opened, which the model could have had in one token with its closer."""
    return gap.mark in _CLOSERS and trail.vocabulary.has(trail.last.piece + _CLOSERS[gap.mark])
