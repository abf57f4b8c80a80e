"""Image files, and PDFs without text, as the pages that a model is shown."""

from __future__ import annotations

import codecs
import io
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import forkwright as fw
from forkwright.cli.batch.readers.pdf import page_pictures
from forkwright.programs.images import ImagePart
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
    if (kind := picture_kind(path)) == "pdf":
        with page_pictures(path, _PAGE_PIXELS) as (count, pictures):
            _check_count(count)
            return list(map(_as_part, pictures))
    first = fw.image(path)
    return _tiff_pages(first) if kind == "tiff" and isinstance(first, ImagePart) else [first]


def _tiff_pages(file: ImagePart) -> list[Part]:
    """Scanners and faxes put many pages in one, and may add thumbnails."""
    from PIL import ExifTags, Image, ImageSequence

    with decoding(), Image.open(io.BytesIO(file.image.data)) as tiff:
        frames = ImageSequence.Iterator(tiff)
        kinds = [frame.getexif().get(ExifTags.Base.NewSubfileType, 0) for frame in frames]
        numbers = [number for number, kind in enumerate(kinds) if not (number and kind & 1)]
        _check_count(len(numbers))
        return [_as_part(frames[number]) for number in numbers]


def _check_count(count: int) -> None:
    if count > MAX_IMAGES:
        raise InputError(f"it has {count} pages without text, and at most {MAX_IMAGES} are read as images")


def _as_part(page: PIL.Image.Image) -> Part:
    """As JPEG, since a scan's grain makes a PNG larger than a server takes."""
    check_size(*page.size)
    (picture := as_shown(page)).thumbnail((_PAGE_PIXELS, _PAGE_PIXELS))
    picture.save(file := io.BytesIO(), "JPEG", quality=95, subsampling=0)
    return fw.image(file.getvalue())
