"""What is known of string formats besides how to check them."""

from forkwright.grammar.patterns import Pattern

MASKED_FORMATS = frozenset(
    {"date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid"}
)
"""Engines have their own patterns for these."""

_URI_PART = r"(?:[!#$\u0026-;=?-\u005b\u005d_a-z~]|%[0-9A-Fa-f]{2})"
_IRI_PART = f"(?:{_URI_PART}|[\xa0-\ud7ff])"
_POINTER = r"(?:\u002f(?:[^\u002f~]|~[01])*)*"

FORMAT_PATTERNS = {
    "idn-email": Pattern(r"[^@]+@[^@]+"),
    "iri": Pattern(rf"[A-Za-z][A-Za-z0-9+.\u002d]*:{_IRI_PART}*"),
    "iri-reference": Pattern(f"{_IRI_PART}*"),
    "json-pointer": Pattern(_POINTER),
    "relative-json-pointer": Pattern(f"(?:0|[1-9][0-9]*)(?:#|{_POINTER})"),
    "uri-reference": Pattern(f"{_URI_PART}*"),
}
"""Outlines of other formats, which keep a model near what the check accepts."""

LONGEST = {"date-time": 41, "duration": 40, "email": 254, "time": 30}
"""Engines' patterns for these have no end, and a model that has begun to write digits seldom stops."""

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
}
