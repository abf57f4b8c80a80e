"""From a request's `ReplyOptions` to its plan."""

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

    def is_needed(self, form: ReplyOptions, tools: tuple[ToolSpec, ...]) -> bool:
        """Most replies are only an answer, and cost less as one."""
        return bool(tools or self._markers.thought or form.tool_name or form.tool_choice == "required")

    def plan(
        self, request: Generate, tools: tuple[ToolSpec, ...], prompt: list[int], answer: Grammar | None
    ) -> ReplyPlan:
        """Compiles, so it belongs on a worker thread."""
        assert request.reply
        form, markers, budget = request.reply, self._markers, request.sampling.max_tokens or 0
        callable_tools = _callable(form, tools)
        most_calls = MAX_CALLS if form.parallel and markers.calls.is_parallel and not form.tool_name else 1
        mark = markers.last_thought_mark(prompt)
        may_think = bool(markers.thought) and mark != markers.thought[1]
        thought_tokens = budget // 2 if form.reasoning_tokens is None else form.reasoning_tokens
        return ReplyPlan(
            markers=markers,
            starts_in_thought=may_think and mark is not None,
            thought_tokens=thought_tokens if may_think else 0,
            has_tools=bool(tools),
            calls=self._compiler.calls(callable_tools, markers.layout(most_calls))
            if callable_tools
            else None,
            most_blocks=1 if markers.calls.is_listed else most_calls,
            may_answer=form.tool_choice == "none" or (form.tool_choice == "auto" and not form.tool_name),
            answer=answer,
            close_within=budget if request.on_budget == "close" else None,
        )


def _callable(form: ReplyOptions, tools: tuple[ToolSpec, ...]) -> list[ToolSpec]:
    chosen = [tool for tool in tools if form.tool_name in (None, tool.name)]
    if form.tool_name is not None and not chosen:
        raise InputError(f"tool_choice names {form.tool_name!r:.80}, which is not among the tools")
    if form.tool_choice == "required" and not chosen:
        raise InputError("tool_choice requires a call, but there are no tools")
    return [] if form.tool_choice == "none" else chosen
