# Read at run time by lazy_loader, which takes only relative imports, and by type checkers.
from .local import Runtime
from .programs.agents.agent import agent
from .programs.agents.mcp import mcp_tools
from .programs.extraction.program import extract
from .programs.images import image
from .programs.parts import assistant, gen, messages, select, system, user
from .programs.program import Program, program
from .programs.remote import connect
from .programs.results import Event, Result
from .programs.schemas.quote import Quote
from .programs.state import Call, Forks, State
from .programs.tools import Tool, tool
from .programs.trace import Trace
from .protocol.errors import (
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
from .protocol.events import AgentStep, Details, FieldDetails, Stats, ToolRun, Usage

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
    "FieldDetails",
    "Forks",
    "GrammarError",
    "InputError",
    "ModelError",
    "OverloadError",
    "Program",
    "Quote",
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
    "extract",
    "gen",
    "image",
    "mcp_tools",
    "messages",
    "program",
    "select",
    "system",
    "tool",
    "user",
]
