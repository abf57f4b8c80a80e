"""A request's parameters for reasoning and for the chat template."""

from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta

from forkwright.protocol.operations import ConfigureTemplate, Edit
from forkwright.server.core.parameters import Body, parse

EFFORT_TOKENS = {
    "none": 0,
    "minimal": 128,
    "low": 512,
    "medium": 2048,
    "high": 8192,
    "xhigh": 32_768,
    "max": 131_072,
}


Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Thinking(msgspec.Struct):
    reasoning_effort: Effort | None = None
    thinking_token_budget: Annotated[int, Meta(ge=0, lt=2**31)] | None = None
    chat_template_kwargs: dict[str, Any] = {}

    @classmethod
    def of(cls, body: Body) -> Self:
        is_default = body.get("reasoning_effort") in ("default", "")
        thinking = parse(body | {"reasoning_effort": None} if is_default else body, cls)
        arguments = thinking.chat_template_kwargs
        if (switch := arguments.get("enable_thinking")) is not None:
            arguments["enable_thinking"] = parse(switch, bool, "chat_template_kwargs.enable_thinking")
        return thinking

    def budget(self, max_tokens: int | None = None) -> int | None:
        """The limit on reasoning tokens. `reasoning_effort` leaves half of `max_tokens` for the answer."""
        switches = map(self.chat_template_kwargs.get, ("enable_thinking", "thinking"))
        is_enabled = next((switch for switch in switches if isinstance(switch, bool)), None)
        if is_enabled is False:
            return 0
        if self.thinking_token_budget is not None:
            return self.thinking_token_budget
        if not (effort := self.reasoning_effort or ("medium" if is_enabled else None)):
            return None
        if max_tokens is None:
            return EFFORT_TOKENS[effort]
        # Zero would turn reasoning off in the template, and so let `max_tokens` change the prompt.
        return min(EFFORT_TOKENS[effort], max(max_tokens // 2, 1))

    def edits(self) -> list[Edit]:
        arguments, budget = dict(self.chat_template_kwargs), self.budget()
        arguments.pop("enable_thinking", None)  # It follows the budget.
        if budget is None:
            return [ConfigureTemplate(0, arguments)] if arguments else []
        effort = "none" if self.reasoning_effort and not budget else self.reasoning_effort
        return [ConfigureTemplate(0, arguments, budget > 0, effort)]
