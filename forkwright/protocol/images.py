"""Images as programs and clients give them: their formats, their limits, and their pixels.

Pillow is imported only once there is an image.
"""

from __future__ import annotations

import base64
import binascii
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Self, cast

from msgspec import Struct

from forkwright.protocol.errors import InputError

if TYPE_CHECKING:
    import PIL.Image

MAX_IMAGES = 64
"""In one context."""
MAX_PIXELS = 64_000_000
MAX_BYTES = 64 * 2**20

_SIGNATURE = re.compile(
    rb"(?P<png>\x89PNG)|(?P<jpeg>\xff\xd8\xff)|(?P<webp>RIFF....WEBP)|(?P<gif>GIF8[79]a)"
    rb"|(?P<tiff>II[*+]\0|MM\0[*+])|(?P<bmp>BM....\0\0\0\0)",
    re.DOTALL,
)
_DATA_URL = re.compile(r"\s*data:[^,]{0,200};base64,", re.IGNORECASE)


class Image(Struct, frozen=True, tag="image"):
    """An image's file, as it was given."""

    data: bytes

    def __repr__(self) -> str:
        return f"Image({len(self.data)} bytes)"

    @classmethod
    def from_url(cls, url: str) -> Self:
        if not (start := _DATA_URL.match(url)):
            raise InputError(
                f"An image must be sent as a base64 data: URL. Addresses are never fetched, "
                f"and this is {url!r:.60}"
            )
        return cls.from_base64(url[start.end() :])

    @classmethod
    def from_base64(cls, text: str) -> Self:
        try:
            return cls(base64.b64decode(text + "==", b"-_"))
        except (binascii.Error, ValueError) as error:
            raise InputError(f"An image's base64 is not valid: {error}") from None

    @property
    def text(self) -> str:
        """It adds nothing to a turn's text."""
        return ""

    def url(self) -> str:
        return f"data:image/{image_format(self.data)};base64,{base64.b64encode(self.data).decode()}"

    def check(self) -> None:
        """Raises for all that can be seen without decoding it."""
        with _opened(self.data):
            pass

    def pixels(self) -> PIL.Image.Image:
        """As a viewer would show it. Of an animation or of several pages, the first."""
        with _opened(self.data) as picture:
            return as_shown(picture)


def image_format(start: bytes) -> str | None:
    """By a file's first 16 bytes. Pillow has many more formats, but some of those start other programs."""
    return found.lastgroup if (found := _SIGNATURE.match(start)) else None


def check_size(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise InputError(
            f"An image may have from 1 to {MAX_PIXELS:,} pixels, and this has {width} × {height}"
        )


def as_shown(picture: PIL.Image.Image) -> PIL.Image.Image:
    """In RGB, upright by its EXIF data, with square pixels, and on white where it is transparent."""
    from PIL import Image, ImageOps

    picture = _with_square_pixels(picture) if picture.format == "TIFF" else picture.copy()
    with suppress(Exception):  # Having turned it, Pillow rewrites the other tags, and fails on a faulty one.
        ImageOps.exif_transpose(picture, in_place=True)
    if picture.mode[0] in "IF":
        picture = _in_eight_bits(picture)
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def _with_square_pixels(picture: PIL.Image.Image) -> PIL.Image.Image:
    """A fax has half as many lines as columns to an inch."""
    picture.load()
    across, down = map(float, picture.info.get("dpi", (1, 1)))
    is_fax = 0 < 1.5 * down < across < 2.5 * down
    return picture.resize((picture.width, round(picture.height * (across / down if is_fax else 1))))


def _in_eight_bits(picture: PIL.Image.Image) -> PIL.Image.Image:
    """Converting would clip it. Nothing says what value is white, so the brightest is."""
    picture = picture.convert("F")
    scale = 255 / (cast(float, picture.getextrema()[1]) or 1)
    return picture.point(lambda value: value * scale).convert("L")


def as_png(picture: PIL.Image.Image) -> Image:
    check_size(*picture.size)
    with decoding():
        as_shown(picture).save(file := io.BytesIO(), "PNG", compress_level=1)
    return Image(file.getvalue())


@contextmanager
def decoding() -> Iterator[None]:
    from PIL.Image import DecompressionBombError, DecompressionBombWarning

    try:
        yield
    except InputError:
        raise
    except (DecompressionBombError, DecompressionBombWarning):
        raise InputError(f"An image may have at most {MAX_PIXELS:,} pixels, and this has far more") from None
    except Exception as error:  # Each of Pillow's decoders fails in its own way.
        reason = "its header cannot be read" if "BytesIO" in str(error) else error
        raise InputError(f"The image is damaged or truncated: {reason}") from None


@contextmanager
def _opened(data: bytes) -> Iterator[PIL.Image.Image]:
    from PIL import Image

    if len(data) > MAX_BYTES:
        raise InputError(f"An image's file may have at most {MAX_BYTES // 2**20} MiB")
    if not (kind := image_format(data)):
        raise InputError(
            f"An image must be JPEG, PNG, WebP, GIF, TIFF or BMP, and this starts with {data[:12]!r}"
        )
    with decoding(), Image.open(file := io.BytesIO(data), formats=[kind.upper()]) as picture:
        check_size(*picture.size)
        # The search starts after the header, whose thumbnail has an end marker of its own.
        if data.find({"jpeg": b"\xff\xd9", "png": b"IEND"}.get(kind, b""), file.tell()) < 0:
            raise InputError("The image is truncated: its file has no end marker")
        yield picture
