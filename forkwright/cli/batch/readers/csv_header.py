"""Finds the header among the first records of a CSV file.

It is the first record that is as wide as the table or holds a wanted column name. A later record that could
also be the header replaces it only if every line above is evidently a title. Otherwise the user is asked.
"""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import takewhile

from forkwright.cli.batch.readers.csv_records import DELIMITERS, Record
from forkwright.cli.batch.readers.row import normalize_name
from forkwright.protocol.errors import InputError

_MAX_HEADING_WORDS = 4
_MAX_LONE_HEADING_WORDS = 2
_YEAR = re.compile(r"(19|20)\d\d")
_NUMBER_OR_DATE = re.compile(r"\W*\d[\d\W]*")
_NOT_IN_HEADINGS = re.compile(rf"^[-+]?\d|[{DELIMITERS}]\S|@|\s.*[.!?]$")


class HeaderFinder:
    def __init__(self, wanted: Collection[str]) -> None:
        self._keys = set(map(normalize_name, wanted)) - {""}

    def names(self, record: Record) -> int:
        """How many of the wanted column names the record holds."""
        return len(self._keys.intersection(normalize_name(cell) for cell in record.cells if len(cell) < 100))

    def find(self, sample: Sequence[Record]) -> Record:
        body = self._without_comments(sample)
        width = usual_width(body)
        start = next(i for i, record in enumerate(body) if len(record.cells) >= width or self.names(record))
        for index in range(start + 1, len(body)):
            above, rival, below = body[start:index], body[index], body[index + 1 :]
            if self._is_rival(above, rival, below):
                if not self._is_preamble(above, rival, below):
                    raise _either(body[start], rival)
                start = index
        self._check(body[:start], body[start], body[start + 1 :])
        return body[start]

    def _without_comments(self, sample: Sequence[Record]) -> Sequence[Record]:
        """Drops the leading comments, unless the last is the header, as `# x, y` is above `1, 2`."""
        comments = list(takewhile(lambda record: record.is_comment and not self.names(record), sample))
        body = sample[len(comments) :]
        if comments and _is_table(comments[-1], body) and _heads_values((), comments[-1], body):
            return [comments[-1], *body]
        return body or sample

    def _is_rival(self, above: Sequence[Record], record: Record, below: Sequence[Record]) -> bool:
        """Whether `record` could be the header in place of `above[0]`."""
        header, names = above[0], self.names(record)
        if not self.names(header) and _starts_table(above, record, below):
            return True
        if not is_headings(record) or names < max(self.names(header), 1):
            return False
        if names == self.names(header):
            return len(record.cells) > len(header.cells) and not record.is_prose
        # Labelled values above a header take two columns. Several wider lines are a table already.
        is_in_table = sum(each.filled > 2 for each in above) > 1 and not record.follows_blank
        return names > 1 or not is_in_table

    def _is_preamble(self, above: Sequence[Record], record: Record, below: Sequence[Record]) -> bool:
        """Whether the lines above `record` are evidently not a header and its rows."""
        first, names = above[0], self.names(record)
        if not names or _is_stray(above, record, below):
            return False
        if self.names(first) >= names and (len(above) > 1 or not first.is_prose):
            return False
        if all(_is_title(each, record) for each in above):
            return len(above) == 1 or record.follows_blank or len(record.cells) > 1
        if len(above) == 1 and (names > 1 or any(map(_is_value, first.cells))):
            return True
        return record.follows_blank and (names > 1 or _heads_values(above, record, below))

    def _check(self, titles: Sequence[Record], header: Record, below: Sequence[Record]) -> None:
        """Raises if the header looks like a row."""
        names, first = self.names(header), header.cells[0]
        if titles and names < 2 and len(header.cells) > 1 and not _heads_values(titles, header, below):
            if self._may_be_sentence(header, below):
                raise _either(titles[0], header)
            if _may_lack_a_heading(titles[-1], header, names):
                raise _either(titles[-1], header)
        is_sentence = len(header.cells) == 1 and len(first.split()) > _MAX_LONE_HEADING_WORDS
        if (is_sentence and not names) or (_is_value(first) and names < 2):
            raise InputError(
                f"line {header.line}: {header.excerpt} does not look like a header: "
                "put one above the rows, or give the header's line with --header-row"
            )

    def _may_be_sentence(self, header: Record, below: Sequence[Record]) -> bool:
        """Whether `header` may be a row of a file with one column, and its delimiters only punctuation."""
        names = self.names(header)
        if not header.is_prose or (names and header.follows_blank):
            return False
        has_evidence = names or header.delimiter != "," or _is_set_apart(header, below)
        return not (has_evidence and _is_table(header, below))


