"""Builds a `ReplyPlan` from a request's `ReplyOptions`, compiling the grammar for its tools."""

from msgspec.structs import replace

from forkwright.grammar import Compiler, Grammar
from forkwright.grammar.quotes import Source
from forkwright.protocol.errors import InputError
from forkwright.protocol.operations import Generate
from forkwright.protocol.tools import MAX_CALLS, ReplyOptions, ToolSpec
from forkwright.protocol.transcript import Transcript
from forkwright.runtime.replies.markers import ReplyMarkers
from forkwright.runtime.replies.plan import ReplyPlan


class ReplyPlanner:
    def __init__(self, markers: ReplyMarkers, compiler: Compiler) -> None:
        self._markers = markers
        self._compiler = compiler
        self._always_opens_answer = bool(markers.reasoning and markers.reasoning.always_opens_answer)

    def is_needed(self, options: ReplyOptions, tools: tuple[ToolSpec, ...]) -> bool:
        """Whether the reply may have reasoning or tool calls. If not, a plain generation is cheaper."""
        return bool(
            tools or self._markers.reasoning or options.tool_name or options.tool_choice == "required"
        )

    def starts_with_answer(self, request: Generate) -> bool:
        """Whether the call has no reasoning stage, and yet cannot continue reasoning as free text."""
        if request.reply is None:
            return request.constraint is not None or self._always_opens_answer
        return request.reply.reasoning_tokens == 0 and not self._always_opens_answer

    def as_reply(self, request: Generate, transcript: Transcript) -> Generate:
        """A prompt that is being scored must stay as it was given, so the model opens its answer itself."""
        if self._always_opens_answer and request.continues:
            return replace(request, reply=None)  # In such a format, no call follows the answer.
        is_scored = request.sampling.prompt_logprobs is not None and not (request.reply or request.constraint)
        if self._always_opens_answer and is_scored and transcript.is_at_reply_start:
            return replace(request, reply=ReplyOptions("none", reasoning_tokens=0), on_budget="cut")
        return request

    def answer_ends(self) -> tuple[int, ...]:
        """The tokens besides the end tokens that end an answer which the prompt has opened."""
        reasoning = self._markers.reasoning
        return (
            self._markers.tokens(reasoning.answer_closing) if reasoning and self._always_opens_answer else ()
        )

    def plan(
        self,
        request: Generate,
        tools: tuple[ToolSpec, ...],
        prompt: list[int],
        answer: Grammar | None,
        source: Source,
    ) -> ReplyPlan:
        """Build the plan. This compiles a grammar, so call it off the engine thread."""
        assert request.reply
        options, markers, budget = request.reply, self._markers, request.sampling.max_tokens or 0
        callable_tools = _callable_tools(options, tools)
        most_calls = (
            MAX_CALLS if options.parallel and markers.format.is_parallel and not options.tool_name else 1
        )
        reasoning = markers.reasoning
        # Where each message ends alike, a prompt that ends so has not closed the reasoning.
        is_closed = not reasoning or (
            not self._always_opens_answer and markers.ends_with(prompt, reasoning.closing)
        )
        reasoning_budget = budget // 2 if options.reasoning_tokens is None else options.reasoning_tokens
        return ReplyPlan(
            markers=markers,
            starts_in_reasoning=bool(reasoning and markers.ends_with(prompt, reasoning.opening)),
            invites_reasoning=reasoning_budget > 0 and not is_closed,
            reasoning_tokens=reasoning_budget,
            has_tools=bool(tools),
            calls=self._compiler.calls(callable_tools, markers.layout(most_calls)).quoting(source)
            if callable_tools
            else None,
            most_blocks=1 if markers.format.calls.most else most_calls,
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
