"""Translates calls in a `CallSyntax` to JSON objects with a name and arguments, as their text grows."""

import ast
import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress

from forkwright.grammar.calls.lark import argument_forms, kinds_of
from forkwright.grammar.calls.syntax import WORDS, CallSyntax, any_of
from forkwright.grammar.quotes import OpenQuote
from forkwright.grammar.schema.checks import Checks
from forkwright.grammar.schema.forms import Object, SchemaNode, reachable_forms

_WORD = re.compile(any_of(WORDS).encode())
_NUMBER = re.compile(rb"-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][-+]?\d+)?")
_NUMBER_PART = re.compile(rb"[-+.\deE]*")
_VALUE_START = re.compile(rb"[-\d\[{]|.{0,4}\Z|" + _WORD.pattern, re.DOTALL)
_ESCAPE = re.compile(rb"\\(?:x(\w{2})|U(\w{8})|u\w{4}|[^xUu])")
_UNESCAPED = {quote: re.compile(rb"[^\\%b]+" % quote) for quote in (b'"', b"'")}
_NEEDS_ESCAPE = re.compile(rb'["\\\x00-\x1f]')

_State = Callable[["Translator", bytes], bytes | None]


def _pattern(regex: str) -> re.Pattern[bytes]:
    """Compile for bytes, in which Python lacks the `\\u` escapes that `any_of` writes for ASCII."""
    return re.compile(regex.replace(r"\u00", r"\x").encode())


class Tools:
    """The patterns and schemas that all translators of one grammar share."""

    def __init__(self, syntax: CallSyntax, arguments: dict[str, SchemaNode], checks: Checks) -> None:
        self.syntax = syntax
        self.checks = checks
        self.forms = {name: argument_forms(node) for name, node in arguments.items()}
        keywords, around = syntax.keywords, (syntax.before_name, syntax.after_name)
        before, after = (any_of(texts, has_id=True) for texts in around)
        # One name may start another, so what follows must be seen too.
        follows = any_of([keywords.before_key, *syntax.endings] if keywords else ["{"])
        self.head = _pattern(f"{any_of(syntax.separators)}?{before}({any_of(arguments)}){after}(?={follows})")
        self.ending = _pattern(any_of(syntax.endings))
        self.key_end = (keywords.after_key if keywords else ":").encode()
        if keywords:
            self.member = _pattern(f"{any_of(keywords.separators)}?+{any_of([keywords.before_key])}(?=[^ ])")
        keys = (name.encode() for name in _declared_keys(arguments.values()))
        self.awkward_keys = [key + self.key_end for key in keys if self.key_end in key]


