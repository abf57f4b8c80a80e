"""Finds where a chat template puts generated text, so that its token ids can be kept.

The template is rendered once more, with a numbered mark at each end of each span of ids. Marks may change
what a template does, so they count only where the text around them equals that of the unmarked rendering.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from msgspec.structs import replace

from forkwright.grammar.vocabulary import Vocabulary
from forkwright.protocol.errors import InputError
from forkwright.protocol.transcript import Piece, Role, Tokens, Turn
from forkwright.runtime.text.markup import ControlTokens, Markup

_MARK = re.compile("\ud801([0-9]{1,9})\ud802")


class Placement(NamedTuple):
    """Pieces that take the place of `rendered[start:end]`."""

    start: int
    end: int
    pieces: tuple[Piece, ...]


class _Span(NamedTuple):
    tokens: Tokens
    starts_turn: bool


class _Chunk(NamedTuple):
    """The text between two marks, and the spans that start and end with it."""

    text: str
    opened: _Span | None
    closed: _Span | None


class _SpanMarkup(Markup):
    """Marks the start of span `n` with the number `2n`, and its end with `2n + 1`."""

    def __init__(self, tokens: ControlTokens, escape: Callable[[str], str]) -> None:
        super().__init__(tokens, escape)
        self._starts: dict[int, _Span] = {}
        self._ends: dict[int, _Span] = {}

    def write(self, pieces: Iterable[Piece], role: Role | None) -> str:
        return "".join(self._marked(piece, role, index == 0) for index, piece in enumerate(pieces))

    def read(self, marked: str) -> Iterator[_Chunk]:
        parts = _MARK.split(marked)
        numbers = [-1, *map(int, parts[1::2]), -1]
        for text, before, after in zip(parts[::2], numbers, numbers[1:], strict=False):
            yield _Chunk(text, self._starts.get(before), self._ends.get(after))

    def _marked(self, piece: Piece, role: Role | None, starts_turn: bool) -> str:
        text, number = super().write([piece], role), 2 * len(self._starts)
        if not isinstance(piece, Tokens):
            return text
        self._starts[number] = self._ends[number + 1] = _Span(piece, starts_turn)
        return f"\ud801{number}\ud802{text}\ud801{number + 1}\ud802"


class SpanFinder:
    def __init__(self, vocabulary: Vocabulary, control_tokens: ControlTokens) -> None:
        self._vocabulary = vocabulary
        self._control_tokens = control_tokens
        self._is_canonical = lru_cache(512)(lambda span: tuple(vocabulary.encode(span.text)) == span.ids)

    def find(
        self, rendered: str, render: Callable[[Markup], str], escape: Callable[[str], str]
    ) -> list[Placement]:
        """The spans in `rendered`, which is what `render` gives for that way to escape."""
        tokens = self._control_tokens
        markup = _SpanMarkup(tokens, escape)
        try:
            marked = tokens.split_at_marked(render(markup))
        except InputError:
            return []
        placements: list[Placement] = []
        offset = 0
        for plain, with_marks in zip(tokens.split_at_marked(rendered), marked, strict=False):
            if plain != with_marks:
                chunks = markup.read(tokens.unescape(with_marks))
                placements += self._align(chunks, tokens.unescape(plain), offset)
            offset += len(plain)
        return placements

    def find_calls(self, rendered: str, turns: Iterable[Turn]) -> Iterator[Placement]:
        """The turns with calls that the template writes exactly as the model did."""
        position = 0
        for span in (turn.verbatim[0] for turn in turns if turn.tool_calls and turn.verbatim):
            assert isinstance(span, Tokens)
            text = self._vocabulary.display_text(span.ids)
            if span.replaces is None and (start := rendered.find(text, position)) >= 0:
                position = start + len(text)
                yield Placement(start, position, (Tokens(text, span.ids),))

    def split(self, span: Tokens, index: int) -> tuple[Tokens, Tokens] | None:
        """The tokens before `index` and the rest, or None if that is inside a character."""
        if not index:
            return Tokens("", ()), span
        rest = self._decoded(span.ids[index:])
        if not rest or not span.text.endswith(rest.text):
            return None
        return replace(span, text=span.text.removesuffix(rest.text), ids=span.ids[:index]), rest

    def _align(self, chunks: Iterable[_Chunk], plain: str, offset: int) -> list[Placement]:
        """The spans in `plain`, if the chunks spell it. A mark keeps white space from being trimmed."""
        placements: list[Placement] = []
        position = 0
        for chunk in chunks:
            forms = (chunk.text, chunk.text.rstrip(), chunk.text.lstrip(), chunk.text.strip())
            shown = next((form for form in forms if plain.startswith(form, position)), None)
            if shown is None:
                return []
            if placement := self._place(chunk, shown, offset + position):
                placements.append(placement)
            position += len(shown)
        return placements if position == len(plain) else []

    def _place(self, chunk: _Chunk, shown: str, start: int) -> Placement | None:
        """The ids for a chunk that is rendered as `shown`.

        A reply that the template only trims is kept whole, so that its KV cache is reused.
        """
        (text, opened, closed), end = chunk, start + len(shown)
        is_whole = opened and opened is closed and text == opened.tokens.text
        if opened and is_whole and (opened.starts_turn or text[:1] == shown[:1]):
            return Placement(start, end, (opened.tokens,))
        if opened and (kept := self._surviving(opened.tokens, shown, from_end=False)):
            return Placement(start, start + len(kept.text), (kept,))
        if closed and (kept := self._surviving(closed.tokens, shown, from_end=True)):
            return Placement(end - len(kept.text), end, (kept,))
        return None

    def _surviving(self, span: Tokens, text: str, from_end: bool) -> Tokens | None:
        """The span's first tokens that `text` starts with, or its last that `text` ends with.

        None if the tokenizer would choose those too: their text is then tokenized with its surroundings.
        """
        step = -1 if from_end else 1
        data, size, count = text.encode(errors="surrogatepass")[::step], 0, 0
        for token in span.ids[::step]:
            piece = self._vocabulary.token_bytes[token][::step]
            if not data.startswith(piece, size):
                break
            size, count = size + len(piece), count + 1
        kept = self._decoded(span.ids[::step][:count][::step])
        return kept if kept and kept.text and not self._is_canonical(kept) else None

    def _decoded(self, ids: tuple[int, ...]) -> Tokens | None:
        try:
            return Tokens(self._vocabulary.join(ids).decode(), ids)
        except UnicodeDecodeError:
            return None
