"""Puts what was typed onto a PDF's page among the page's own text, so that each value follows its label."""

import ctypes
from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple


class _Box(NamedTuple):
    text: str
    left: float
    bottom: float
    right: float
    top: float

    @property
    def middle(self) -> float:
        return (self.bottom + self.top) / 2


def filled_text(page: Any, characters: Any) -> str | None:
    """The page's lines from the top, or None if nothing was typed onto it."""
    if not (boxes := list(_entries(page))):
        return None
    bounds = map(characters.get_rect, range(characters.count_rects()))
    boxes += [_Box(characters.get_text_bounded(*each).replace("\x02", "-"), *each) for each in bounds]
    lines: list[list[_Box]] = []
    for box in sorted(boxes, key=attrgetter("middle"), reverse=True):
        if lines and (box.middle > lines[-1][0].bottom or box.top > lines[-1][0].middle):
            lines[-1].append(box)
        else:
            lines.append([box])
    return "\n".join(
        " ".join(box.text.strip() for box in sorted(line, key=attrgetter("left"))) for line in lines
    )


def _entries(page: Any) -> Iterator[_Box]:
    from pypdfium2 import raw

    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation, place = raw.FPDFPage_GetAnnot(page, index), raw.FS_RECTF()
        raw.FPDFAnnot_GetRect(annotation, place)
        text = _shown_text(page.formenv, annotation)
        raw.FPDFPage_CloseAnnot(annotation)
        if text.strip():
            bottom, top = sorted((place.bottom, place.top))
            yield _Box("\n".join(text.splitlines()), place.left, bottom, place.right, top)


def _shown_text(form: Any, annotation: Any) -> str:
    from pypdfium2 import raw

    if raw.FPDFAnnot_GetFlags(annotation) & raw.FPDF_ANNOT_FLAG_HIDDEN:
        return ""
    kind = raw.FPDFAnnot_GetSubtype(annotation)
    if kind == raw.FPDF_ANNOT_FREETEXT:
        return _string(partial(raw.FPDFAnnot_GetStringValue, annotation, b"Contents"))
    if kind != raw.FPDF_ANNOT_WIDGET or not form:
        return ""
    if raw.FPDFAnnot_GetFormFieldType(form, annotation) in (
        raw.FPDF_FORMFIELD_CHECKBOX,
        raw.FPDF_FORMFIELD_RADIOBUTTON,
    ):
        return "[x]" if raw.FPDFAnnot_IsChecked(form, annotation) else "[ ]"
    return _string(partial(raw.FPDFAnnot_GetFormFieldValue, form, annotation))


def _string(read: Callable[[Any, int], int]) -> str:
    """Without a buffer, PDFium's getters give the bytes that they need."""
    buffer = (ctypes.c_ushort * (read(None, 0) // 2))()
    read(buffer, ctypes.sizeof(buffer))
    return bytes(buffer).decode("utf-16-le", "replace").removesuffix("\0")
