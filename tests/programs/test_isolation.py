"""Exceptions that generators, futures and event loops treat specially, raised by users' code."""

import asyncio
import concurrent.futures
import json
import signal
import threading

import httpx
import pytest
from pydantic import BaseModel, Field, field_serializer, field_validator

import forkwright as fw
from forkwright.programs.interface import ProgramInterface
from tests.programs.agents.test_agent import ask, calls, runs_of

pytestmark = pytest.mark.timeout(60)

KINDS = [
    StopIteration,
    StopAsyncIteration,
    GeneratorExit,
    SystemExit,
    KeyboardInterrupt,
    asyncio.CancelledError,
    concurrent.futures.CancelledError,
    BaseException,
]


@pytest.fixture(params=KINDS, ids=lambda kind: f"{kind.__module__}.{kind.__name__}")
def kind(request, puppet):
    puppet.say("Fine.")
    return request.param


@pytest.fixture(scope="module")
def http(puppet_url):
    with httpx.Client(base_url=puppet_url) as client:
        yield client


def fail(kind):
    if kind:
        raise kind("on purpose")


@fw.program
def plain(s, kind=None):
    s += fw.user("Go.") + fw.gen("x")
    return fail(s["x"] and kind) or s["x"]


@fw.program
async def awaiting(s, kind=None):
    s += fw.user("Go.") + fw.gen("x")
    return fail(await s.get("x") and kind) or s["x"]


def assert_reports(error, kind):
    """The error is one that `except Exception` catches, and its chain of causes ends in the user's."""
    assert isinstance(error, Exception)
    while error.__cause__:
        error = error.__cause__
    assert (type(error), error.args) == (kind, ("on purpose",))


async def collect(items):
    return [item async for item in items]


@pytest.mark.parametrize("options", [{}, {"timeout": 60}], ids=["here", "detached"])
def test_run_raises_what_the_body_raised(puppet, kind, options):
    with pytest.raises(kind, match="on purpose"):
        puppet.run(plain(kind), **options)


def test_a_stream_raises_it_too(puppet, kind):
    with pytest.raises(RuntimeError if kind is StopIteration else kind):
        list(puppet.stream(plain(kind)))


@pytest.mark.parametrize("program", [plain, awaiting])
def test_async_runs_fail_alone(puppet, kind, program):
    @fw.program
    async def outer(s):
        return await asyncio.create_task(s.acall(program(kind)))

    async def together():
        runs = map(puppet.arun, [program(), program(kind), outer()])
        return await asyncio.gather(*runs, collect(puppet.astream(program(kind))), return_exceptions=True)

    good, *errors = asyncio.run(together())
    assert good.value == "Fine."
    for error in errors:
        assert_reports(error, kind)


def test_a_map_loses_no_other_item(puppet, kind):
    items = [plain(), plain(kind), awaiting(kind), awaiting()]
    for results in (list(puppet.map(items)), asyncio.run(collect(puppet.amap(items)))):
        assert [result.value for result in results] == ["Fine.", None, None, "Fine."]
        assert_reports(results[1].error, kind)
        assert_reports(results[2].error, kind)


@pytest.mark.parametrize("program", [plain, awaiting])
def test_a_forks_map_loses_no_other_branch(puppet, kind, program):
    @fw.program
    async def both(s):
        items = [kind, None]
        blocking = s.fork(2).map(program, items, return_errors=True)
        return blocking, await s.fork(2).amap(program, items, return_errors=True)

    for error, value in asyncio.run(puppet.arun(both())).value:
        assert value == "Fine."
        assert_reports(error, kind)


def test_a_body_that_cancels_its_own_task_fails_alone(puppet):
    @fw.program
    async def cancelling(s):
        asyncio.current_task().cancel()
        await asyncio.sleep(0)

    puppet.say("Fine.")
    bad, good = asyncio.run(collect(puppet.amap([cancelling(), awaiting()])))
    assert ("CancelledError" in str(bad.error), good.value) == (True, "Fine.")


