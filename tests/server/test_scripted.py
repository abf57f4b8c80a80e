"""The server over a scripted back end, for outputs and failures that a real engine cannot be made to give."""

import asyncio
from dataclasses import dataclass, field

import httpx
import pytest

from forkwright.protocol.errors import ConstraintError, EngineError, Failure
from forkwright.protocol.events import Delta, Details, Done, Failed, Started, Stats
from forkwright.protocol.operations import ConfigureTemplate, Ebnf, Generate
from forkwright.protocol.tools import CallDelta
from forkwright.server.app import create_app
from forkwright.server.service import Limits, Service
from tests.server.support import CHAT, HELLO, chunks


@dataclass
class Scripted:
    events: list = field(default_factory=list)
    sent: list = field(default_factory=list)
    steps: int = 0
    running: int = 0
    refusal: Exception | None = None

    def __post_init__(self):
        self.app = create_app(
            Service(
                backend=self, model="m", vocabulary=None, max_context=99, limits=Limits(stall_seconds=0.01)
            )
        )

    def open(self, options, listener):
        if self.refusal:
            raise self.refusal
        self.listener = listener
        return self

    def send(self, operation):
        self.sent.append(operation)
        for event in self.events if isinstance(operation, Generate) else ():
            self.listener(event)

    def close(self):
        pass

    def stats(self):
        counts = dict.fromkeys(Stats.__struct_fields__, 0)
        return Stats(**counts | {"steps": self.steps, "running": self.running})

    def request(self, method, path, body=None, after=0):
        async def request():
            await asyncio.sleep(after)
            async with httpx.AsyncClient(
                transport=httpx.ASGITransport(self.app), base_url="http://app"
            ) as client:
                return await client.request(method, path, json=body)

        return asyncio.run(request())

    def chat(self, **body):
        return self.request("POST", CHAT, {"messages": HELLO, **body})


@pytest.mark.parametrize(
    ("asked", "tokens"),
    [
        ({}, None),
        ({"reasoning_effort": "none"}, 0),
        ({"reasoning_effort": "low"}, 512),
        ({"reasoning_effort": "high", "max_tokens": 100}, 50),
        ({"reasoning_effort": "high", "chat_template_kwargs": {"enable_thinking": False}}, 0),
        ({"chat_template_kwargs": {"enable_thinking": True}}, 2048),
        ({"thinking_token_budget": 7}, 7),
        ({"reasoning_effort": "max"}, 131_072),
        ({"reasoning_effort": "max", "max_tokens": 1}, 1),
        ({"chat_template_kwargs": {"enable_thinking": "false"}}, 0),
        ({"chat_template_kwargs": {"thinking": False}}, 0),
        ({"chat_template_kwargs": {"preserve_thinking": True, "enable_thinking": None}}, None),
    ],
)
def test_reasoning_is_bounded_as_asked_and_returned_apart(asked, tokens):
    backend = Scripted([Done(0, Details("Hello.", "stop", reasoning="Greet."))])
    message = backend.chat(**asked).json()["choices"][0]["message"]
    assert backend.sent[-1].reply.reasoning_tokens == tokens
    assert (message["content"], message["reasoning"], message["reasoning_content"]) == (
        "Hello.",
        "Greet.",
        "Greet.",
    )


def test_the_template_gets_its_arguments_and_the_effort():
    backend = Scripted([Done(0, Details("Hello.", "stop"))])
    backend.chat(reasoning_effort="max", chat_template_kwargs={"preserve_thinking": True})
    assert backend.sent[0] == ConfigureTemplate(0, {"preserve_thinking": True}, True, "max")


def test_each_of_several_streamed_calls_is_named_once():
    pieces = [CallDelta(0, "a", "f", "{"), CallDelta(0, "a", "f", "}"), CallDelta(1, "b", "g", "{}")]
    events = [Started(0, 1), Delta(0, "", reasoning="Hm."), Delta(0, "", tool_calls=pieces)]
    reply = Scripted([*events, Done(0, Details("", "tool_calls"))]).chat(stream=True)
    opening, thought, called, _ = (chunk["choices"][0]["delta"] for chunk in chunks(reply))
    assert (opening["role"], thought["reasoning"]) == ("assistant", "Hm.")
    assert called["tool_calls"] == [
        {"index": 0, "id": "a", "type": "function", "function": {"name": "f", "arguments": "{"}},
        {"index": 0, "function": {"arguments": "}"}},
        {"index": 1, "id": "b", "type": "function", "function": {"name": "g", "arguments": "{}"}},
    ]


def test_a_late_failure_is_a_status_or_a_streams_last_event():
    failed = Failed(0, Failure.of(ConstraintError("No value passed")), 0)
    assert Scripted([failed]).chat().status_code == 422
    _, first, last = chunks(Scripted([Started(0, 1), Delta(0, "["), failed]).chat(stream=True))
    assert (first["choices"][0]["delta"]["content"], last["error"]["message"]) == ("[", "No value passed")


def test_a_grammar_reaches_the_engine_as_it_was_written():
    backend = Scripted([Done(0, Details("1", "stop"))])
    backend.chat(structured_outputs={"grammar": "root ::= [1-4]"})
    assert backend.sent[-1].constraint == Ebnf("root ::= [1-4]")


def test_health_reflects_progress():
    backend = Scripted()

    def health():
        reply = backend.request("GET", "/health", after=0.02)
        return reply.status_code, reply.json()["status"]

    assert health() == health() == (200, "ok")
    backend.running = 1
    assert [health(), health()] == [(200, "ok"), (503, "stalled")]
    backend.steps += 1
    assert health() == (200, "ok")
    backend.refusal = EngineError("The engine has stopped")
    assert health() == (503, "stopped")
