"""One row of input."""

import re
from typing import Any, NamedTuple


class Row(NamedTuple):
    line: int
    """Where it begins in its file."""
    data: Any = None
    fault: str | None = None
    """Why it has no data."""
    is_text: bool = False
    """Whether its fields are a table's cells, which are text whatever they stand for."""


def folded(name: str) -> str:
    """Alike for "Order ID", "order-id" and "orderId"."""
    return re.sub(r"[\W_]+", "", name).casefold()
