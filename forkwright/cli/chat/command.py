"""The options of `chat`."""

import shlex
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import forkwright as fw
from forkwright.cli.options import with_runtime_flags
from forkwright.protocol.errors import InputError


@with_runtime_flags
def chat(
    model: Annotated[str | None, Argument(help="A hub name, a folder or a GGUF file.")] = None,
    *,
    url: Annotated[str | None, Option(help="A Forkwright server, in place of MODEL.")] = None,
    api_key: Annotated[str | None, Option(envvar="FORKWRIGHT_API_KEY", help="The server's key.")] = None,
    prompt: Annotated[
        str | None, Option("--prompt", "-p", help="Answer this and exit. Piped input is added to it.")
    ] = None,
    system: Annotated[str | None, Option(help="The system prompt.")] = None,
    schema: Annotated[
        str | None, Option(help="For every reply: a JSON Schema file, or a class, as in app.py:Invoice.")
    ] = None,
    image: Annotated[
        list[Path] | None, Option(metavar="FILE", help="A picture for the first message. Repeatable.")
    ] = None,
    mcp: Annotated[
        list[str] | None, Option(metavar="COMMAND|URL", help="An MCP server with tools. Repeatable.")
    ] = None,
    yes: Annotated[bool, Option("--yes", help="Run tools without asking.")] = False,
    resume: Annotated[Path | None, Option(help="Continue a saved conversation.")] = None,
    save: Annotated[
        Path | None, Option(help="Save here after each change, and other branches beside it.")
    ] = None,
    history: Annotated[bool, Option(help="Keep typed lines, for the up arrow in later chats.")] = True,
    seed: Annotated[int | None, Option(help="The same seed gives the same replies.")] = None,
    temperature: Annotated[float | None, Option(help="0 is greedy.")] = None,
    max_tokens: Annotated[int | None, Option(help="For each reply. By default 2,048.")] = None,
    runtime: dict[str, Any],
) -> None:
    """Talk to a model. Type /help for commands, such as /fork and /back."""
    from forkwright.cli.batch.readers.schema import load_schema
    from forkwright.cli.chat.conversation import Conversation
    from forkwright.cli.chat.loop import Chat
    from forkwright.cli.chat.replies import Responder
    from forkwright.cli.chat.terminal import Terminal
    from forkwright.cli.target import Target
    from forkwright.programs.session.saved import StateFile

    if (model is None) == (url is None):
        raise InputError(
            "Give either a model, as in `forkwright chat ibm-granite/granite-4.0-350m`, or --url"
        )
    # Files are read before the model loads, so that a mistake costs no time.
    is_kept_up = save is not None and resume is not None and save.resolve() == resume.resolve()
    if save and save.exists() and not is_kept_up:
        raise InputError(f"{save} exists: add --resume {save} to go on with it, or save to another file")
    saved = StateFile.read(resume) if resume and (resume.exists() or not is_kept_up) else None
    reply_schema = load_schema(schema) if schema else None
    images = [fw.image(path) for path in image or []]
    terminal = Terminal(keeps_history=history, approves_all=yes)
    with ExitStack() as stack:
        tools = [tool for server in mcp or [] for tool in stack.enter_context(_connect(server))]
        client = stack.enter_context(Target(model, url, api_key, runtime, None).open())
        sampling = {"seed": seed, "temperature": temperature, "max_tokens": max_tokens}
        conversation = Conversation(client, saved, save)
        if system is not None:
            conversation.set_system(system)
        responder = Responder(client, terminal, tools, sampling, reply_schema)
        if not Chat(conversation, responder, terminal, images).run(prompt):
            raise Exit(1)


def _connect(server: str) -> Any:
    try:
        command, *arguments = shlex.split(server)
    except ValueError:
        raise InputError(f"--mcp takes a command or a URL, not {server!r}") from None
    return fw.mcp_tools(command, *arguments)
