"""Tools from an MCP server."""

import asyncio
from collections.abc import Mapping
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from forkwright.programs.isolation import is_interruption
from forkwright.programs.session.process import OwnerProcess
from forkwright.programs.session.threads import in_thread, promise, spawn
from forkwright.programs.tools import Tool
from forkwright.protocol.errors import Error, InputError, ToolError
from forkwright.protocol.tools import ToolSpec

if TYPE_CHECKING:
    import mcp

Tools = list[Tool[..., Any]]
CONNECT_SECONDS = 60
_CLOSED = "The connection to the MCP server is closed"


class Connection:
    """An MCP session. It has its own thread and event loop, so plain and async programs can share it."""

    def __init__(self, server: "mcp.StdioServerParameters | str", label: str) -> None:
        self._server = server
        self._label = label
        self._closing: Future[None] = promise()

    def __enter__(self) -> Tools:
        opened: Future[Tools] = promise()
        self._process = OwnerProcess("An MCP connection")
        self._closing = promise()
        self._closed = spawn(lambda: asyncio.run(self._run_session(opened)))
        try:
            return opened.result()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *exception: object) -> None:
        if self._process.is_current:
            self._closing.set_result(None)
            self._closed.result()

    async def __aenter__(self) -> Tools:
        return await in_thread(self.__enter__)

    async def __aexit__(self, *exception: object) -> None:
        await in_thread(self.__exit__)

    async def _run_session(self, opened: Future[Tools]) -> None:
        from mcp import Client

        try:
            async with asyncio.timeout(CONNECT_SECONDS) as deadline, Client(self._server) as client:
                opened.set_result([_tool(client, one, self._process) for one in await _list_tools(client)])
                deadline.reschedule(None)
                await asyncio.wrap_future(self._closing)
        except BaseException as error:
            if not opened.done():
                opened.set_exception(ToolError(f"Cannot use the MCP server {self._label}: {_cause(error)!r}"))


def mcp_tools(server: str, *args: str, env: Mapping[str, str] | None = None) -> Connection:
    """Connect to an MCP server for a `with` or `async with` block, which gets a list of its tools.

    It needs the `mcp` extra. Entering the block raises `ToolError` if the server cannot be reached.

    Args:
        server: An HTTP URL, or a command that serves MCP over its standard streams.
        *args: The command's arguments.
        env: Environment variables for the command.
    """
    try:
        from mcp import StdioServerParameters
    except ImportError:
        raise Error("MCP tools need the mcp package, which Forkwright's `mcp` extra installs") from None
    if not server.startswith(("http://", "https://")):
        command = StdioServerParameters(command=server, args=list(args), env=dict(env) if env else None)
        return Connection(command, repr(server))
    if args or env:
        raise InputError("An MCP server at a URL takes no arguments and no environment")
    return Connection(server, f"at {server}")


async def _list_tools(client: "mcp.Client") -> list["mcp.Tool"]:
    page = await client.list_tools()
    tools = list(page.tools)
    while page.next_cursor:
        page = await client.list_tools(cursor=page.next_cursor)
        tools += page.tools
    return tools


def _tool(client: "mcp.Client", listed: "mcp.Tool", process: OwnerProcess) -> Tool[..., Any]:
    loop = asyncio.get_running_loop()

    async def call(**arguments: Any) -> Any:
        process.check()
        if loop.is_closed():
            raise ToolError(_CLOSED)
        calling = asyncio.run_coroutine_threadsafe(client.call_tool(listed.name, arguments), loop)
        try:
            result = await asyncio.wrap_future(calling)
        except asyncio.CancelledError as error:
            if is_interruption(error):
                raise
            raise ToolError(_CLOSED) from None
        text = "\n".join(getattr(block, "text", f"[{block.type}]") for block in result.content)
        if result.is_error:
            raise ToolError(text)
        return text or result.structured_content or ""

    spec = ToolSpec(listed.name, listed.description or "", listed.input_schema)
    return Tool(call, spec, lambda arguments: ([], arguments))


def _cause(error: BaseException) -> BaseException:
    return _cause(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
