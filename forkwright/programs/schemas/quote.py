"""The `Quote` type."""

from typing import Annotated, Any

import msgspec

QUOTE_SCHEMA = {"type": "string", "format": "quote"}

QUOTE_META = msgspec.Meta(extra_json_schema=QUOTE_SCHEMA)
"""For msgspec's types. It does not make an annotation one of them."""


class _ForPydantic:
    def __get_pydantic_json_schema__(self, core_schema: Any, handler: Any) -> dict[str, Any]:
        return dict(handler(core_schema)) | QUOTE_SCHEMA


Quote = Annotated[str, _ForPydantic(), QUOTE_META]
"""A `str` that can only be text which stands in the source. In JSON Schema it has the format `quote`."""
