"""Adjusts masks for models that prefer other JSON whitespace than the fixed separators.

These rules exclude tokenizations, never text. For example, a model that wants a line break after `[` samples
a bare `[` token instead of `["`, then finds line breaks masked. Its likeliest allowed token would be `]`,
which gives an empty array that it did not intend.
"""

from forkwright.grammar.history import MatcherHistory
from forkwright.grammar.masks import is_empty
from forkwright.grammar.reader import Delimiter
from forkwright.protocol.step import Mask

_CLOSERS = {b"[": b"]", b"{": b"}"}


def adjust_mask(mask: Mask, history: MatcherHistory) -> Mask:
    """Mask the tokens that a model picks only because the whitespace that it wanted is not allowed.

    These are a lone space before anything but a number, a third lone space in a row, and the closing bracket
    after a bare opening bracket.
    """
    if [step.piece for step in history.steps[-2:]] == [b" ", b" "] and history.vocabulary.has(b"  "):
        return _avoid(mask, history.vocabulary.lone_spaces)
    if not (delimiter := history.last.reader.delimiter(history.text)):
        return mask
    if _is_bare_bracket(delimiter, history):
        return without_closer(mask, history)
    return mask if delimiter.may_be_number else _avoid(mask, history.vocabulary.lone_spaces)


def without_closer(mask: Mask, history: MatcherHistory) -> Mask:
    """Mask the closer of the bracket that was just opened, unless nothing else is allowed."""
    return _avoid(mask, history.vocabulary.starting_with(_CLOSERS[history.text[-1:]]))


def bracket_may_be_empty(history: MatcherHistory) -> bool:
    """Whether a bracket was just opened, and only the next token can show if it is meant to be empty.

    Whitespace tokens are then allowed too. Sampling one writes nothing, and is taken to mean "not empty".
    """
    closer = _CLOSERS.get(history.text[-1:])
    if closer is None or not (delimiter := history.last.reader.delimiter(history.text)):
        return False
    token = history.vocabulary.byte_tokens[closer[0]]
    return not _is_bare_bracket(delimiter, history) and token >= 0 and history.matcher.accepts([token])


def bracket_with_quote(history: MatcherHistory) -> Mask | None:
    """The tokens that combine the bracket just opened with a quote, if a string must follow it."""
    if history.text[-1:] not in _CLOSERS:
        return None
    delimiter, piece = history.last.reader.delimiter(history.text), history.last.piece + b'"'
    if delimiter and delimiter.is_string and history.vocabulary.has(piece):
        return history.vocabulary.starting_with(piece)
    return None


def _is_bare_bracket(delimiter: Delimiter, history: MatcherHistory) -> bool:
    """Whether the last token opens a bracket, and the vocabulary also has it joined to its closer."""
    closer = _CLOSERS.get(delimiter.byte)
    return closer is not None and history.vocabulary.has(history.last.piece + closer)


def _avoid(mask: Mask, unwanted: Mask) -> Mask:
    """Remove `unwanted` from the mask, unless that would leave it empty."""
    return mask if is_empty(wanted := mask & ~unwanted) else wanted
