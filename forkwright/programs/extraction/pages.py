"""Reads a value from images, each of which is a page."""

from typing import Any

from forkwright.programs import parts
from forkwright.programs.extraction.outline import outline
from forkwright.programs.extraction.pieces import Piece, merge
from forkwright.programs.extraction.reading import Reading
from forkwright.programs.extraction.task import Task, as_json, generate
from forkwright.programs.images import ImagePart, image
from forkwright.programs.state import State
from forkwright.protocol.errors import InputError
from forkwright.protocol.images import MAX_IMAGES

_DEFAULT_INSTRUCTION = "Extract the facts from the image."
_EXAMPLES_SHOWN = 2
"""The first ones, since there is no text by which to find the nearest."""


def pages_of(document: object) -> list[ImagePart] | None:
    """A `data:` URL counts as an image, since that is how a client sends one to a served program."""
    given = list(document) if isinstance(document, list | tuple) else [document]
    pages: list[Any] = [
        image(each) if isinstance(each, str) and each.startswith("data:image/") else each for each in given
    ]
    return pages if pages and all(isinstance(page, ImagePart) for page in pages) else None


def read_pages(s: State, task: Task, pages: list[ImagePart]) -> Reading:
    """Each page is read alone, and their values are merged as those of a long text's pieces are."""
    if len(pages) > MAX_IMAGES:
        raise InputError(f"A document may have {MAX_IMAGES} pages as images, not {len(pages)}")
    if has_quotes(task.schema):
        raise InputError(
            "The schema has a quote, which must be copied from text, but the document is an image"
        )
    question = f"{task.instruction or _DEFAULT_INSTRUCTION}\n{outline(task.schema)}"
    forks = s.fork(len(pages))
    for example in task.examples[:_EXAMPLES_SHOWN]:
        forks += parts.user(f"{example.text}\n{question}") + parts.assistant(as_json(example.value))
    for branch, page in zip(forks, pages, strict=True):
        branch += parts.user(page, question) + generate(s, task.schema)
    values, details = forks.join("value"), [branch.details("value") for branch in forks]
    forks.close()
    readings = [
        Reading(value, each.confidence or 0.0, dict(each.fields))
        for value, each in zip(values, details, strict=True)
    ]
    return merge(task, [Piece(0, "")] * len(pages), readings, "")


def has_quotes(schema: object) -> bool:
    if isinstance(schema, dict):
        return schema.get("format") == "quote" or any(map(has_quotes, schema.values()))
    return isinstance(schema, list) and any(map(has_quotes, schema))
