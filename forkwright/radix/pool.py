"""Page numbers and their reference counts."""


class PagePool:
    """Reuses freed pages before it touches new ones, so the KV store takes memory only as needed."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._references: list[int] = []
        self._freed: list[int] = []

    @property
    def free_count(self) -> int:
        return self.size - len(self._references) + len(self._freed)

    def allocate(self) -> int:
        """A free page, with one reference."""
        assert self.free_count
        if not self._freed:
            self._freed.append(len(self._references))
            self._references.append(0)
        page = self._freed.pop()
        self._references[page] = 1
        return page

    def retain(self, page: int) -> None:
        self._references[page] += 1

    def release(self, page: int) -> bool:
        """Drop a reference, and say whether it was the last. The page keeps its content until freed."""
        assert self._references[page]
        self._references[page] -= 1
        return not self._references[page]

    def free(self, page: int) -> None:
        assert not self._references[page]
        self._freed.append(page)
