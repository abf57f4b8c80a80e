"""Reports of what was skipped or assumed in reading a file."""

from collections import Counter, defaultdict
from collections.abc import Iterator

_LISTED_LINES = 10


class Notes:
    """Groups lines by message. It keeps only the first few of each, so memory does not grow with the file."""

    def __init__(self) -> None:
        self._lines: dict[str, list[int]] = defaultdict(list)
        self._counts: Counter[str] = Counter()
        self._for_files: list[str] = []

    def add_for_file(self, message: str) -> None:
        self._for_files.append(message)

    def add(self, line: int, message: str) -> None:
        self._counts[message] += 1
        if self._counts[message] <= _LISTED_LINES:
            self._lines[message].append(line)

    def __iter__(self) -> Iterator[str]:
        yield from self._for_files
        for message, lines in self._lines.items():
            unlisted = self._counts[message] - len(lines)
            listed = ", ".join(map(str, lines)) + (f" and {unlisted} more" if unlisted else "")
            yield f"{'lines' if len(lines) > 1 else 'line'} {listed}: {message}"
