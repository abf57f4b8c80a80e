"""Writes a transcript's text for a chat template, escaping what could become a control token.

To escape a character is to replace it with a lone surrogate. Valid text has none, so users cannot forge one.
The text keeps its length, and however a template cuts it, no mark is left beside the template's own tokens.
"""

import re
from collections.abc import Callable, Collection, Iterable
from itertools import pairwise
from typing import Any

from forkwright.protocol.images import Image
from forkwright.protocol.transcript import CUT, Piece, Role, Text, check_text

IMAGE = "\ud805"
"""Stands for an image in a message's content, which stays a string until the template gets it."""

_FIRST_SURROGATE = 0xDB80
_TAG = re.compile(r"""[<\[][^\s<>\[\]'"]+[>\]]""")


def _any_of(texts: Collection[str]) -> str:
    """A regex that tests the first character on its own, so ordinary text skips thousands of alternatives."""
    longest_first = sorted(texts, key=len, reverse=True) or [CUT]
    starts = "".join(sorted({text[0] for text in longest_first}))
    return f"(?=[{re.escape(starts)}])(?:{'|'.join(map(re.escape, longest_first))})"


class ControlTokens:
    """Finds and escapes the text of control tokens, and of unmarked tokens that serve as such."""

    def __init__(self, texts: Collection[str], template_source: str) -> None:
        self._marked = texts
        self._marked_token = re.compile(f"({_any_of(texts)})")
        self._unmarked: list[str] = []
        self._reply_tag = re.compile(f"({CUT})")
        tags = sorted(set(_TAG.findall(template_source))) or [CUT]
        self._template_tag = re.compile("(" + "|".join(map(re.escape, tags)) + ")")
        self._compile(texts)

    def add_unmarked(self, added: Iterable[str], template_text: str, reply_tags: Collection[str]) -> None:
        """Add the tags among the added tokens that the template writes, though they are not marked special.

        `reply_tags` are those that the model writes too, and that an assistant's text may therefore hold.
        """
        tags = (text for text in added if _TAG.fullmatch(text) and text not in self._marked)
        self._unmarked = [text for text in tags if text in template_text or text in reply_tags]
        self._reply_tag = re.compile(f"({_any_of([text for text in self._unmarked if text in reply_tags])})")
        self._compile([*self._marked, *self._unmarked])

    def _compile(self, texts: Collection[str]) -> None:
        starts = sorted({text[0] for text in texts or [CUT]})
        self._brackets = [start for start in (*starts, "|") if not (start.isalnum() or start.isspace())]
        escapable = enumerate(dict.fromkeys([*starts, "|", "\\"]), _FIRST_SURROGATE)
        self._surrogates = {character: chr(code) for code, character in escapable}
        any_of = _any_of(texts)
        backslashed = "|".join(rf"\\u{ord(surrogate):x}" for surrogate in self._surrogates.values())
        self._token = re.compile(f"({any_of})")
        self._backslashed = re.compile(rf"(?:{backslashed})(?!\\ud[c-f])")
        self._to_escape = re.compile(f"(?={any_of}|{self._backslashed.pattern}).", re.DOTALL)

    def occur_in(self, text: str) -> bool:
        return self._token.search(text) is not None

    def split(self, text: str) -> list[str]:
        """Split into alternating text and control tokens, starting and ending with text."""
        return self._token.split(text)

    def split_at_marked(self, text: str) -> list[str]:
        """Like `split`, but not at unmarked tokens, which generated text may hold."""
        return self._marked_token.split(text)

    def split_at_reply_tags(self, text: str) -> list[str]:
        return self._reply_tag.split(text)

    def break_unmarked(self, text: str) -> list[str]:
        """Cut the text inside each unmarked token, which the tokenizer then cannot find in any part."""
        cuts = [found.start() + 1 for found in self._token.finditer(text) if found[0] in self._unmarked]
        return [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]

    def escape_tokens(self, text: str) -> str:
        """Escape the first character of control tokens, and of what `without_backslashes` would change."""
        return self._to_escape.sub(lambda found: self._surrogates[found[0]], text)

    def escape_brackets(self, text: str) -> str:
        """Escape control tokens, and also the punctuation from which a template could assemble one.

        Tags that the template may look for, such as `</think>`, are left as they are.
        """
        if not any(start in text for start in self._surrogates):
            return text
        parts = self._template_tag.split(self.escape_tokens(text))
        for bracket in self._brackets:
            parts[::2] = [part.replace(bracket, self._surrogates[bracket]) for part in parts[::2]]
        return "".join(parts)

    def unescape(self, text: str) -> str:
        for character, surrogate in self._surrogates.items():
            text = text.replace(surrogate, character)
        return text

    def without_backslashes(self, rendered: str) -> str:
        """Restore the surrogates that a template wrote with backslashes, through `repr` or ASCII JSON."""
        return self._backslashed.sub(lambda found: chr(int(found[0][2:], 16)), rendered)


class Markup:
    """Writes all text that is not the template's own, for one rendering."""

    def __init__(self, tokens: ControlTokens, escape: Callable[[str], str]) -> None:
        self.has_escaped = False
        self._tokens = tokens
        self._escape = escape

    def write(self, pieces: Iterable[Piece], role: Role | None) -> str:
        return "".join(self._text(piece, role) for piece in pieces)

    def _text(self, piece: Piece, role: Role | None) -> str:
        if isinstance(piece, Image):
            return IMAGE
        if isinstance(piece, Text) and piece.raw:
            return piece.text
        parts = self._tokens.split_at_reply_tags(piece.text) if role in ("assistant", None) else [piece.text]
        parts[::2] = map(self.escape, parts[::2])
        return "".join(parts)

    def escape(self, value: Any) -> Any:
        """An escaped copy of a string, or of JSON data."""
        if isinstance(value, str):
            check_text(value)
            escaped = self._escape(value)
            self.has_escaped |= escaped != value
            return escaped
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list | tuple) else value
