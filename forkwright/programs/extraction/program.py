"""`extract`: a program from a document to a value."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from forkwright.programs.extraction.labels import Classifier, labels_of
from forkwright.programs.extraction.pages import pages_of, read_pages
from forkwright.programs.extraction.pieces import Piece, merge, split
from forkwright.programs.extraction.reading import Reading
from forkwright.programs.extraction.records import RecordReader
from forkwright.programs.extraction.task import Task, ask
from forkwright.programs.program import Program, program
from forkwright.programs.state import State
from forkwright.protocol.errors import InputError

_PIECES_AT_ONCE = 64
_MOST_CHARACTERS_PER_TOKEN = 8
_ANSWER_TOKENS = 1024


def extract(
    schema: Any, *, instruction: str | None = None, examples: Iterable[tuple[str, Any]] = ()
) -> Program[[Any], Any]:
    """Make a program from a document to a value, which is also its variable "value".

    The document is text, an `image`, or a list of images that are its pages. That variable's `Details`
    have the value's `confidence`, and its `fields`. A text that is longer than the context is read in pieces.
    Unless the run says otherwise, it decodes greedily, for up to 1,024 tokens.

    Args:
        schema: A JSON Schema or a Python type, as for `gen`. With an enum, the program classifies. If it
            allows null, as `Invoice | None` does, a document without a record gives None.
        instruction: What to tell the model, besides the schema and its descriptions.
        examples: Up to 10,000 pairs of a text and its value. The first run on a runtime learns from them.

    Raises:
        InputError: An example's value breaks the schema, or has a quote that is not in its text.
    """
    task = Task(schema, instruction, examples)

    def extract(s: State, document: str) -> Any:
        """Extract a value from a document."""
        pages = pages_of(document)
        reading = read_pages(s, task, pages) if pages else _read_text(s, task, document)
        s.set("value", reading.details(), schema=schema)
        return s["value"]

    if not isinstance(schema, dict | bool):
        extract.__annotations__["return"] = schema
    return program(extract)


def _read_text(s: State, task: Task, document: object) -> Reading:
    if not isinstance(document, str) or not document.strip():
        raise InputError(f"The document must be text or an image, and not empty: it is {document!r:.60}")
    reader = task.learned(s, _reader)
    pieces = split(document, partial(_fits, s, s.tokens_left(), reader.system, bool(task.examples)))
    readings: list[Reading] = []
    for start in range(0, len(pieces), _PIECES_AT_ONCE):
        readings += _read(s, reader, pieces[start : start + _PIECES_AT_ONCE])
    return merge(task, pieces, readings, document)


def _reader(s: State, task: Task) -> Classifier | RecordReader:
    return Classifier(s, task, labels) if (labels := labels_of(task)) else RecordReader(s, task)


def _read(s: State, reader: Classifier | RecordReader, pieces: list[Piece]) -> list[Reading]:
    if len(pieces) == 1:
        return [reader.read(s, pieces[0].text)]
    return s.fork(len(pieces)).map(program(reader.read), [piece.text for piece in pieces])


def _fits(s: State, context: int, system: str, has_examples: bool, text: str) -> bool:
    """Examples may take a quarter of the context, and so may the answer."""
    if len(text) > context * _MOST_CHARACTERS_PER_TOKEN:
        return False
    prompt = ask(s, system, [], text)
    left = prompt.tokens_left()
    prompt.close()
    return left >= min(context // 4, _ANSWER_TOKENS) + has_examples * context // 4
