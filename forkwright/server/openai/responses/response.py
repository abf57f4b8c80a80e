"""One response, from its first event to its place in the store."""

import secrets
import time
from collections.abc import AsyncGenerator, Iterator, Sequence
from itertools import count, groupby
from operator import attrgetter

from forkwright.protocol.events import Saved, Usage
from forkwright.protocol.operations import Generate, Save
from forkwright.protocol.transcript import Turn
from forkwright.server.core.blocks import Block, BlockEvent, ReplyBlocks
from forkwright.server.core.session import AsyncSession
from forkwright.server.errors import status_and_body
from forkwright.server.openai.responses import output
from forkwright.server.openai.responses.grammars import LarkInputs
from forkwright.server.openai.responses.items import turns_of
from forkwright.server.openai.responses.request import ResponsesRequest
from forkwright.server.openai.responses.store import ResponseStore
from forkwright.server.openai.responses.tools import CustomTool, Toolset
from forkwright.server.wire import Json, encode_named_event


class RunningResponse:
    def __init__(
        self,
        session: AsyncSession,
        request: ResponsesRequest,
        tools: Toolset,
        generate: Generate,
        store: ResponseStore,
        display_bytes: Sequence[bytes] | None,
    ) -> None:
        """The session holds the prompt. `display_bytes` are the tokens' texts, for log-probabilities."""
        self._session = session
        self._request = request
        self._tools = tools
        self._generate = generate
        self._store = store
        self._display_bytes = display_bytes
        self._reply = ReplyBlocks(session)
        self._inputs = LarkInputs(session, tools.lark_grammars(), generate.sampling)
        self._key = secrets.token_hex(16)
        self._items: list[output.OutputItem] = []
        self._numbers = count()
        self._response: Json = request.echo(tools, generate.sampling) | {
            "id": f"resp_{self._key}",
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(("completed_at", "incomplete_details", "error", "usage")),
        }

    async def start(self) -> None:
        await self._inputs.compile()
        self._session.send(self._generate)

    async def whole(self) -> Json:
        async for _ in self._events():
            pass
        return self._response

    async def stream(self) -> AsyncGenerator[bytes, None]:
        async for event in self._events():
            yield self._encode(event)

    def encode_error(self, error: Exception) -> bytes:
        """OpenAI's clients read the fields beside `type`, and Open Responses' those under `error`."""
        fields = status_and_body(error)[1]["error"]
        failed = {"status": "failed", "error": {"code": "server_error", "message": fields["message"]}}
        flat = {name: fields[name] for name in ("code", "message", "param")}
        return self._encode({"type": "error", **flat, "error": fields}) + self._encode(
            {"type": "response.failed", "response": self._response | failed}
        )

    def _encode(self, event: Json) -> bytes:
        return encode_named_event(event | {"sequence_number": next(self._numbers)})

    async def _events(self) -> AsyncGenerator[Json, None]:
        for kind in ("created", "in_progress"):
            yield {"type": f"response.{kind}", "response": self._response}
        async for step in self._valid_steps():
            for event in self._item_events(step):
                yield event
        self._finish()
        if self._request.store:
            self._store.add(self._response, await self._conversation())
        yield {"type": f"response.{self._response['status']}", "response": self._response}

    async def _valid_steps(self) -> AsyncGenerator[BlockEvent, None]:
        """From the first call that has a Lark grammar, events wait until the reply has been checked."""
        held: list[BlockEvent] = []
        async for event in self._reply.events():
            if held or event.block in self._inputs:
                held.append(event)
            else:
                yield event
        spent_tokens = self._reply.details.usage.generated_tokens
        for block, events in groupby(held, attrgetter("block")):
            if block not in self._inputs or await self._inputs.enforce(block, spent_tokens):
                block.index = len(self._items)
                for event in events:
                    yield event

    def _item_events(self, event: BlockEvent) -> Iterator[Json]:
        if event.step == "start":
            self._items.append(self._new_item(event.block))
        return self._items[-1].events(event)

    def _new_item(self, block: Block) -> output.OutputItem:
        if block.call:
            offered = self._tools.by_function[block.call.name]
            kind = output.CustomCallItem if isinstance(offered.tool, CustomTool) else output.FunctionCallItem
            return kind(block, self._key, offered)
        if block.kind == "text":
            return output.MessageItem(block, self._key, self._display_bytes)
        return (output.SummaryItem if self._request.reasoning.summary else output.ReasoningItem)(
            block, self._key
        )

    def _finish(self) -> None:
        is_cut = any(item.block.is_cut for item in self._items)
        self._response = self._response | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "completed_at": None if is_cut else int(time.time()),
            "output": [item.encode(is_done=True) for item in self._items],
            "usage": encode_usage(self._reply.details.usage + self._inputs.usage),
        }

    async def _conversation(self) -> tuple[Turn, ...]:
        """With the token ids that were generated, so that a chained response finds them all cached."""
        saved = await self._session.ask(Save(0, 1), Saved)
        turns = saved.transcript.turns[len(self._request.own_turns()) :]
        if self._inputs.has_rewritten:
            return (*turns[:-1], *(message.turn() for message in turns_of(self._response["output"])))
        return turns


def encode_usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.generated_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.generated_tokens,
    }
