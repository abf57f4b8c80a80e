"""Forkwright: a runtime for LLM programs.

Names load on first use, so that a client needs no torch and the command line starts at once.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from forkwright.local import Runtime
    from forkwright.programs.agents.agent import agent
    from forkwright.programs.agents.mcp import mcp_tools
    from forkwright.programs.forks import Forks
    from forkwright.programs.parts import assistant, gen, select, system, user
    from forkwright.programs.program import Call, Program, program
    from forkwright.programs.remote import connect
    from forkwright.programs.results import Event, Result
    from forkwright.programs.state import State
    from forkwright.programs.tools import Tool, tool
    from forkwright.programs.trace import Trace
    from forkwright.protocol.errors import (
        AuthenticationError,
        CancelledError,
        CompileError,
        ConstraintError,
        ContextLengthError,
        DeadlineError,
        EngineError,
        Error,
        GrammarError,
        InputError,
        ModelError,
        OverloadError,
        ToolError,
        UnreachableError,
    )
    from forkwright.protocol.events import AgentStep, Details, Stats, ToolRun, Usage

__all__ = [
    "AgentStep",
    "AuthenticationError",
    "Call",
    "CancelledError",
    "CompileError",
    "ConstraintError",
    "ContextLengthError",
    "DeadlineError",
    "Details",
    "EngineError",
    "Error",
    "Event",
    "Forks",
    "GrammarError",
    "InputError",
    "ModelError",
    "OverloadError",
    "Program",
    "Result",
    "Runtime",
    "State",
    "Stats",
    "Tool",
    "ToolError",
    "ToolRun",
    "Trace",
    "UnreachableError",
    "Usage",
    "agent",
    "assistant",
    "connect",
    "gen",
    "mcp_tools",
    "program",
    "select",
    "system",
    "tool",
    "user",
]

# Lightest first: a name is taken from the first of these that has it.
_HOMES = (
    "protocol.errors",
    "protocol.events",
    "programs.parts",
    "programs.program",
    "programs.forks",
    "programs.state",
    "programs.results",
    "programs.trace.trace",
    "programs.remote",
    "programs.tools",
    "programs.agents.agent",
    "programs.agents.mcp",
    "local",
)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for home in _HOMES if name in __all__ else ():
            module = import_module(f"{__name__}.{home}")
            if getattr(vars(module).get(name), "__module__", None) == module.__name__:
                return vars(module)[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
