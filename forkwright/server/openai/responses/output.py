"""Encodes a reply's blocks as output items, and as the events that stream them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from forkwright.server.core.blocks import Block, BlockEvent, partial_arguments
from forkwright.server.openai.logprobs import chat_logprobs
from forkwright.server.openai.responses.tools import INPUT, Offered
from forkwright.server.wire import Json

Events = list[tuple[str, Json]]
"""Each event's type, less `response.`, and its own fields."""


class OutputItem(ABC):
    type: str
    id_prefix: str

    def __init__(self, block: Block, response_key: str) -> None:
        self.block = block
        self._id = f"{self.id_prefix}_{response_key}_{block.index}"

    def events(self, event: BlockEvent) -> Iterator[Json]:
        place = {"output_index": self.block.index}
        if event.step == "start":
            yield {"type": "response.output_item.added", "item": self.encode(is_done=False)} | place
            own = self._started()
        else:
            own = self._grown(event) if event.step == "grow" else self._ended()
        for kind, fields in own:
            yield {"type": f"response.{kind}", "item_id": self._id} | place | fields
        if event.step == "end":
            yield {"type": "response.output_item.done", "item": self.encode(is_done=True)} | place

    def encode(self, is_done: bool) -> Json:
        status = "in_progress" if not is_done else "incomplete" if self.block.is_cut else "completed"
        return {"id": self._id, "type": self.type, "status": status} | self._fields(is_done)

    @abstractmethod
    def _fields(self, is_done: bool) -> Json: ...

    def _started(self) -> Events:
        return []

    @abstractmethod
    def _grown(self, event: BlockEvent) -> Events: ...

    @abstractmethod
    def _ended(self) -> Events: ...


class MessageItem(OutputItem):
    type, id_prefix = "message", "msg"

    def __init__(self, block: Block, response_key: str, display_bytes: Sequence[bytes] | None) -> None:
        """`display_bytes` are the tokens' texts, if log-probabilities are wanted."""
        super().__init__(block, response_key)
        self._display_bytes = display_bytes
        self._logprobs: list[object] = []

    def _fields(self, is_done: bool) -> Json:
        return {"role": "assistant", "content": [self._part()] * is_done}

    def _part(self) -> Json:
        return {
            "type": "output_text",
            "text": self.block.text,
            "annotations": [],
            "logprobs": [*self._logprobs],
        }

    def _started(self) -> Events:
        return [("content_part.added", {"content_index": 0, "part": self._part()})]

    def _grown(self, event: BlockEvent) -> Events:
        pieces, delta = self._display_bytes, event.delta
        logprobs = chat_logprobs(pieces, delta)["content"] if pieces and delta else []
        self._logprobs += logprobs
        return [("output_text.delta", {"content_index": 0, "delta": event.piece, "logprobs": logprobs})]

    def _ended(self) -> Events:
        return [
            ("output_text.done", {"content_index": 0, "text": self.block.text, "logprobs": self._logprobs}),
            ("content_part.done", {"content_index": 0, "part": self._part()}),
        ]


class ReasoningItem(OutputItem):
    type, id_prefix = "reasoning", "rs"
    key, part_type = "content", "reasoning_text"
    part_event, text_event = "content_part", "reasoning_text"

    def _fields(self, is_done: bool) -> Json:
        return {"summary": [], self.key: [self._part()] * is_done}

    def _part(self) -> Json:
        return {"type": self.part_type, "text": self.block.text}

    def _started(self) -> Events:
        return [(f"{self.part_event}.added", {f"{self.key}_index": 0, "part": self._part()})]

    def _grown(self, event: BlockEvent) -> Events:
        return [(f"{self.text_event}.delta", {f"{self.key}_index": 0, "delta": event.piece})]

    def _ended(self) -> Events:
        return [
            (f"{self.text_event}.done", {f"{self.key}_index": 0, "text": self.block.text}),
            (f"{self.part_event}.done", {f"{self.key}_index": 0, "part": self._part()}),
        ]


class SummaryItem(ReasoningItem):
    """All of the reasoning, for a client that asks for a summary: it would show nothing else."""

    key, part_type = "summary", "summary_text"
    part_event, text_event = "reasoning_summary_part", "reasoning_summary_text"


class FunctionCallItem(OutputItem):
    type, id_prefix = "function_call", "fc"

    def __init__(self, block: Block, response_key: str, offered: Offered) -> None:
        super().__init__(block, response_key)
        assert block.call
        self._call = {"call_id": block.call.id, "name": offered.tool.name}
        self._call |= {"namespace": offered.namespace} if offered.namespace else {}

    def _fields(self, is_done: bool) -> Json:
        return self._call | {"arguments": self.block.text if is_done else ""}

    def _grown(self, event: BlockEvent) -> Events:
        return [("function_call_arguments.delta", {"delta": event.piece})]

    def _ended(self) -> Events:
        return [("function_call_arguments.done", {"name": self._call["name"], "arguments": self.block.text})]


class CustomCallItem(FunctionCallItem):
    """Its input is sent in one delta, once the whole of it is known to be valid."""

    type, id_prefix = "custom_tool_call", "ctc"

    def _fields(self, is_done: bool) -> Json:
        return self._call | {"input": self._input() if is_done else ""}

    def _input(self) -> str:
        return str(partial_arguments(self.block.text).get(INPUT, ""))

    def _grown(self, event: BlockEvent) -> Events:
        return []

    def _ended(self) -> Events:
        text = self._input()
        return [
            ("custom_tool_call_input.delta", {"delta": text}),
            ("custom_tool_call_input.done", {"input": text}),
        ]
