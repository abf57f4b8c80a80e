"""One row of input."""

import re
from pathlib import Path
from typing import Any, NamedTuple


class Row(NamedTuple):
    line: int
    """The line of the input file on which the row starts."""
    data: Any = None
    fault: str | None = None
    """Why the row could not be read, in which case it has no data."""
    is_text: bool = False
    """Whether the fields are CSV cells, which are strings even if they represent numbers or lists."""
    implies_point: bool = True
    """Whether the format implies decimal points, as JSON and comma-separated values do."""
    file: str | None = None
    """The file whose whole content the row is."""
    picture: Path | None = None
    """That file, if it is to be read as images. They are large, so the row does not hold them."""

    @property
    def place(self) -> str:
        return self.file or f"line {self.line}"


def normalize_name(name: str) -> str:
    """Drops case and punctuation, so that "Order ID", "order-id" and "orderId" are equal."""
    return re.sub(r"[\W_]+", "", name).casefold()