class Translator:
    """A state machine whose input has passed the grammar. A shallow copy of it is independent.

    Each state is a method that returns the JSON for the next unit of text, or None if it needs more text.
    """

    def __init__(self, tools: Tools) -> None:
        self.at = 0
        """How many bytes have been translated."""
        self._tools = tools
        self._syntax = tools.syntax
        self._state: _State = Translator._block
        self._forms: list[Object] = []
        """The forms of the current call's arguments."""
        self._nodes: list[SchemaNode] = []
        """The nodes that the current argument may match."""
        self._call_separator = self._member_separator = b""
        self._brackets = b""
        self._string_end = self._value_end = b""

    @property
    def in_number(self) -> bool:
        return self._state is Translator._number

    def as_written(self, quote: OpenQuote, text: bytes) -> OpenQuote | None:
        """How the model spells a string that is open in the JSON. None while text is held back."""
        if self.at < len(text):
            return None
        return quote._replace(closing=self._string_end[:1], is_raw=self._state is Translator._raw_string)

    def undecided_quote(self, others: tuple[str, ...], text: bytes) -> OpenQuote | None:
        """Unquoted text that may yet turn out to be a word such as `null`, and so is not in the JSON."""
        if self._state is not Translator._text_or_value or self._string_end[:1] in text[self.at :]:
            return None
        return OpenQuote(_escaped(text[self.at :]), (*others, *WORDS), self._string_end[:1], is_raw=True)

    def step(self, text: bytes) -> bytes | None:
        """The JSON for the next unit of `text`, which is all blocks so far."""
        return self._state(self, text)

    def read(self, text: bytes) -> bytes:
        """The JSON for all that is new in `text`."""
        return b"".join(iter(lambda: self.step(text), None))

    def _go(self, state: _State, at: int, output: bytes = b"") -> bytes:
        self._state, self.at = state, at
        return output

    def _block(self, text: bytes) -> bytes | None:
        end = self.at + len(self._syntax.before.encode())
        return self._go(Translator._call, end, b"[" * bool(self._syntax.most)) if len(text) > end else None

    def _call(self, text: bytes) -> bytes | None:
        after, is_listed = self._syntax.after.encode(), bool(self._syntax.most)
        if self._call_separator and (after or not is_listed) and text.startswith(after, self.at):
            self._call_separator = b""
            return self._go(Translator._block, self.at + len(after), b"]" * is_listed)
        if not (head := self._tools.head.match(text, self.at)):
            return None
        output = b'%b{"name": "%b", "arguments": ' % (self._call_separator, _escaped(head[1]))
        self._forms = self._tools.forms[head[1].decode()]
        self._call_separator, self._member_separator = b", ", b""
        if self._syntax.keywords:
            return self._go(Translator._member, head.end(), output + b"{")
        return self._go(Translator._token, head.end(), output)

    def _call_end(self, text: bytes) -> bytes | None:
        ending = self._tools.ending.match(text, self.at)
        return self._go(Translator._call, ending.end(), b"}") if ending else None

    def _member(self, text: bytes) -> bytes | None:
        if self._tools.ending.match(text, self.at):
            return self._go(Translator._call_end, self.at, b"}")
        if not (start := self._tools.member.match(text, self.at)):
            return None
        separator, self._member_separator = self._member_separator, b", "
        return self._go(Translator._keyword, start.end(), separator)

    def _keyword(self, text: bytes) -> bytes | None:
        if (key := self._key(text)) is None:
            return None
        self._nodes = [node for form in self._forms for node in form.member(key.decode())]
        return self._go(Translator._wrapper, self.at + len(key), b'"%b": ' % _escaped(key))

    def _key(self, text: bytes) -> bytes | None:
        """The bare key that comes next, once it has ended."""
        awkward = _longest(self._tools.awkward_keys, text, self.at)
        if awkward != b"":
            return awkward and awkward[:-1]
        end = text.find(self._tools.key_end, self.at)
        return text[self.at : end] if end >= 0 else None

    def _wrapper(self, text: bytes) -> bytes | None:
        keywords, kinds = self._syntax.keywords, kinds_of(self._nodes)
        assert keywords
        texts = keywords.texts if "string" in kinds else ()
        wrappers = {one.opening.encode(): one for one in (keywords.value, *texts)}
        if not (opening := _longest(wrappers, text, self.at)):
            return None
        wrapper, end = wrappers[opening], self.at + len(opening)
        if wrapper not in texts:
            self._value_end = wrapper.closing.encode()
            return self._go(Translator._token, end)
        self._string_end, self._value_end = wrapper.closing.encode(), b""
        if wrapper == keywords.value and kinds != {"string"}:
            return self._go(Translator._text_or_value, end)
        return self._go(Translator._raw_string, end, b'"')

    def _text_or_value(self, text: bytes) -> bytes | None:
        """Unquoted text is a string unless it spells another value that the schema allows."""
        end = text.find(self._string_end, self.at)
        if end < 0 and _VALUE_START.match(text, self.at):
            return None
        value = _spelled_value(text[self.at : end]) if end >= 0 else None
        if value and not self._tools.checks.value(value, self._nodes):
            return self._go(Translator._member, end + len(self._string_end), value)
        return self._go(Translator._raw_string, self.at, b'"')

    def _wrapper_end(self, text: bytes) -> bytes | None:
        end = self.at + len(self._value_end)
        return self._go(Translator._member, end) if len(text) >= end else None

    def _token(self, text: bytes) -> bytes | None:
        """The next bracket, separator or start of a scalar in the notation."""
        byte, after, quote = (
            text[self.at : self.at + 1],
            self.at + 1,
            self._syntax.notation.raw_quote.encode(),
        )
        if byte in (b"{", b"[", b",", b":", b" "):
            self._brackets += byte * (byte in b"{[")
            is_before_key = quote and byte in b"{," and self._brackets.endswith(b"{")
            output = byte + b" " if byte in b",:" else byte.strip()
            return self._go(Translator._bare_key if is_before_key else Translator._token, after, output)
        if byte in (b"}", b"]"):
            self._brackets = self._brackets[:-1]
            return self._end_value(after, byte)
        if quote and text.startswith(quote, self.at):
            self._string_end = quote
            return self._go(Translator._raw_string, self.at + len(quote), b'"')
        if byte in _UNESCAPED:
            self._string_end = byte
            return self._go(Translator._quoted_string, after, b'"')
        if word := _WORD.match(text, self.at):
            return self._end_value(word.end(), WORDS[word[0].decode()].encode())
        return self._go(Translator._number, self.at) if byte.isdigit() or byte == b"-" else None

    def _end_value(self, at: int, output: bytes = b"") -> bytes:
        if self._brackets:
            return self._go(Translator._token, at, output)
        return self._go(
            Translator._wrapper_end if self._syntax.keywords else Translator._call_end, at, output
        )

    def _bare_key(self, text: bytes) -> bytes | None:
        if text.startswith(b"}", self.at):
            return self._go(Translator._token, self.at)
        key = self._key(text)
        return (
            None if key is None else self._go(Translator._token, self.at + len(key), b'"%b"' % _escaped(key))
        )

    def _number(self, text: bytes) -> bytes | None:
        part = _NUMBER_PART.match(text, self.at)
        assert part
        if part[0]:
            return self._go(Translator._number, part.end(), part[0])
        return self._end_value(self.at) if self.at < len(text) else None

    def _raw_string(self, text: bytes) -> bytes | None:
        closing = self._string_end
        if (end := text.find(closing, self.at)) >= 0:
            return self._end_value(end + len(closing), _escaped(text[self.at : end]) + b'"')
        starts = range(max(self.at, len(text) - len(closing)), len(text) + 1)
        end = next(start for start in starts if closing.startswith(text[start:]))
        return self._go(Translator._raw_string, end, _escaped(text[self.at : end])) if end > self.at else None

    def _quoted_string(self, text: bytes) -> bytes | None:
        if text.startswith(self._string_end, self.at):
            return self._end_value(self.at + 1, b'"')
        if run := _UNESCAPED[self._string_end].match(text, self.at):
            return self._go(Translator._quoted_string, run.end(), _escaped(run[0]))
        if not (escape := _ESCAPE.match(text, self.at)):
            return None
        code = escape[1] or escape[2]
        output = _escaped(chr(int(code, 16)).encode()) if code else escape[0].replace(rb"\'", b"'")
        return self._go(Translator._quoted_string, escape.end(), output)


def _longest(options: Iterable[bytes], text: bytes, at: int) -> bytes | None:
    """The longest option at that offset: empty if there is none, and None if more text could change it."""
    for option in sorted(options, key=len, reverse=True):
        if option.startswith(text[at : at + len(option)]):
            return option if at + len(option) <= len(text) else None
    return b""


def _escaped(text: bytes) -> bytes:
    """Text for the inside of a JSON string. It may end inside a character."""
    return _NEEDS_ESCAPE.sub(lambda found: json.dumps(found[0].decode())[1:-1].encode(), text)


def _spelled_value(text: bytes) -> bytes | None:
    """The JSON for a number, word, array or object in JSON or Python. None if the text is no such thing."""
    if _NUMBER.fullmatch(text):
        return text
    if _WORD.fullmatch(text):
        return WORDS[text.decode()].encode()
    for parse in (json.loads, ast.literal_eval) if text.startswith((b"[", b"{")) else ():
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if isinstance(value := parse(text.decode()), list | dict):
                return json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    return None


def _declared_keys(roots: Iterable[SchemaNode]) -> set[str]:
    return {key for form in reachable_forms(roots) if isinstance(form, Object) for key in form.members}
