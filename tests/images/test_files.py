"""Pictures as people have them."""

import base64
import subprocess
import sys
from unittest.mock import patch

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFile

import forkwright as fw
from forkwright.cli.batch.readers.documents import Documents
from forkwright.cli.batch.readers.notes import Notes
from forkwright.cli.batch.readers.pictures import pages
from tests.pictures import file_of, noise, sign

SIGN = sign("CAT")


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


def text_pdf(text):
    """PDFium rebuilds the table of offsets that this lacks."""
    return (
        b"%PDF-1.4\n1 0 obj<</Type/Catalog/Pages 2 0 R>>endobj\n"
        b"2 0 obj<</Type/Pages/Kids[3 0 R]/Count 1>>endobj\n"
        b"3 0 obj<</Type/Page/Parent 2 0 R/MediaBox[0 0 300 99]/Contents 4 0 R"
        b"/Resources<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>>>endobj\n"
        b"4 0 obj<</Length 0>>stream\nBT /F 12 Tf 9 50 Td (" + text + b") Tj ET\nendstream endobj\n"
        b"trailer<</Root 1 0 R>>"
    )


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
