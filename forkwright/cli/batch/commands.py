"""The options of `run`, `extract` and `eval`."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from forkwright.cli.options import with_flags, with_runtime_flags
from forkwright.cli.replicas import RayAddress, Replicas, replica_config
from forkwright.protocol.errors import InputError

if TYPE_CHECKING:
    from forkwright.cli.batch.extraction import ExtractionFlags
    from forkwright.cli.batch.launch import Launch

_INSTRUCTION = "Extract the facts from the text."
_INPUT = Option("--input", help="Rows, as JSON Lines, a JSON array or CSV.")
_OUTPUT = Option(help="JSON Lines, one for each row. The same command resumes it.")


class InputFormat(StrEnum):
    CSV = "csv"
    JSON = "json"
    JSONL = "jsonl"
    TEXT = "text"


class DecimalMark(StrEnum):
    POINT = "."
    COMMA = ","


class DateOrder(StrEnum):
    DAY_FIRST = "dmy"
    MONTH_FIRST = "mdy"


@with_runtime_flags
def _launch(
    model: Annotated[str | None, Option(help="A hub name or a folder.")] = None,
    url: Annotated[str | None, Option(help="A Forkwright server, in place of --model.")] = None,
    api_key: Annotated[str | None, Option(envvar="FORKWRIGHT_API_KEY", help="The server's key.")] = None,
    replicas: Replicas = None,
    ray_address: RayAddress = None,
    encoding: Annotated[
        str | None, Option(help="For files that are neither UTF-8 nor UTF-16, as in cp1252.")
    ] = None,
    format: Annotated[InputFormat | None, Option(help="The input's format, where it is in doubt.")] = None,
    delimiter: Annotated[
        str | None, Option(help="The character between CSV cells, or tab, where it is in doubt.")
    ] = None,
    header_row: Annotated[
        int | None, Option(min=1, help="The line of the CSV header, from 1, where it is in doubt.")
    ] = None,
    decimal_mark: Annotated[
        DecimalMark | None, Option(help="Says whether 1.250 is 1.25 (a point) or 1250 (a comma).")
    ] = None,
    date_order: Annotated[
        DateOrder | None, Option(help="Says whether 01/02/2024 has its day or its month first.")
    ] = None,
    keep: Annotated[
        list[str] | None,
        Option(metavar="FIELDS", help="Fields of the input to carry into the output, as in id,date."),
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Start again instead of resuming.")] = False,
    concurrency: Annotated[int, Option(min=1, max=4096, help="How many rows run at once.")] = 64,
    trace: Annotated[
        Path | None, Option(help="Write an HTML page that shows the run, or its first ten rows.")
    ] = None,
    seed: Annotated[int | None, Option(help="The same seed gives the same results.")] = None,
    temperature: Annotated[float | None, Option(help="0 is greedy.")] = None,
    max_tokens: Annotated[int | None, Option(help="For each model call that sets none.")] = None,
    timeout: Annotated[float | None, Option(help="Seconds for each row.")] = None,
    *,
    runtime: dict[str, Any],
) -> "Launch":
    from forkwright.cli.batch.launch import Launch
    from forkwright.cli.target import Target

    delimiter = "\t" if delimiter in ("tab", "\\t") else delimiter
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '" \r\n'):
        raise InputError(f"--delimiter takes tab or one character, such as ';', not {delimiter!r}")
    return Launch(
        target=Target(model, url, api_key, runtime, replica_config(runtime, replicas, ray_address)),
        layout={"format": format, "delimiter": delimiter, "header_row": header_row},
        settings={"seed": seed, "temperature": temperature, "max_tokens": max_tokens, "timeout": timeout},
        trace=trace,
        encoding=encoding,
        conventions={"--decimal-mark": decimal_mark, "--date-order": date_order},
        keep=tuple(dict.fromkeys(name.strip() for names in keep or () for name in names.split(","))),
        overwrite=overwrite,
        concurrency=concurrency,
    )


@with_flags("launch", _launch)
def run(
    program: Annotated[str, Argument(metavar="FILE.py:PROGRAM", help="The program to run.")],
    source: Annotated[Path | None, _INPUT] = None,
    output: Annotated[Path | None, _OUTPUT] = None,
    args: Annotated[str, Option(help="Arguments as a JSON object, the same for every row.")] = "{}",
    *,
    launch: "Launch",
) -> None:
    """Run a program once, or over every row of a file."""
    if (source is None) != (output is None):
        raise InputError("--input and --output go together")
    if source is None or output is None:
        launch.once(program, args)
    else:
        launch.run(program, args, source, output)


def _extraction(
    schema: Annotated[str, Option(help="A JSON Schema file, or a class, as in app.py:Invoice.")],
    examples: Annotated[
        Path | None, Option(help="Rows with a text and its right value, to learn from.")
    ] = None,
    instruction: Annotated[str, Option(help="What to tell the model.")] = _INSTRUCTION,
    field: Annotated[
        str | None, Option(help="The field with the document. By default text, or the whole row.")
    ] = None,
    optional: Annotated[bool, Option("--optional", help="A document without a record gives null.")] = False,
) -> "ExtractionFlags":
    from forkwright.cli.batch.extraction import ExtractionFlags

    # The default does not suit labels, for which `fw.extract` has another.
    given = None if instruction == _INSTRUCTION else instruction
    return ExtractionFlags(
        schema=schema, examples=examples, instruction=given, field=field, optional=optional
    )


@with_flags("launch", _launch, temperature=0.0, max_tokens=1024)
@with_flags("flags", _extraction)
def extract(
    files: Annotated[list[Path] | None, Argument(help="In place of --input.", show_default=False)] = None,
    source: Annotated[
        Path | None,
        Option("--input", help="Rows, a text, an image, a PDF, or a folder. By default stdin."),
    ] = None,
    output: Annotated[
        Path | None,
        Option(
            help="JSON Lines, or a table if it ends in .csv. The same command resumes it. By default stdout."
        ),
    ] = None,
    *,
    flags: "ExtractionFlags",
    launch: "Launch",
) -> None:
    """Extract a value that satisfies a schema from every row or document, with its confidence."""
    inputs = ([source] if source else []) + (files or [])
    launch.extract(flags, inputs or [Path("-")], None if output == Path("-") else output)


@with_flags("launch", _launch, temperature=0.0, max_tokens=1024)
@with_flags("flags", _extraction)
def evaluate(
    source: Annotated[
        Path, Option("--input", help="Rows with a text and its right value. By default stdin.")
    ] = Path("-"),
    output: Annotated[Path | None, _OUTPUT] = None,
    *,
    flags: "ExtractionFlags",
    launch: "Launch",
) -> None:
    """Score `extract` on labelled rows: precision and recall, the wrong rows, and accuracy by confidence."""
    launch.evaluate(flags, source, output)
