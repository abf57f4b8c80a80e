"""The `/v1/states` routes and their leases, through plain HTTP rather than `fw.connect`."""

import json
from contextlib import contextmanager

import httpx
import pytest

from forkwright.server.states.leases import MAX_BACKLOG_BYTES
from tests.polling import eventually

OPEN = {"type": "open", "session": 0, "options": {}}
ENDLESS = [
    {"type": "append", "state": 0, "text": "Go"},
    {"type": "generate", "state": 0, "id": 1, "sampling": {"max_tokens": 8000, "ignore_eos": True}},
]


@pytest.fixture(scope="module")
def http(server_url):
    with httpx.Client(base_url=server_url, timeout=60) as client:
        yield client


def sent(*operations, session=0):
    return [{"type": "send", "session": session, "operation": operation} for operation in operations]


@contextmanager
def leased(http, commands, seconds=30):
    with http.stream("POST", "/v1/states", params={"seconds": seconds}, json=commands) as response:
        batches = (json.loads(line.removeprefix("data: ")) for line in response.iter_lines() if line)
        yield response.headers["location"], batches


def next_event(batches):
    return next(event for events in batches for _, event in events)


def test_a_lease_that_is_not_renewed_expires(http):
    with leased(http, [OPEN, *sent(*ENDLESS)], seconds=0.5) as (route, batches):
        *heartbeats, last = batches
        assert heartbeats == [[]] * len(heartbeats)
        assert "without a word" in last["error"]["message"]
    assert http.post(route, json=[]).status_code == 404
    eventually(lambda: http.get("/v1/states").json()["stats"]["pages_in_use"] == 0)


@pytest.mark.parametrize(
    ("commands", "complaint"),
    [
        (sent({"type": "exec"}), "cannot read"),
        (sent({"type": "generate", "state": 0, "id": 1, "sampling": {"top_p": 7}}), "top_p"),
        (sent({"type": "fork", "state": 0, "branches": [*range(1, 5000)]}), "4096"),
        (sent({"type": "adopt", "state": 0, "offer": 9}) * 2, "adopted twice"),
        (sent(*ENDLESS, ENDLESS[1]), "open already"),
        ([OPEN], "opened twice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_operation_ends_only_its_own_session(http, commands, complaint):
    with leased(http, [OPEN, OPEN | {"session": 1}, *commands]) as (route, batches):
        assert complaint in next_event(batches)["failure"]["message"]
        http.post(route, json=sent({"type": "describe", "state": 0, "id": 1}, session=1))
        assert next_event(batches)["outcome"]["text"] == ""
        http.post(route, json=[{"type": "end", "session": 1}, {"type": "release"}])
        assert [event["type"] for events in batches for _, event in events] == ["ended"]


def test_a_sessions_queue_is_bounded(http):
    with leased(http, [OPEN, *sent(*ENDLESS)]) as (route, batches):
        for _ in range(8):
            http.post(
                route, json=sent({"type": "append", "state": 0, "text": "a" * (MAX_BACKLOG_BYTES // 8)})
            )
        assert "may queue" in next_event(batches)["failure"]["message"]


@pytest.mark.parametrize(
    ("seconds", "body"), [("nan", "[]"), ("1e9", "[]"), ("soon", "[]"), (1, "{}"), (1, '[{"type": "open"}]')]
)
def test_a_bad_request_gets_no_lease(http, seconds, body):
    assert http.post("/v1/states", params={"seconds": seconds}, content=body).status_code == 400
