"""A PDF's pages, as text or as pictures. Filled-in forms and annotations are part of both."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from forkwright.cli.batch.readers.pdf_forms import filled_text
from forkwright.protocol.errors import InputError

if TYPE_CHECKING:
    import PIL.Image

_LONGEST_STAMP = 100
"""In characters. Scanning and signing apps add a line of text to a page that is otherwise a picture."""

_HYPHEN_AT_LINE_END = "\ufffe"

_pdfium = threading.Lock()
"""PDFium is not thread-safe, and rows run on threads of their own."""


class PageText(NamedTuple):
    text: str
    is_scan: bool
    """Whether what the page shows is missing from its text."""


def page_texts(path: Path) -> list[PageText]:
    with _opened(path) as pdf:
        return list(map(_text_of, pdf))


@contextmanager
def page_pictures(path: Path, side: int) -> Iterator[tuple[int, Iterator[PIL.Image.Image]]]:
    """The count of pages, and their pictures, which have `side` pixels on their longer side."""
    with _opened(path) as pdf:
        yield len(pdf), (page.render(side / max(page.get_size())).to_pil() for page in pdf)


def _text_of(page: Any) -> PageText:
    from pypdfium2 import raw

    # PDFium finds the order of lines only in text that is upright.
    with closing(page.get_textpage()) as characters:
        angle = raw.FPDFText_GetCharAngle(characters, 0)
    page.set_rotation(-90 * round(max(angle, 0) / (math.pi / 2)) % 360)
    characters = page.get_textpage()
    text = characters.get_text_range().replace("\r\n", "\n").replace(_HYPHEN_AT_LINE_END, "-\n")
    if text.strip():
        is_scan = len(text) <= _LONGEST_STAMP and _is_unrecognised_picture(page)
    else:
        is_scan = any(page.get_objects())
    return PageText(filled_text(page, characters) or text, is_scan)


def _is_unrecognised_picture(page: Any) -> bool:
    """Whether pictures cover most of the page. Where OCR has read them, their text is there but invisible."""
    from pypdfium2 import raw

    modes = map(raw.FPDFTextObj_GetTextRenderMode, page.get_objects([raw.FPDF_PAGEOBJ_TEXT]))
    bounds = (each.get_bounds() for each in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]))
    area = sum((right - left) * (top - bottom) for left, bottom, right, top in bounds)
    return bool(area > math.prod(page.get_size()) / 2) and raw.FPDF_TEXTRENDERMODE_INVISIBLE not in modes


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import pypdfium2

    try:
        with _pdfium, closing(pypdfium2.PdfDocument(path)) as pdf:
            pdf.init_forms()
            yield pdf
    except pypdfium2.PdfiumError as error:
        raise InputError(f"the PDF cannot be read: {error}") from None
