"""Image files and PDFs as documents. A PDF is its own text if it has any, or else its pages as images."""

import io
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import forkwright as fw
from forkwright.programs.images import ImagePart
from forkwright.programs.parts import Part
from forkwright.protocol.errors import InputError
from forkwright.protocol.images import MAX_IMAGES, as_png, decoding, image_format

_PAGE_PIXELS = 2048
"""On a page's longer side: about 175 dots an inch for A4."""

_pdfium = threading.Lock()
"""PDFium is not thread-safe, and rows run on threads of their own."""


def picture_kind(path: Path) -> str | None:
    """By the file's content, whatever its name: "pdf", an image format, or None."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                start = file.read(32)
            return "pdf" if start.lstrip().startswith(b"%PDF-") else image_format(start)
    return None


def pdf_texts(path: Path) -> list[str | None]:
    """Each page's text. None for a page that shows something but has no text, as a scan does."""
    with _opened_pdf(path) as pdf:
        texts = [(page.get_textpage().get_text_bounded().replace("\r\n", "\n"), page) for page in pdf]
        return [text if text.strip() or not any(page.get_objects()) else None for text, page in texts]


def pages(path: Path) -> list[Part]:
    kind = picture_kind(path)
    if kind == "pdf":
        with _opened_pdf(path) as pdf:
            _check_count(len(pdf))
            return [fw.image(page.render(_PAGE_PIXELS / max(page.get_size())).to_pil()) for page in pdf]
    first = fw.image(path)
    return _tiff_pages(first) if kind == "tiff" and isinstance(first, ImagePart) else [first]


def _tiff_pages(file: ImagePart) -> list[Part]:
    """Scanners and faxes put many pages in one."""
    from PIL import Image, ImageSequence

    with decoding(), Image.open(io.BytesIO(file.image.data)) as tiff:
        _check_count(getattr(tiff, "n_frames", 1))
        return [ImagePart(as_png(page)) for page in ImageSequence.Iterator(tiff)]


def _check_count(count: int) -> None:
    if count > MAX_IMAGES:
        raise InputError(f"it has {count} pages without text, and at most {MAX_IMAGES} are read as images")


@contextmanager
def _opened_pdf(path: Path) -> Iterator[Any]:
    import pypdfium2

    try:
        with _pdfium, closing(pypdfium2.PdfDocument(path)) as pdf:
            yield pdf
    except pypdfium2.PdfiumError as error:
        raise InputError(f"the PDF cannot be read: {error}") from None
