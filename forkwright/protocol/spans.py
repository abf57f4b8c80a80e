"""Finds where quotes stand in their source."""

import re
from collections.abc import Mapping
from itertools import islice

Offsets = tuple[int, int]

_MAX_OCCURRENCES = 1000


def locate(quotes: Mapping[str, str], source: str) -> dict[str, Offsets]:
    """The offsets of each quote, by its JSON pointer. An empty quote has none.

    Of several occurrences, a quote takes one of whole words that no other has taken. In a list it prefers one
    that follows the quote before it.
    """
    spans: dict[str, Offsets] = {}
    taken, previous = bytearray(len(source)), 0
    for pointer, quote in quotes.items():
        after = previous if re.search(r"/\d+(/|$)", pointer) else 0
        found = islice(re.finditer(re.escape(quote), source), _MAX_OCCURRENCES) if quote else ()
        ranked = [
            (
                not _is_whole_words(*one.span(), source),
                1 in taken[slice(*one.span())],
                one.start() < after,
                one.span(),
            )
            for one in found
        ]
        if ranked:
            start, previous = spans[pointer] = min(ranked)[-1]
            taken[start:previous] = b"\1" * len(quote)
    return spans


def _is_whole_words(start: int, end: int, text: str) -> bool:
    return not any(0 < at < len(text) and text[at - 1 : at + 1].isalnum() for at in (start, end))
