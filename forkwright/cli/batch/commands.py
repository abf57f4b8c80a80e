"""The two commands' options."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from forkwright.cli.options import with_runtime_flags
from forkwright.cli.replicas import RayAddress, Replicas, fleet_of
from forkwright.protocol.errors import InputError

Model = Annotated[str | None, Option(help="A hub name or a folder.")]
Url = Annotated[str | None, Option(help="A Forkwright server, in place of --model.")]
ApiKey = Annotated[str | None, Option(envvar="FORKWRIGHT_API_KEY", help="The server's key.")]
Encoding = Annotated[str | None, Option(help="For files that are neither UTF-8 nor UTF-16, as in cp1252.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Start again instead of resuming.")]
Concurrency = Annotated[int, Option(min=1, max=4096, help="How many rows run at once.")]
Trace = Annotated[Path | None, Option(help="Write an HTML page that shows the run, or its first ten rows.")]
Seed = Annotated[int | None, Option(help="The same seed gives the same results.")]
Temperature = Annotated[float | None, Option(help="0 is greedy.")]
MaxTokens = Annotated[int | None, Option(help="For each model call that sets none.")]
Timeout = Annotated[float | None, Option(help="Seconds for each row.")]
_INPUT = Option("--input", help="Rows, as JSON Lines, a JSON array or CSV.")
_OUTPUT = Option(help="JSON Lines, one for each row. The same command resumes it.")


@with_runtime_flags
def run(
    program: Annotated[str, Argument(metavar="FILE.py:PROGRAM", help="The program to run.")],
    model: Model = None,
    source: Annotated[Path | None, _INPUT] = None,
    output: Annotated[Path | None, _OUTPUT] = None,
    args: Annotated[str, Option(help="Arguments as a JSON object, the same for every row.")] = "{}",
    url: Url = None,
    api_key: ApiKey = None,
    replicas: Replicas = None,
    ray_address: RayAddress = None,
    encoding: Encoding = None,
    overwrite: Overwrite = False,
    concurrency: Concurrency = 64,
    trace: Trace = None,
    seed: Seed = None,
    temperature: Temperature = None,
    max_tokens: MaxTokens = None,
    timeout: Timeout = None,
    *,
    runtime: dict[str, Any],
) -> None:
    """Run a program once, or over every row of a file."""
    from forkwright.cli.batch.launch import Files, Launch

    settings = {"seed": seed, "temperature": temperature, "max_tokens": max_tokens, "timeout": timeout}
    launch = Launch(model, url, api_key, runtime, settings, trace, fleet_of(runtime, replicas, ray_address))
    if (source is None) != (output is None):
        raise InputError("--input and --output go together")
    if source is None or output is None:
        launch.once(program, args)
    else:
        launch.run(program, args, Files(source, output, encoding, overwrite), concurrency)


@with_runtime_flags
def extract(
    schema: Annotated[Path, Option(help="A JSON Schema file.")],
    source: Annotated[Path, _INPUT],
    output: Annotated[Path, _OUTPUT],
    model: Model = None,
    field: Annotated[
        str | None, Option(help="The field with the document. By default text, or the whole row.")
    ] = None,
    instruction: Annotated[str, Option(help="What to tell the model.")] = "Extract the facts from the text.",
    url: Url = None,
    api_key: ApiKey = None,
    replicas: Replicas = None,
    ray_address: RayAddress = None,
    encoding: Encoding = None,
    overwrite: Overwrite = False,
    concurrency: Concurrency = 64,
    trace: Trace = None,
    seed: Seed = None,
    temperature: Temperature = 0.0,
    max_tokens: MaxTokens = 1024,
    timeout: Timeout = None,
    *,
    runtime: dict[str, Any],
) -> None:
    """Extract a value that satisfies a schema from every row of a file."""
    from forkwright.cli.batch.launch import Files, Launch

    settings = {"seed": seed, "temperature": temperature, "max_tokens": max_tokens, "timeout": timeout}
    launch = Launch(model, url, api_key, runtime, settings, trace, fleet_of(runtime, replicas, ray_address))
    launch.extract(schema, instruction, field, Files(source, output, encoding, overwrite), concurrency)
