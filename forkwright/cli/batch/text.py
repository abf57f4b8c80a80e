"""Text files, in the encodings that people save them in."""

import codecs
import json
import re
from pathlib import Path
from typing import Any, TextIO

from forkwright.protocol.errors import InputError

_UNDECODED = re.compile("[\udc80-\udcff]")
NOT_UTF8 = "it is not UTF-8 text: name its encoding with --encoding, as in --encoding cp1252"


def open_text(path: Path, encoding: str | None = None) -> TextIO:
    """Bytes that do not decode come through, for `is_undecoded` to find, and so spoil only their row."""
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"Cannot read {path}: it is not a file")
        with path.open("rb") as file:
            start = file.read(256)
        if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1")):
            raise InputError(f"Cannot read {path}: it is a workbook or an archive. Save it as CSV or JSON")
        return path.open(encoding=_marked(start) or encoding or "utf-8", errors="surrogateescape", newline="")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}") from None
    except LookupError:
        raise InputError(f"Unknown encoding {encoding!r}") from None


def is_undecoded(text: str) -> bool:
    return bool(_UNDECODED.search(text))


def read_json(path: Path, encoding: str | None = None) -> Any:
    with open_text(path, encoding) as file:
        try:
            text = file.read()
            if is_undecoded(text):
                raise InputError(f"Cannot read {path}: {NOT_UTF8}")
            return json.loads(text)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{path}, line {error.lineno}, column {error.colno}: not JSON: {error.msg}"
            ) from None
        except (UnicodeError, RecursionError) as error:
            raise InputError(f"Cannot read {path}: {error}") from None


def _marked(start: bytes) -> str | None:
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if start.startswith(codecs.BOM_UTF8):
        return "utf-8-sig"
    # Without a mark, UTF-16 shows in the empty half of each Latin letter.
    halves = {"utf-16-be": start[0::2], "utf-16-le": start[1::2]}
    return next((name for name, half in halves.items() if half.count(0) > len(half) / 2), None)
