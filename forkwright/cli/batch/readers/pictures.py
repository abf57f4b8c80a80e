"""Image files, and PDFs without text, as the pages that a model is shown."""

from __future__ import annotations

import codecs
import io
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import forkwright as fw
from forkwright.cli.batch.readers.pdf import page_pictures
from forkwright.programs.parts import Part
from forkwright.protocol.errors import InputError
from forkwright.protocol.images import MAX_IMAGES, as_shown, check_size, decoding, image_format

if TYPE_CHECKING:
    import PIL.Image

_PAGE_PIXELS = 2048
"""On a page's longer side: about 175 dots an inch for A4."""


def picture_kind(path: Path) -> str | None:
    """By the file's content, whatever its name: "pdf", an image format, or None."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                start = file.read(32)
            is_pdf = start.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"%PDF-")
            return "pdf" if is_pdf else image_format(start)
    return None


def pages(path: Path) -> list[Part]:
    match picture_kind(path):
        case "pdf":
            with closing(page_pictures(path, _PAGE_PIXELS)) as pictures:
                return _as_parts(pictures)
        case "tiff":
            return _as_parts(_tiff_pages(path))
    return [fw.image(path)]


def _tiff_pages(path: Path) -> Iterator[PIL.Image.Image]:
    """Scanners and faxes put many pages in one, and may add thumbnails."""
    from PIL import ExifTags, Image, ImageSequence

    with decoding(), Image.open(path, formats=["TIFF"]) as tiff:
        for index, page in enumerate(ImageSequence.Iterator(tiff)):
            if not (index and page.getexif().get(ExifTags.Base.NewSubfileType, 0) & 1):
                check_size(*page.size)
                yield as_shown(page)


def _as_parts(pictures: Iterable[PIL.Image.Image]) -> list[Part]:
    """As JPEG, since a scan's grain makes a PNG larger than a server takes."""
    parts: list[Part] = []
    for picture in pictures:
        if len(parts) == MAX_IMAGES:
            raise InputError(
                f"it has more than {MAX_IMAGES} pages, which is the most that are read as images"
            )
        picture.thumbnail((_PAGE_PIXELS, _PAGE_PIXELS))
        picture.convert("RGB").save(file := io.BytesIO(), "JPEG", quality=95, subsampling=0)
        parts.append(fw.image(file.getvalue()))
    return parts
