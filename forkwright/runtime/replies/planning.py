"""Builds a `ReplyPlan` from a request's `ReplyOptions`, compiling the grammar for its tools."""

from forkwright.grammar import Compiler, Grammar
from forkwright.protocol.errors import InputError
from forkwright.protocol.operations import Generate
from forkwright.protocol.tools import MAX_CALLS, ReplyOptions, ToolSpec
from forkwright.runtime.replies.markers import ReplyMarkers
from forkwright.runtime.replies.plan import ReplyPlan


class ReplyPlanner:
    def __init__(self, markers: ReplyMarkers, compiler: Compiler) -> None:
        self._markers = markers
        self._compiler = compiler

    def is_needed(self, options: ReplyOptions, tools: tuple[ToolSpec, ...]) -> bool:
        """Whether the reply may have reasoning or tool calls. If not, a plain generation is cheaper."""
        return bool(
            tools or self._markers.reasoning_tags or options.tool_name or options.tool_choice == "required"
        )

    def starts_with_answer(self, request: Generate) -> bool:
        """Whether the call has no reasoning stage, and yet cannot continue reasoning as free text."""
        if request.reply is None:
            return request.constraint is not None
        is_constrained = request.constraint is not None or request.reply.tool_choice == "required"
        return request.reply.reasoning_tokens == 0 or (is_constrained and not self._markers.reasoning_tags)

    def plan(
        self, request: Generate, tools: tuple[ToolSpec, ...], prompt: list[int], answer: Grammar | None
    ) -> ReplyPlan:
        """Build the plan. This compiles a grammar, so call it off the engine thread."""
        assert request.reply
        options, markers, budget = request.reply, self._markers, request.sampling.max_tokens or 0
        callable_tools = _callable_tools(options, tools)
        most_calls = (
            MAX_CALLS if options.parallel and markers.calls.is_parallel and not options.tool_name else 1
        )
        tag = markers.last_reasoning_tag(prompt)
        may_reason = bool(markers.reasoning_tags) and tag != markers.reasoning_tags[1]
        reasoning_budget = budget // 2 if options.reasoning_tokens is None else options.reasoning_tokens
        return ReplyPlan(
            markers=markers,
            starts_in_reasoning=may_reason and tag is not None,
            reasoning_tokens=reasoning_budget if may_reason else 0,
            has_tools=bool(tools),
            calls=self._compiler.calls(callable_tools, markers.layout(most_calls))
            if callable_tools
            else None,
            most_blocks=1 if markers.calls.is_listed else most_calls,
            may_answer=options.tool_choice == "none"
            or (options.tool_choice == "auto" and not options.tool_name),
            answer=answer,
            close_within=budget if request.on_budget == "close" else None,
        )


def _callable_tools(options: ReplyOptions, tools: tuple[ToolSpec, ...]) -> list[ToolSpec]:
    chosen = [tool for tool in tools if options.tool_name in (None, tool.name)]
    if options.tool_name is not None and not chosen:
        raise InputError(f"tool_choice names {options.tool_name!r:.80}, which is not among the tools")
    if options.tool_choice == "required" and not chosen:
        raise InputError("tool_choice requires a call, but there are no tools")
    return [] if options.tool_choice == "none" else chosen
