"""The body of a Responses request, and what its response repeats of it."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from forkwright.protocol.operations import AddMessage, Constraint
from forkwright.protocol.sampling import Sampling
from forkwright.protocol.transcript import Turn
from forkwright.server.core.chat import ANY_OBJECT, MAX_MESSAGES, Chat, schema_constraint
from forkwright.server.core.parameters import Body, parse, sampling_of
from forkwright.server.core.thinking import Effort, Thinking
from forkwright.server.errors import bad_parameter
from forkwright.server.openai.responses.items import turns_of
from forkwright.server.openai.responses.store import ResponseStore
from forkwright.server.openai.responses.tools import Mode, Toolset
from forkwright.server.wire import Json


class PlainText(msgspec.Struct, tag="text"):
    pass


class AnyObject(msgspec.Struct, tag="json_object"):
    pass


class SchemaFormat(msgspec.Struct, tag="json_schema"):
    schema: dict[str, Any]
    name: str = "response"
    description: str | None = None
    strict: bool | None = True


class TextConfig(msgspec.Struct):
    format: PlainText | AnyObject | SchemaFormat | None = None


class ReasoningConfig(msgspec.Struct):
    effort: Effort | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None


class ResponsesRequest(msgspec.Struct):
    model: str
    input: str | list[Json] = msgspec.field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    tools: list[Json] = []
    tool_choice: Mode | Json = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = msgspec.field(default_factory=TextConfig)
    reasoning: ReasoningConfig = msgspec.field(default_factory=ReasoningConfig)
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    include: list[str] = []
    metadata: dict[str, Any] = {}
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None

    def toolset(self) -> Toolset:
        items = [] if isinstance(self.input, str) else self.input
        added = [
            tool
            for index, item in enumerate(items)
            if item.get("type") == "additional_tools"
            for tool in parse(item.get("tools"), list[Json], f"input[{index}].tools")
        ]
        return Toolset(self.tools + added, self.tool_choice, self.parallel_tool_calls)

    def chat(self, body: Body, tools: Toolset, store: ResponseStore) -> Chat:
        history = store.turns(self.previous_response_id) if self.previous_response_id else ()
        calls = [call.id for turn in history for call in turn.tool_calls]
        messages = turns_of(self._resolved_input(store), calls)
        if not (history or messages):
            raise bad_parameter("input", "is required")
        thinking = Thinking.of(body | {"reasoning_effort": self.reasoning.effort})
        earlier = (*self.own_turns(), *history)
        return Chat(
            earlier=earlier, messages=messages, tools=tools.specs(), reply=tools.reply, thinking=thinking
        )

    def own_turns(self) -> tuple[Turn, ...]:
        """The turns that start this request's context, and that a chained one does not inherit."""
        return (AddMessage(0, "system", self.instructions).turn(),) if self.instructions else ()

    def sampling(self, body: Body) -> Sampling:
        logprobs = "message.output_text.logprobs" in self.include or bool(body.get("top_logprobs"))
        return sampling_of(body | {"max_tokens": self.max_output_tokens, "logprobs": logprobs})

    def constraint(self) -> Constraint | None:
        if isinstance(self.text.format, SchemaFormat):
            return schema_constraint(self.text.format.schema)
        return ANY_OBJECT if isinstance(self.text.format, AnyObject) else None

    def echo(self, tools: Toolset, sampling: Sampling) -> Json:
        """Where a sampling parameter is the model's default, this shows the API's."""
        return {name: getattr(self, name) for name in _ECHOED} | {
            "tools": tools.listed,
            "text": {"format": self.text.format or PlainText()},
            "temperature": 1.0 if sampling.temperature is None else sampling.temperature,
            "top_p": sampling.top_p or 1.0,
            "presence_penalty": sampling.presence_penalty or 0.0,
            "frequency_penalty": sampling.frequency_penalty or 0.0,
            "top_logprobs": sampling.top_logprobs or 0,
            "truncation": "disabled",
            "background": False,
            "max_tool_calls": None,
            "service_tier": "default",
        }

    def _resolved_input(self, store: ResponseStore) -> str | list[Json]:
        if isinstance(self.input, str) or len(self.input) > MAX_MESSAGES:
            return self.input
        return [store.item(str(item.get("id"))) if _is_reference(item) else item for item in self.input]


_ECHOED = [name for name in ResponsesRequest.__struct_fields__ if name not in ("input", "include")]


def _is_reference(item: Json) -> bool:
    return item.get("type") == "item_reference" or {key for key in item if item[key] is not None} == {"id"}