def test_ctrl_c_in_an_async_body_is_not_taken_for_its_failure(puppet):
    @fw.program
    async def interrupted(s, _):
        signal.raise_signal(signal.SIGINT)

    @fw.program
    async def outer(s):
        await s.fork(1).amap(interrupted, [0], return_errors=True)

    with pytest.raises(KeyboardInterrupt):
        puppet.run(outer())


def callbacks(kind):
    def blocking(call=None):
        fail(kind)

    async def waiting(call=None):
        fail(kind)

    return blocking, waiting


@fw.program
async def ask_without_blocking(s, tools, **options):
    s += fw.user("Go.") + fw.agent("answer", tools, **options)
    return await s.get("answer")


def test_a_tools_exception_goes_back_to_the_model(puppet, kind):
    puppet.say(calls(("blocking", {}), ("waiting", {})), "Sorry.")
    result = asyncio.run(puppet.arun(ask_without_blocking(callbacks(kind))))
    assert result.value == "Sorry."
    assert [kind.__name__ in run.error for run in runs_of(result)] == [True, True]


def test_an_approval_hooks_exception_fails_its_agent(puppet, kind):
    puppet.say(calls(("blocking", {})))
    hooks = callbacks(kind)
    items = [program(hooks[:1], approve=hook) for hook in hooks for program in (ask, ask_without_blocking)]
    for result in asyncio.run(collect(puppet.amap(items))):
        assert_reports(result.error, kind)
        assert result.variables == {}


def test_an_async_hook_runs_though_the_loop_that_added_its_agent_has_closed(puppet):
    loop_closed = threading.Event()
    puppet.say(calls(("pause", {})), calls(("pause", {})), "Done.")

    def pause():
        loop_closed.wait()

    async def agree(call):
        return True

    @fw.program
    async def add_agent(s):
        s += fw.user("Go.") + fw.agent("answer", [pause], approve=agree)

    @fw.program
    async def outer(s):
        await asyncio.to_thread(s.call, add_agent())
        loop_closed.set()
        return await s.amessages()

    assert asyncio.run(puppet.arun(outer())).value[-1]["content"] == "Done."


def models(kind):
    class Validated(BaseModel):
        n: int
        _check = field_validator("n")(lambda n: fail(kind))

    class Initialized(BaseModel):
        n: int

        def model_post_init(self, context):
            fail(kind)

    class Serialized(BaseModel):
        n: int
        _write = field_serializer("n")(lambda self, n: fail(kind))

    return Validated, Initialized, Serialized


def typed(schema):
    @fw.program
    def program(s):
        s += fw.user("Go.") + fw.gen("x", schema=schema)

    return program


def test_a_validators_exception_fails_its_value(puppet, kind):
    puppet.say('{"n": 1}')
    for model in models(kind)[:2]:
        with pytest.raises((fw.ConstraintError, RuntimeError)) as raised:
            asyncio.run(collect(puppet.astream(typed(model)())))
        assert_reports(raised.value, kind)


@pytest.mark.parametrize("stream", [False, True])
def test_a_server_answers_with_an_error_and_goes_on(http, puppet, puppet_programs, kind, stream):
    def post(program, **arguments):
        puppet_programs["it"] = ProgramInterface(program)
        response = http.post("/v1/programs/it", json={"stream": stream, "args": arguments})
        return json.loads(response.text.strip().rpartition("data: ")[2])

    @fw.program
    async def on_the_loop(s):
        fail(kind)

    @fw.program
    def with_argument(s, value: models(kind)[0]):
        pass

    armed = []

    @fw.program
    def with_default(s, value: int = Field(default_factory=lambda: fail(armed and kind))):
        pass

    puppet.say('{"n": 1}')
    programs = [fw.program(lambda s: s.call(plain(kind))), on_the_loop, *map(typed, models(kind))]
    for answer in [*map(post, programs), post(with_argument, value={"n": 1})]:
        assert "on purpose" in answer["error"]["message"] or kind.__name__ in answer["error"]["message"]
    puppet_programs["it"] = interface = ProgramInterface(with_default)
    armed.append(interface.arguments_schema)
    assert http.post("/v1/programs/it", json={"stream": stream}).status_code == 500
    assert post(plain)["value"] == '{"n": 1}'
