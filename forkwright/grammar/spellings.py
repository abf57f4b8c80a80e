"""Keeps the rarer spellings of a JSON value from changing or slowing the ordinary one.

The grammar lets `3.7` start an integer, since `3.7e1` is one. But a model that means 3.7 wants to end the
number there, and would be forced on to a value far from it. One that wants a line break after `12` could be
forced to `120` or `12.0000`. So inside a number the mask may hold every token. Sampling one that the grammar
refuses writes nothing: it ends the number, after any digits that needed an exponent are rolled back.

The grammar also allows `3.0` for `3` and `\\u00e9` for `é`, so by the grammar alone neither is forced.
Fast-forward ignores those spellings, since they give the same value.
"""

from forkwright.grammar.engines.base import Matcher, find_forced_tokens
from forkwright.grammar.history import MatcherHistory
from forkwright.grammar.masks import is_empty
from forkwright.grammar.reader import CLOSERS, OpenNumber
from forkwright.grammar.vocabulary import Vocabulary
from forkwright.protocol.step import Mask

_NEEDED_ESCAPES = (rb"\"", rb"\\", rb"\u000", rb"\u001")
"""The starts of the escapes for characters that JSON cannot spell as themselves."""


def number_mask(number: OpenNumber, mask: Mask, vocabulary: Vocabulary) -> Mask:
    """Every token, if `mask` could force a model that means to end the number to extend it."""
    ends = vocabulary.end_mask
    for byte in CLOSERS:
        ends = ends | vocabulary.starting_with(bytes([byte]))
    if number.pending_from is None and (is_empty(mask & ends) or is_empty(mask & ~ends)):
        return mask
    return vocabulary.starting_with(b"") | ends


def forced_tokens(history: MatcherHistory) -> list[int]:
    """The tokens to fast-forward."""
    matcher, vocabulary, reader = history.matcher, history.vocabulary, history.last.reader
    if number := reader.number:
        if number.pending_from is not None:
            return []
        if (digits := number.remaining_digits()) is not None:
            return _forced_after_integer(history, digits)
    if (tokens := matcher.forced_tokens()) or not reader.offers_escapes():
        return tokens
    return find_forced_tokens(matcher, vocabulary, lambda: _mask_without_escapes(matcher, vocabulary))


def _mask_without_escapes(matcher: Matcher, vocabulary: Vocabulary) -> Mask:
    """The matcher's mask, less the backslash where it only respells a character that the mask holds."""
    escapes = (vocabulary.tokenize_bytewise(escape) for escape in _NEEDED_ESCAPES)
    is_needed = any(tokens and matcher.accepts(tokens) for tokens in escapes)
    return matcher.mask() if is_needed else matcher.mask() & ~vocabulary.starting_with(b"\\")


def _forced_after_integer(history: MatcherHistory, digits: bytes) -> list[int]:
    """The tokens for an integer's remaining `digits`, and for the text that must follow it."""
    matcher, vocabulary = history.matcher, history.vocabulary
    options = [digits + bytes([closer]) for closer in CLOSERS]
    options = [
        one for one in options if (tokens := vocabulary.tokenize_bytewise(one)) and matcher.accepts(tokens)
    ]
    if len(options) != 1:
        return list(vocabulary.tokenize(digits) or ())
    tokens = vocabulary.tokenize_bytewise(options[0]) or ()
    matcher.advance(tokens)
    following, is_complete = vocabulary.join(matcher.forced_tokens()), matcher.can_end()
    matcher.rollback(len(tokens))
    # A closer with nothing forced after it is left to the model, since it may merge with the next bytes.
    return list(vocabulary.tokenize(options[0] + following if following or is_complete else digits) or ())
