"""`image`: a picture as a part of a turn."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from forkwright.programs.parts import Part
from forkwright.protocol.errors import InputError
from forkwright.protocol.images import MAX_BYTES, Image, as_png

if TYPE_CHECKING:
    import PIL.Image

_may_open_paths = ContextVar("may_open_paths", default=True)


@dataclass(frozen=True)
class ImagePart(Part):
    image: Image


def image(source: "str | os.PathLike[str] | bytes | BinaryIO | PIL.Image.Image") -> Part:
    """An image, as a part of a turn: `fw.user(fw.image("scan.png"), "What is the total?")`.

    Args:
        source: A path, a binary file or its bytes, a `data:` URL or a PIL image. A program that a server
            runs by name cannot give a path, since its client might have named it.

    Raises:
        InputError: The file cannot be read, is not JPEG, PNG, WebP, GIF, TIFF or BMP, is truncated, or has
            more than 64 million pixels.
    """
    found = _read(source)
    found.check()
    return ImagePart(found)


@contextmanager
def without_paths() -> Iterator[None]:
    """For a program whose arguments come from a client."""
    token = _may_open_paths.set(False)
    try:
        yield
    finally:
        _may_open_paths.reset(token)


def _read(source: object) -> Image:
    if isinstance(source, io.BufferedIOBase):
        return Image(source.read(MAX_BYTES + 1))
    if isinstance(source, bytes | bytearray | memoryview):
        data = bytes(source)
        # JSON has no bytes, so that is how a served program's argument of this type arrives.
        return Image.from_url(data.decode(errors="replace")) if data.startswith(b"data:") else Image(data)
    if isinstance(source, str) and source.lstrip()[:8].lower().startswith(("data:", "http://", "https://")):
        return Image.from_url(source)
    if isinstance(source, str | os.PathLike):
        return _read_file(source)
    from PIL.Image import Image as Picture

    if not isinstance(source, Picture):
        raise InputError(f"image takes a path, bytes, a data: URL or a PIL image, not {source!r:.60}")
    return as_png(source)


def _read_file(path: "str | os.PathLike[str]") -> Image:
    if not _may_open_paths.get():
        raise InputError(
            f"A served program opens no path: send the image as a data: URL, not {str(path)!r:.60}"
        )
    try:
        with Path(path).expanduser().open("rb") as file:
            return Image(file.read(MAX_BYTES + 1))
    except (OSError, ValueError, RuntimeError) as error:
        reason = getattr(error, "strerror", error)
        raise InputError(f"Cannot read the image {str(path)!r:.200}: {reason}") from None
