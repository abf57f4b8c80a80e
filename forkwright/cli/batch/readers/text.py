"""Opens input files as text: UTF-8, UTF-16, UTF-32, or the encoding given by `--encoding`."""

import codecs
import json
import re
from pathlib import Path
from typing import Any, TextIO

from forkwright.protocol.errors import InputError

_ESCAPED_BYTES = re.compile("[\udc80-\udcff]")
NOT_UTF8 = "it is not UTF-8 text: name its encoding with --encoding, as in --encoding cp1252"


def open_text(path: Path, encoding: str | None = None) -> TextIO:
    """Opens a file so that invalid bytes become surrogates. They then fail their own row, not the file."""
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"Cannot read {path}: it is not a file")
        with path.open("rb") as file:
            start = file.read(256)
        if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1")):
            raise InputError(f"Cannot read {path}: it is a workbook or an archive. Save it as CSV or JSON")
        return path.open(
            encoding=_detect_encoding(start) or encoding or "utf-8", errors="surrogateescape", newline=""
        )
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}") from None
    except LookupError:
        raise InputError(f"Unknown encoding {encoding!r}") from None


def has_invalid_bytes(text: str) -> bool:
    return bool(_ESCAPED_BYTES.search(text))


def parse_json(text: str) -> Any:
    """Raises `InputError` for a key with two values, of which `json.loads` would silently keep the last."""
    return json.loads(text, object_pairs_hook=_object)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs) and (repeated := [key for key, value in pairs if fields[key] != value]):
        raise InputError(f"the key {repeated[0]!r:.60} has two values")
    return fields


def read_json(path: Path, encoding: str | None = None) -> Any:
    with open_text(path, encoding) as file:
        try:
            text = file.read()
            if has_invalid_bytes(text):
                raise InputError(NOT_UTF8)
            return parse_json(text)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{path}, line {error.lineno}, column {error.colno}: not JSON: {error.msg}"
            ) from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"Cannot read {path}: {error}") from None


def _detect_encoding(start: bytes) -> str | None:
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if start.startswith(codecs.BOM_UTF8):
        return "utf-8-sig"
    # Without a byte-order mark, UTF-16 is recognized by the zero byte in each Latin letter.
    halves = {"utf-16-be": start[0::2], "utf-16-le": start[1::2]}
    return next((name for name, half in halves.items() if half.count(0) > len(half) / 2), None)
