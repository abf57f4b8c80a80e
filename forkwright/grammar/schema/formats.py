"""Patterns and examples for string formats. The checks for formats are in `validation`."""

import re
from functools import lru_cache
from re import _parser  # type: ignore[attr-defined]

from forkwright.grammar.patterns import Pattern
from forkwright.grammar.schema.validation import FORMATS

CLASS = r"\[(?:[^\[\]\\]|\\.|\[(?:[^\[\]\\]|\\.)*\])*\]"
"""Matches a character class in a translated pattern, where a class may hold one more level of classes."""

_HEX = "[0-9A-Fa-f]"
_ALPHANUMERIC = "[0-9A-Za-z]"

_DATE = "[0-9]{4}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|[12][0-9])|(?:0[13-9]|1[0-2])-30|(?:0[13578]|1[02])-31)"
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:(?:[0-5][0-9]|60)(?:\.[0-9]+)?(?:[Zz]|[+\u002d]{_CLOCK})"

_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_LABEL = rf"{_ALPHANUMERIC}(?:[0-9A-Za-z\u002d]{{0,61}}{_ALPHANUMERIC})?"
_HOSTNAME = rf"{_LABEL}(?:\.{_LABEL})*"
_MAIL_WORD = r"[0-9A-Za-z!#-'*+\u002d\u002f=?\u005e-`{-~]+"
_MAIL_LABEL = rf"{_ALPHANUMERIC}(?:[0-9A-Za-z\u002d]*{_ALPHANUMERIC})?"
_MAILBOX = rf"{_MAIL_WORD}(?:\.{_MAIL_WORD})*@(?:{_MAIL_LABEL}(?:\.{_MAIL_LABEL})*|\u005b{_IPV4}\u005d)"
_MAIL_LENGTHS = "[^@]{1,64}@[^@]{1,189}"

_SCHEME = r"[A-Za-z][A-Za-z0-9+.\u002d]*"
_URI_PART = rf"(?:[!#$\u0026-;=?-\u005b\u005d_a-z~]|%{_HEX}{{2}})"
_IRI_PART = f"(?:{_URI_PART}|[\xa0-\ud7ff])"
_POINTER = r"(?:\u002f(?:[^\u002f~]|~[01])*)*"


def _units(units: str) -> str:
    """Numbers with consecutive units, as in `1Y2M` or `2M3D`, which RFC 3339 requires of a duration."""
    runs = (units[start:stop] for start in range(len(units)) for stop in range(start + 1, len(units) + 1))
    return f"(?:{'|'.join(''.join(f'[0-9]+{unit}' for unit in run) for run in runs)})"


def _ipv6() -> str:
    """Eight groups, of which `::` replaces one or more. An IPv4 address may replace the last two."""
    group = f"{_HEX}{{1,4}}"
    options = [f"(?:{group}:){{6}}(?:{group}:{group}|{_IPV4})"]
    for before in range(8):
        room = 7 - before
        ends = [
            f"(?:{group}:){{0,{room - size}}}{last}"
            for size, last in ((1, group), (2, _IPV4))
            if size <= room
        ]
        options.append(":".join([group] * before) + "::" + f"(?:{'|'.join(ends)})?" * bool(ends))
    return f"(?:{'|'.join(options)})"


def _uri() -> str:
    """RFC 3986's URI, with any hexadecimal digits, colons and dots as an IP literal."""

    def text(also: str) -> str:
        return rf"(?:[0-9A-Za-z!$\u0026-.;=_~{also}]|%{_HEX}{{2}})"

    authority = rf"(?:{text(':')}*@)?(?:\u005b[0-9A-Fa-f:.]+\u005d|{text('')}*)(?::[0-9]*)?"
    path, query = text(":@/"), text(":@/?")
    hierarchy = f"//{authority}(?:/{path}*)?|/?(?:{text(':@')}{path}*)?"
    return rf"{_SCHEME}:(?:{hierarchy})(?:\?{query}*)?(?:#{query}*)?"


def _uuid(version: str, variant: str) -> str:
    return f"H{{8}}-H{{4}}-{version}H{{3}}-{variant}H{{3}}-H{{12}}".replace("H", _HEX)


_FORMAT_REGEXES = {
    "date": [_DATE],
    "date-time": [f"{_DATE}[Tt]{_TIME}"],
    "duration": [f"P(?:{_units('YMD')}(?:T{_units('HMS')})?|T{_units('HMS')}|[0-9]+W)"],
    "email": [_MAIL_LENGTHS, _MAILBOX],
    "hostname": [_HOSTNAME],
    "idn-email": [_MAIL_LENGTHS],
    "ipv4": [_IPV4],
    "ipv6": [_ipv6()],
    "iri": [f"{_SCHEME}:{_IRI_PART}*"],
    "iri-reference": [f"{_IRI_PART}*"],
    "json-pointer": [_POINTER],
    "relative-json-pointer": [f"(?:0|[1-9][0-9]*)(?:#|{_POINTER})"],
    "time": [_TIME],
    "uri": [_uri()],
    "uri-reference": [f"{_URI_PART}*"],
    "uuid": [_uuid("H", "H")],
    **{f"uuid{version}": [_uuid(str(version), "[89ABab]")] for version in range(1, 9)},  # From pydantic.
}
FORMAT_PATTERNS = {name: [Pattern(text) for text in texts] for name, texts in _FORMAT_REGEXES.items()}
"""Approximate patterns, which keep the model close to what the check accepts and limit an email's length."""

KNOWN_FORMATS = frozenset({*FORMATS.checkers, *FORMAT_PATTERNS})

ENDLESS_DIGITS = frozenset({"date-time", "duration", "time"})
"""Formats that allow any number of digits in a row. A model often never ends such a run, so it is capped."""

FORMAT_EXAMPLES = {
    "date": "2000-01-01",
    "date-time": "2000-01-01T00:00:00Z",
    "duration": "PT0S",
    "email": "a@a.com",
    "hostname": "a",
    "idn-email": "a@a.com",
    "idn-hostname": "a",
    "ipv4": "0.0.0.0",
    "ipv6": "::1",
    "iri": "a:a",
    "relative-json-pointer": "0",
    "time": "00:00:00Z",
    "uri": "a:a",
    "uuid": "00000000-0000-0000-0000-000000000000",
    **{f"uuid{version}": f"00000000-0000-{version}000-8000-000000000000" for version in range(1, 9)},
}


@lru_cache(256)
def lengths(pattern: Pattern) -> tuple[int, int]:
    """The least and the greatest length of a match. The greatest is huge if there is no limit."""
    least, most = _parser.parse(re.sub(CLASS, ".", pattern.text, flags=re.DOTALL)).getwidth()
    return least, most
