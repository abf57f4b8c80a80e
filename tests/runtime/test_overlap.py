"""Planning a step before the last one's outputs are read changes no result."""

from contextlib import nullcontext
from types import SimpleNamespace

import httpx
import pytest
import torch

import forkwright as fw
from forkwright.grammar.guide import Guide
from forkwright.kernels import host_tier
from forkwright.kernels.copy_stream import CopyStream
from forkwright.protocol.errors import DeviceLostError
from forkwright.protocol.step import (
    DEVICE_OVERLAP,
    CacheKind,
    CacheLayout,
    Chunk,
    Overlap,
    PageMove,
    Pools,
    StepPlan,
)
from tests.polling import eventually
from tests.puppet import Puppet, puppet_runtime, serving_in_process

OPENING = "<|im_start|>assistant\n"
CITIES = {"type": "array", "items": {"type": "string"}, "uniqueItems": True, "maxItems": 3}
FORM = {
    "properties": {"the_cities": CITIES, "long_name": {"type": "integer"}},
    "required": ["the_cities", "long_name"],
    "type": "object",
}


@fw.program
def mixed(s, logprobs):
    s += fw.user("Go.")
    calls = [
        fw.gen("x", schema=FORM, max_tokens=60, on_budget="close", logprobs=logprobs),
        fw.gen("x", stop='"Lima"', logprobs=logprobs),
        fw.gen("x", max_tokens=7, logprobs=logprobs),
        fw.gen("x", logprobs=logprobs),
        fw.select("x", ["yes", "no thanks"]),
    ]
    forks = s.fork(len(calls))
    for branch, call in zip(forks, calls, strict=True):
        branch += fw.assistant(call) + fw.user("Again.") + fw.assistant(fw.gen("y", max_tokens=5))
    return [
        (one.text, one.token_ids, one.logprobs, one.finish_reason)
        for branch in forks
        for one in map(branch.details, "xy")
    ]


@pytest.mark.parametrize("states", [0, 64])
def test_rollbacks_forced_text_and_stops_give_the_same_outputs(tokenizer, tmp_path, states):
    found = []
    for overlap in (Overlap(), DEVICE_OVERLAP, Overlap(2)):
        with puppet_runtime(tokenizer, tmp_path, OPENING, states, overlap, draft=None) as runtime:
            runtime.say('{"the_cities": ["Oslo", "Oslo", "Lima"], "long_name": 12}')
            found.append([runtime.run(mixed(logprobs)).value for logprobs in (True, False)])
            assert runtime.stats().pages_in_use == 0
    assert found[0] == found[1] == found[2]


def test_masks_are_built_after_the_forward_pass_is_launched(tokenizer, tmp_path, monkeypatch):
    calls = []
    for owner, name in ((Puppet, "forward"), (Guide, "mask"), (Puppet, "sample")):
        real = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *given, real=real: calls.append(real.__name__) or real(*given)
        )
    with puppet_runtime(tokenizer, tmp_path, OPENING) as runtime, runtime.state() as s:
        runtime.say("one two three four")
        s += fw.user("Go.") + fw.assistant(fw.gen("x", regex="[a-z ]+"))
    assert calls == ["forward", "mask", "sample"] * 5


def test_a_lost_device_fails_the_health_check(tokenizer, tmp_path, monkeypatch):
    def lose(*_):
        raise DeviceLostError("The GPU has failed")

    with puppet_runtime(tokenizer, tmp_path, OPENING) as runtime, serving_in_process(runtime) as url:
        monkeypatch.setattr(Puppet, "forward", lose)
        assert httpx.post(f"{url}/v1/completions", json={"prompt": "Go"}).status_code in (500, 503)
        eventually(lambda: httpx.get(f"{url}/health").status_code == 503)


@pytest.fixture
def streams(monkeypatch):
    """A host tier over mocked CUDA streams, and the list of what waits for what."""
    log = []

    def stream(name):
        return SimpleNamespace(
            record_event=lambda: "the last step's start",
            wait_event=lambda event: log.append(f"{name} after {event}"),
            wait_stream=lambda other: log.append(f"{name} after {other.name}"),
            synchronize=lambda: log.append(f"host after {name}"),
            name=name,
        )

    monkeypatch.setattr(torch.cuda, "Stream", lambda device: stream("copies"))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream("steps"))
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(host_tier, "_copy_stream", lambda memory: CopyStream(memory.device))
    layout = CacheLayout(Pools(4, 0, 0), Pools(2, 0, 0), Pools(8, 0, 0))
    memory = Pools(*[torch.zeros(4, 8, dtype=torch.uint8)] * 3)
    return host_tier.HostTier(SimpleNamespace(forward=lambda plan: None), memory, layout), log


def test_pages_move_during_a_step_unless_it_uses_them(streams):
    tier, log = streams
    tier.forward(StepPlan([Chunk([1], 0, [0])], [], []))
    for page in (1, 0):
        tier.forward(StepPlan([Chunk([1], 1, [0])], [], [], page_moves=[PageMove(CacheKind.FULL, page, 4)]))
    tier.read(CacheKind.FULL, [4])
    waits = [
        "copies after the last step's start",
        "steps after copies",
        "copies after steps",
        "steps after copies",
    ]
    assert log == [*waits, "host after copies"]


@pytest.mark.parametrize("is_lost", [False, True])
def test_only_a_fault_that_lasts_counts_as_a_lost_device(streams, monkeypatch, is_lost):
    def fail(_):
        raise RuntimeError("CUDA error")

    tier, _ = streams
    tier.runner.forward = fail
    monkeypatch.setattr(torch.cuda, "synchronize", fail if is_lost else lambda device: None)
    with pytest.raises(DeviceLostError if is_lost else RuntimeError):
        tier.forward(StepPlan([], [], []))