def usual_width(records: Sequence[Record]) -> int:
    widths = Counter(len(record.cells) for record in records)
    return max(widths, key=lambda width: (widths[width], width))


def is_headings(record: Record) -> bool:
    """Whether every cell is short enough for a heading, and is not a number, an address or a sentence."""
    cells = [cell for cell in record.cells if not _YEAR.fullmatch(cell)]
    return all(
        len(cell.split()) <= _MAX_HEADING_WORDS and not _NOT_IN_HEADINGS.search(cell) for cell in cells
    )


def _is_value(cell: str) -> bool:
    return bool(_NUMBER_OR_DATE.fullmatch(cell)) and not _YEAR.fullmatch(cell)


def _is_title(record: Record, header: Record) -> bool:
    if len(record.cells) == len(header.cells) == 1:
        return header.follows_blank or " " in record.cells[0]
    return len(record.cells) < len(header.cells) or (record.is_prose and not header.is_prose)


def _may_lack_a_heading(title: Record, header: Record, names: int) -> bool:
    """Whether `title` may be the header, and narrower than its rows. `header` has `names` wanted names."""
    is_wide = title.filled > 2 and is_headings(title)
    return not title.is_prose and (is_wide or not (names or header.follows_blank))


def _is_set_apart(record: Record, below: Sequence[Record]) -> bool:
    return record.follows_blank and any(not each.follows_blank for each in below[:1])


def _is_table(header: Record, below: Sequence[Record]) -> bool:
    """Whether `header` has headings, above several records that all have a cell for each."""
    is_regular = len(below) > 1 and all(each.width == header.width > 1 for each in below)
    return is_regular and is_headings(header)


def _is_stray(above: Sequence[Record], record: Record, below: Sequence[Record]) -> bool:
    """Whether `record` is only wider than the lines around it, as a row with an unquoted delimiter is."""
    if not below:
        return len(above) > 1
    return len(record.cells) > below[0].width and below[0].width in (1, above[0].width)


def _starts_table(above: Sequence[Record], record: Record, below: Sequence[Record]) -> bool:
    """Whether the layout alone suggests that `record` is the header, in place of `above[0]`."""
    first, is_set_apart = above[0], _is_set_apart(record, below)
    if is_set_apart and len(first.cells) == 1 and not record.is_prose:
        return True
    if not is_headings(record):
        return False
    if len(above) > 1:
        return is_set_apart and _heads_values(above, record, below)
    is_title = _is_title(first, record)
    has_gaps = bool(first.cells[0]) and first.filled < record.filled
    is_suspect = is_title or has_gaps or is_set_apart or any(map(_is_value, first.cells))
    return (is_title and is_set_apart) or (is_suspect and _heads_values((), record, below))


def _heads_values(above: Sequence[Record], record: Record, below: Sequence[Record]) -> bool:
    """Whether some column holds numbers or dates in every record below `record`, and in no other."""

    def has_value(each: Record, column: int) -> bool:
        return column < len(each.cells) and _is_value(each.cells[column])

    return bool(below) and any(
        all(has_value(each, column) for each in below)
        and not any(has_value(each, column) for each in (*above, record))
        for column in range(len(record.cells))
    )


def _either(first: Record, second: Record) -> InputError:
    return InputError(
        f"the header could be line {first.line}, {first.excerpt}, or line {second.line}, {second.excerpt}: "
        f"pass --header-row {first.line} or --header-row {second.line}"
    )
