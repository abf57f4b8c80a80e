"""Pictures as people have them."""

import base64
import io
import struct
import subprocess
import sys
from unittest.mock import Mock, patch

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFile

import forkwright as fw
from forkwright.cli.batch.readers.documents import Documents
from forkwright.cli.batch.readers.notes import Notes
from forkwright.cli.batch.readers.pictures import pages
from forkwright.programs.extraction.pieces import Piece, merge
from forkwright.programs.extraction.reading import Reading
from tests.pictures import file_of, noise, sign

SIGN = sign("CAT")
FAULTY_EXIF = b"Exif\0\0II*\0" + struct.pack("<IH HHII HHI4s I", 8, 2, 274, 3, 1, 6, 282, 2, 4, b"bad", 0)


def rotated():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return file_of(SIGN.rotate(90, expand=True), "JPEG", exif=exif)


def transparent():
    """Black everywhere, so that only its alpha channel shows the word."""
    picture = Image.new("RGBA", SIGN.size, "black")
    picture.putalpha(SIGN.convert("L").point(lambda value: 255 - value))
    return picture


SAME = {
    "rotated JPEG": rotated(),
    "progressive JPEG with a trailer": file_of(SIGN, "JPEG", progressive=True) + b"a motion photo's video",
    "CMYK": file_of(SIGN.convert("CMYK"), "JPEG"),
    "transparent PNG": file_of(transparent()),
    "transparent PIL image": transparent(),
    "palette": file_of(SIGN.convert("P"), "GIF"),
    "grey": file_of(SIGN.convert("L")),
    "16-bit grey": file_of(Image.fromarray(np.asarray(SIGN.convert("L"), np.uint16) * 200 + 14000)),
    "32-bit grey": file_of(Image.fromarray(np.asarray(SIGN.convert("L"), np.int32) * 900), "TIFF"),
    "floats": file_of(Image.fromarray(np.asarray(SIGN.convert("L"), np.float32) / 255), "TIFF"),
    "BigTIFF": file_of(SIGN, "TIFF", big_tiff=True),
    "fax": file_of(SIGN.resize((SIGN.width, SIGN.height // 2)), "TIFF", dpi=(200, 100)),
    "rotated TIFF": file_of(SIGN.rotate(90, expand=True), "TIFF", tiffinfo={ExifTags.Base.Orientation: 6}),
    "rotated JPEG with a faulty tag": file_of(SIGN.rotate(90, expand=True), "JPEG", exif=FAULTY_EXIF),
    "open file": io.BytesIO(file_of(SIGN)),
    "WebP": file_of(transparent(), "WEBP"),
    "TIFF": file_of(SIGN.convert("1"), "TIFF", compression="group4"),
    "URL with a wrong type and line breaks": "DATA:text/plain;base64,"
    + base64.encodebytes(file_of(SIGN)).decode(),
    "URL-safe base64": "data:image/png;base64,"
    + base64.urlsafe_b64encode(file_of(SIGN)).decode().rstrip("="),
}


@pytest.mark.parametrize("name", SAME)
def test_each_is_read_as_a_viewer_shows_it(name):
    pixels = fw.image(SAME[name]).image.pixels()
    assert (pixels.mode, pixels.size) == ("RGB", SIGN.size)
    assert np.abs(np.asarray(pixels, float) - np.asarray(SIGN)).mean() < 4


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        *((file_of(noise(0, (99, 99)), kind)[:-200], "truncated") for kind in ("JPEG", "PNG", "WEBP")),
        (file_of(SIGN, "JPEG")[:30], "truncated"),
        (file_of(Image.new("1", (9000, 8000))), "64,000,000 pixels"),
        (file_of(Image.new("1", (20000, 20000))), "64,000,000 pixels"),
        (file_of(SIGN, "EPS"), "must be JPEG"),
        (b"", "must be JPEG"),
        ("https://127.0.0.1/a.png", "never fetched"),
        ("data:image/png;base64,a", "base64"),
        ("no such file.png", "Cannot read the image"),
        (5, "takes a path"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_a_bad_one_is_refused_without_being_decoded(source, complaint):
    with patch.object(ImageFile.ImageFile, "load") as load, pytest.raises(fw.InputError, match=complaint):
        fw.image(source)
    assert not load.called


def test_a_text_model_says_that_it_cannot_read_images_and_a_context_has_a_limit(runtime):
    for count, complaint in ((1, "SmolLM2.* cannot read images"), (65, "may have 64 images")):
        with runtime.state() as s:
            s += fw.user(*[fw.image(noise(0))] * count) + fw.gen("x")
            with pytest.raises(fw.InputError, match=complaint):
                s["x"]


def test_text_alone_imports_nothing_for_images():
    code = "import sys, forkwright.local, forkwright.cli, forkwright.server.app; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"PIL", "pypdfium2", "torch", "transformers"} & set(modules.split())


def text_pdf(text=b"Total 5", before=b"", page=b"", catalog=b""):
    """PDFium rebuilds the table of offsets that this lacks."""
    return (
        b"%%PDF-1.4\n1 0 obj<</Type/Catalog/Pages 2 0 R%b>>endobj\n"
        b"2 0 obj<</Type/Pages/Kids[3 0 R]/Count 1>>endobj\n"
        b"3 0 obj<</Type/Page/Parent 2 0 R/MediaBox[0 0 300 300]/Contents 4 0 R/Resources 6 0 R%b>>endobj\n"
        b"4 0 obj<</Length 0>>stream\n%b BT /F 12 Tf 14 TL 9 250 Td (%b) Tj ET\nendstream endobj\n"
        b"5 0 obj<</Type/Annot/Subtype/Widget/FT/Tx/T(name)/V(Ada)/DA(/F 12 Tf)/F 4"
        b"/Rect[60 245 160 262]>>endobj\n"
        b"6 0 obj<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>endobj\n"
        b"trailer<</Root 1 0 R>>"
    ) % (catalog, page, before, text)


LINES = b"Total 100) Tj (25 March, inter-) ' T* (national"
PICTURE = b"q 300 0 0 300 0 0 cm BI /W 1 /H 1 /CS /G /BPC 8 ID x EI Q"


@pytest.mark.parametrize(
    ("pdf", "text"),
    [
        (text_pdf(LINES, page=b"/Rotate 90"), "Total 100\n25 March, inter-\nnational"),
        (text_pdf(LINES, b"0 1 -1 0 300 0 cm", b"/Rotate 90"), "Total 100\n25 March, inter-\nnational"),
        (text_pdf(LINES, b"0 -1 1 0 0 300 cm"), "Total 100\n25 March, inter-\nnational"),
        (
            text_pdf(b"Name:) Tj T* (Date:", b"", b"/Annots[5 0 R]", b"/AcroForm<</Fields[5 0 R]/DR 6 0 R>>"),
            "Name: Ada\nDate:",
        ),
        (text_pdf(b"Scanned with an app", PICTURE), None),
        (text_pdf(b"Read by OCR", PICTURE + b" 3 Tr"), "Read by OCR"),
        (b"\xef\xbb\xbf" + text_pdf(), "Total 5"),
    ],
    ids=["sideways", "landscape", "turned", "form", "stamp", "OCR", "marked"],
)
def test_a_pdfs_text_is_what_its_page_shows(tmp_path, pdf, text):
    (path := tmp_path / "a.pdf").write_bytes(pdf)
    (row,) = Documents("a.pdf", {"a.pdf": path}, None).rows()
    assert (row.data.get("text"), bool(row.picture)) == (text, text is None)


@pytest.mark.parametrize("kind", ["PDF", "TIFF"])
def test_too_many_pages_are_refused_before_any_is_decoded(tmp_path, kind):
    dot = Image.new("RGB", (8, 8))
    (path := tmp_path / "scan").write_bytes(file_of(dot, kind, save_all=True, append_images=[dot] * 64))
    with (
        patch("forkwright.cli.batch.readers.pictures.as_shown") as shown,
        pytest.raises(fw.InputError, match="has 65 pages"),
    ):
        pages(path)
    assert not shown.called


def test_a_charge_on_two_pages_counts_twice():
    value = {"charges": [{"sum": 3}], "tags": ["coffee"]}
    readings = [Reading(value, 1.0, {})] * 2
    merged = merge(Mock(fault=lambda *_: None), [Piece(0, "")] * 2, readings, "")
    assert merged.value == {"charges": [{"sum": 3}] * 2, "tags": ["coffee"]}


def test_a_pdf_is_its_text_or_else_its_pages(tmp_path):
    import pypdfium2

    scan = file_of(SIGN, "PDF", save_all=True, append_images=[SIGN])
    with pypdfium2.PdfDocument(text_pdf(b"Total 5")) as mixed, pypdfium2.PdfDocument(scan) as scanned:
        mixed.import_pages(scanned)
        mixed.save(tmp_path / "mixed.pdf")
    files = {
        "text.pdf": text_pdf(b"Total 5"),
        "scan.PDF": scan,
        "fax": file_of(SIGN, "TIFF", save_all=True, append_images=[SIGN] * 2),
        "cut.pdf": scan[:99],
        "photo.heic": b"....ftypheic",
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    documents = Documents("folder", {name: tmp_path / name for name in [*files, "mixed.pdf"]}, None)
    text, scanned, fax, cut, photo, mixed = documents.rows(notes := Notes())
    assert text.data == mixed.data == {"text": "Total 5"}
    assert list(notes) == ["mixed.pdf is read by its text, which these pages lack: 2, 3"]
    assert [len(pages(row.picture)) for row in (scanned, fax)] == [2, 3]
    assert "the PDF cannot be read" in cut.fault
    assert "image/heic" in photo.fault
