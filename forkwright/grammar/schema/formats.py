"""Patterns and examples for string formats. The checks for formats are in `validation`."""

from forkwright.grammar.patterns import Pattern
from forkwright.grammar.schema.validation import FORMATS

MASKED_FORMATS = frozenset(
    {"date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid"}
)
"""The formats for which grammar engines have built-in patterns."""

_URI_PART = r"(?:[!#$\u0026-;=?-\u005b\u005d_a-z~]|%[0-9A-Fa-f]{2})"
_IRI_PART = f"(?:{_URI_PART}|[\xa0-\ud7ff])"
_POINTER = r"(?:\u002f(?:[^\u002f~]|~[01])*)*"


def _uuid(version: int) -> Pattern:
    """The pattern for one UUID version, for pydantic's formats `uuid1` to `uuid8`."""
    text = f"H{{8}}-H{{4}}-{version}H{{3}}-[89ABab]H{{3}}-H{{12}}".replace("H", "[0-9A-Fa-f]")
    return Pattern(text)


FORMAT_PATTERNS = {
    **dict.fromkeys(("email", "idn-email"), Pattern(r"[^@]{1,64}@[^@]{1,189}")),
    **{f"uuid{version}": _uuid(version) for version in range(1, 9)},
    "iri": Pattern(rf"[A-Za-z][A-Za-z0-9+.\u002d]*:{_IRI_PART}*"),
    "iri-reference": Pattern(f"{_IRI_PART}*"),
    "json-pointer": Pattern(_POINTER),
    "relative-json-pointer": Pattern(f"(?:0|[1-9][0-9]*)(?:#|{_POINTER})"),
    "uri-reference": Pattern(f"{_URI_PART}*"),
}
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
