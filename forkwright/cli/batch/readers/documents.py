"""Text files, images and PDFs as rows: each whole file is one document."""

import hashlib
import mimetypes
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from forkwright.cli.batch.readers.notes import Notes
from forkwright.cli.batch.readers.pdf import page_texts
from forkwright.cli.batch.readers.pictures import picture_kind
from forkwright.cli.batch.readers.row import Row
from forkwright.cli.batch.readers.text import NOT_UTF8, has_invalid_bytes, open_text
from forkwright.hub.digests import file_digest
from forkwright.protocol.errors import InputError

MAX_CHARACTERS = 1 << 24
_NOT_TEXT = ("application/pdf", "image/", "audio/", "video/")
_WORD_PROCESSORS = (".doc", ".docx", ".odt", ".pages")


class Documents(NamedTuple):
    name: str
    files: dict[str, Path]
    """By the names that the output gives them."""
    encoding: str | None
    is_assumed: bool = False
    """Whether the only file could also have been meant as rows."""

    def rows(self, notes: Notes | None = None) -> Iterator[Row]:
        if notes and self.is_assumed:
            notes.add(1, "read as one document. With --format csv it is a header and rows")
        for number, (name, path) in enumerate(self.files.items(), 1):
            try:
                text = self._text(path, name, notes)
                yield (
                    Row(number, {"text": text}, file=name)
                    if text is not None
                    else Row(number, {}, file=name, picture=path)
                )
            except (InputError, UnicodeError, OSError) as error:
                yield Row(number, fault=str(error), file=name)

    def reading(self) -> dict[str, Any]:
        return {"--format": "text"}

    def digest(self) -> str:
        contents = [
            (
                row.file,
                file_digest(row.picture) if row.picture else hashlib.sha256(repr(row.data).encode()).digest(),
            )
            for row in self.rows()
        ]
        return hashlib.sha256(repr(contents).encode()).hexdigest()

    def _text(self, path: Path, name: str, notes: Notes | None) -> str | None:
        """None for a file that is to be read as images."""
        if (kind := picture_kind(path)) != "pdf":
            return None if kind else self._read(path)
        pages = page_texts(path)
        if not any(page.text.strip() and not page.is_scan for page in pages):
            return None
        if notes and (unread := [str(number) for number, page in enumerate(pages, 1) if page.is_scan]):
            notes.add_for_file(
                f"{name} is read by its text, which these pages lack: {', '.join(unread):.200}"
            )
        return "\n\n".join(page.text for page in pages if page.text)

    def _read(self, path: Path) -> str:
        if (kind := mimetypes.guess_type(path.name)[0] or "").startswith(_NOT_TEXT):
            raise InputError(f"it is not text, a readable PDF or an image: its name says {kind}")
        if path.suffix.lower() in _WORD_PROCESSORS:
            raise InputError("it is a word processor's file: save it as a PDF or as text")
        with open_text(path, self.encoding) as file:
            text = file.read(MAX_CHARACTERS + 1)
        if len(text) > MAX_CHARACTERS:
            raise InputError(f"it has more than {MAX_CHARACTERS:,} characters")
        if "\0" in text or has_invalid_bytes(text):
            raise InputError("it is not text" if "\0" in text else NOT_UTF8)
        return text
