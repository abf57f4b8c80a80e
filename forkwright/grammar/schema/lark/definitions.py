"""The rules and terminals of a Lark grammar that is being built."""

import json
from collections.abc import Iterable

from forkwright.grammar.schema.forms import UNREACHABLE_COUNT


class Definitions:
    """Names each distinct rule or terminal once. Names also avoid nesting, whose depth llguidance limits."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, str], str] = {}
        self._lines: list[str] = []
        self._count = 0

    def terminal(self, body: str) -> str:
        return self._named("T", body)

    def rule(self, body: str) -> str:
        return self._named("r", body)

    def new_name(self, prefix: str = "r") -> str:
        """A name to `define` later, for a rule that may be recursive."""
        self._count += 1
        return f"{prefix}{self._count}"

    def define(self, name: str, options: Iterable[str]) -> None:
        self._lines.append(f"{name}: " + "\n  | ".join(options))

    def text(self) -> str:
        return "\n".join(self._lines) + "\n"

    def _named(self, prefix: str, body: str) -> str:
        if (prefix, body) not in self._names:
            self._names[prefix, body] = self.new_name(prefix)
            self.define(self._names[prefix, body], [body])
        return self._names[prefix, body]


def quoted(text: str) -> str:
    """A Lark string literal."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def repeated(item: str, least: int, most: float) -> str:
    """`item`, from `least` to `most` times."""
    if not most:
        return '""'
    return f"({item}){{{least},{most if most < UNREACHABLE_COUNT else ''}}}"
