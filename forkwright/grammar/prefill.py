"""Continues a constrained value from a prefill: the beginning of a reply, given by the client.

The value may follow an introduction, such as a sentence or a code fence.
"""

import copy
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from forkwright.grammar.constraint import TokenConstraint
from forkwright.grammar.engines.base import ITEM_SEPARATOR, KEY_SEPARATOR
from forkwright.grammar.grammar import Grammar
from forkwright.grammar.guide import Guide
from forkwright.grammar.masks import is_empty
from forkwright.grammar.reader import ValueRead
from forkwright.grammar.vocabulary import Vocabulary
from forkwright.protocol.errors import ConstraintError, InputError
from forkwright.protocol.step import Mask

_MAX_STARTS = 16
_INTRODUCTION_END = re.compile(
    r"""\A\s+ | ```\w*\s*                    # Leading whitespace, or a code fence.
    | (?<![\d"]) [.!?:] \** (?:\s+|\Z)       # The end of a sentence, or a label's colon.
    | [。！？：] \s*
    | (?<=[^\s\d]) \ *+ \n \s*               # The end of a line.
    | (?<=\s) [^\W\d]++ ,? \ +               # A word that is not the first.
    """,
    re.VERBOSE,
)
_FIRST_WORD = re.compile(r"\S+\s?")
# Brackets and quotes belong to the introduction only if they are closed and more text follows, as "[1]" may.
_BEFORE_JSON = re.compile(r'(?:[^\[{"]++|(?!\A)(?:[\[{][^\[\]{}"]*+[\]}]|"[^"\n]*+")(?=\s*\S))*+')

_SPACE = r"[ \t\r\n]"
_STRING = re.compile(r'"(?:[^"\\]|\\.?)*+"?', re.DOTALL)
# Whitespace inside a number or a word is not matched, so that the grammar refuses it.
_STRING_OR_SPACING = re.compile(
    rf"{_STRING.pattern}|{_SPACE}*+([,:])({_SPACE}*+)|(?<![\w.+-]){_SPACE}++|{_SPACE}++(?=[\]}}]|\Z)",
    re.DOTALL,
)
_SPACE_AFTER_WORD = re.compile(rf"[\w.+-]{_SPACE}++\Z")
_BRACKET_OR_NUMBER_AT_END = re.compile(r"(?:[\[{+-]|\d[.eE]?)\Z")
_SEPARATORS = {",": ITEM_SEPARATOR, ":": KEY_SEPARATOR}


def can_heal_prefill(text: str) -> bool:
    """Token healing is off after a bracket or in a number, where JSON's masks test a token's first byte."""
    return not _BRACKET_OR_NUMBER_AT_END.search(text.rstrip())


@dataclass(frozen=True)
class Prefill:
    text: str
    grammar: Grammar
    is_json: bool

    def guide(self, vocabulary: Vocabulary, healed: int | None, close_within: int | None) -> TokenConstraint:
        """Like `Grammar.guide`, for the rest of the value. Raises `InputError` if there can be none."""
        for start in self._starts():
            if rest := self._grammar_after(start):
                guide = rest.guide(healed, close_within)
                is_after_number = self._ends_word(start) and start.rstrip()[-1].isdigit()
                return _AfterNumber(guide, vocabulary) if is_after_number else guide
        keys = ". Required keys must come in the schema's order" if self.is_json and "{" in self.text else ""
        raise InputError(
            f"No value that the constraint allows starts with the final message, {self.text!r:.200}{keys}"
        )

    def _starts(self) -> Iterator[str]:
        """The ends of the text that may be the start of the value, longest first."""
        yield (text := self.text)
        if self.is_json and (before := _BEFORE_JSON.match(text)) and before.end() < len(text):
            # A later bracket is not tried: it is inside this value.
            yield text[before.end() :]
        elif not ((word := _FIRST_WORD.match(text)) and self._grammar_after(word[0])):
            ends = [found.end() for found in _INTRODUCTION_END.finditer(text)]
            yield from (text[end:] for end in ends[-_MAX_STARTS:])

    def _grammar_after(self, start: str) -> Grammar | None:
        if not self.is_json:
            return self.grammar.after(start)
        # Grammars allow only the whitespace of `json.dumps`, and a prefill may have any.
        respaced = _STRING_OR_SPACING.sub(_respace, start)
        if self._ends_word(start) and not self._is_word_complete(respaced):
            return None
        return self.grammar.after(respaced)

    def _ends_word(self, start: str) -> bool:
        """Whether trailing whitespace ends a number, true, false or null."""
        return self.is_json and bool(_SPACE_AFTER_WORD.search(_STRING.sub('""', start)))

    def _is_word_complete(self, respaced: str) -> bool:
        return any(self.grammar.after(respaced + byte) for byte in ",]}") or self.grammar.accepts(respaced)


def _respace(found: re.Match[str]) -> str:
    if not found[1]:
        return found[0] if found[0].startswith('"') else ""
    # After a last comma or colon, the model writes the space as part of its next token.
    return found[1] if found.end() == len(found.string) and not found[2] else _SEPARATORS[found[1]]


class _AfterNumber:
    """A guide whose first token may not extend the prefill's last number, which whitespace has ended."""

    is_free = False

    def __init__(self, guide: Guide, vocabulary: Vocabulary) -> None:
        self._guide = guide
        self._count = 0
        self._first_tokens = vocabulary.end_mask
        for delimiter in (b",", b"]", b"}"):
            self._first_tokens = self._first_tokens | vocabulary.starting_with(delimiter)

    @property
    def finished(self) -> bool:
        return self._guide.finished

    @property
    def steered(self) -> bool:
        return self._guide.steered

    @property
    def settled(self) -> int:
        return self._guide.settled

    @property
    def can_end(self) -> bool:
        return self._guide.can_end

    def mask(self) -> Mask:
        mask = self._guide.mask()
        if self._count == 0 and is_empty(mask := mask & self._first_tokens):
            raise ConstraintError("no token can continue the text")
        return mask

    def fast_forward(self, limit: int) -> list[int]:
        tokens = self._guide.fast_forward(limit) if self._count else []
        self._count += len(tokens)
        return tokens

    def copied_token(self) -> int | None:
        return self._guide.copied_token()

    def values(self) -> list[ValueRead]:
        return self._guide.values()

    def advance(self, token: int) -> int:
        rolled_back = self._guide.advance(token)
        self._count += 1 - rolled_back
        return rolled_back

    def fork(self) -> Self:
        clone = copy.copy(self)
        clone._guide = self._guide.fork()
        return clone
