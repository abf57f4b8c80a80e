"""Keeps a model that wants other white space than ours on the tokens that it was trained on.

No text is ruled out here, only ways of cutting it into tokens. A model that means to break the line after a
bracket takes the bare bracket, and finds no line break allowed. Left alone, it would close the array at once.
"""

from forkwright.grammar.history import MatcherHistory
from forkwright.grammar.masks import is_empty
from forkwright.grammar.reader import Gap
from forkwright.protocol.step import Mask

_CLOSERS = {b"[": b"]", b"{": b"}"}


def without_seams(mask: Mask, trail: MatcherHistory) -> Mask:
    """Drops a lone space before a string or a word or after two others, and a bare bracket's closer."""
    if [step.piece for step in trail.steps[-2:]] == [b" ", b" "] and trail.vocabulary.has(b"  "):
        return _preferably(mask, trail.vocabulary.lone_spaces)
    if not (gap := trail.last.reader.gap(trail.text)):
        return mask
    if _is_bare(gap, trail):
        return without_closer(mask, trail)
    return mask if gap.may_be_number else _preferably(mask, trail.vocabulary.lone_spaces)


def without_closer(mask: Mask, trail: MatcherHistory) -> Mask:
    return _preferably(mask, trail.vocabulary.starting_with(_CLOSERS[trail.text[-1:]]))


def is_undecided(trail: MatcherHistory) -> bool:
    """Whether a bracket has just opened, and only the next token can tell if the model meant it to be empty.

    White space is then offered too. It is never written: it stands for "not empty".
    """
    if (closer := _CLOSERS.get(trail.text[-1:])) is None or not (gap := trail.last.reader.gap(trail.text)):
        return False
    token = trail.vocabulary.byte_tokens[closer[0]]
    return not _is_bare(gap, trail) and token >= 0 and trail.matcher.accepts([token])


def quoted(trail: MatcherHistory) -> Mask | None:
    """The tokens that hold both the bracket that has just opened and the quote that must follow it."""
    if trail.text[-1:] not in _CLOSERS:
        return None
    gap, piece = trail.last.reader.gap(trail.text), trail.last.piece + b'"'
    if gap and gap.is_string and trail.vocabulary.has(piece):
        return trail.vocabulary.starting_with(piece)
    return None


def _is_bare(gap: Gap, trail: MatcherHistory) -> bool:
    """Whether a bracket has just opened, which the model could have had in one token with its closer."""
    return gap.mark in _CLOSERS and trail.vocabulary.has(trail.last.piece + _CLOSERS[gap.mark])


def _preferably(mask: Mask, unwanted: Mask) -> Mask:
    return mask if is_empty(wanted := mask & ~unwanted) else wanted
