import json

import httpx
import jsonschema
import pytest

import forkwright as fw
from forkwright.programs.schemas.data import to_data
from tests.polling import wait_until_free
from tests.server.served_programs import Verdict, review, story

ESSAY = {"essay": "Cats are quiet."}


@pytest.fixture(scope="module")
def http(server_url):
    with httpx.Client(base_url=server_url, timeout=60) as client:
        yield client


def events(response):
    return (json.loads(line.removeprefix("data: ")) for line in response.iter_lines() if line)


def test_named_compiled_and_local_programs_agree(http, runtime):
    options = {"seed": 2, "temperature": 1}
    local = runtime.run(review(**ESSAY), **options)
    for path, program in (("/v1/programs/review", None), ("/v1/programs", review.compile())):
        answer = http.post(path, json={"program": program, "args": ESSAY, **options}).json()
        assert list(answer) == ["value", "variables", "usage", "details"]
        assert answer["details"]["verdict"]["confidence"] == local.details("verdict").confidence
        assert Verdict(**answer["value"]) == local.value
        assert answer["variables"] == to_data(local.variables)
        assert answer["usage"]["generated_tokens"] == local.usage.generated_tokens


@pytest.mark.parametrize("program", [None, review.compile()], ids=["named", "compiled"])
def test_a_stream_adds_up_to_its_result(http, program):
    path = "/v1/programs" if program else "/v1/programs/review"
    response = http.post(path, json={"program": program, "args": ESSAY, "stream": True, "seed": 1})
    assert response.headers["content-type"].startswith("text/event-stream")
    *told, result = events(response)
    assert {tuple(one["branch"]) for one in told} == {(), (0,), (1,), (2,)}
    text = "".join(one["text"] for one in told if one["name"] == "verdict")
    assert json.loads(text) == told[-1]["value"] == result["value"] == result["variables"]["verdict"]
    assert result["kind"] == "result"


def test_schemas_are_listed_and_documented(http):
    listed = {entry["name"]: entry for entry in http.get("/v1/programs").json()["data"]}
    assert listed["review"]["description"].startswith("Judge an essay")
    assert listed["review"]["arguments"]["required"] == ["essay"]
    assert listed["review"]["result"]["required"] == ["score", "tone", "reason"]
    document = http.get("/openapi.json").json()
    assert set(document["paths"]) == {"/v1/programs", *(f"/v1/programs/{name}" for name in listed)}
    operation = document["paths"]["/v1/programs/review"]["post"]
    body = {"args": ESSAY, "seed": 1, "stop": "."}
    answer = http.post("/v1/programs/review", json=body).json()
    for part, value in ((operation["requestBody"], body), (operation["responses"]["200"], answer)):
        schema = part["content"]["application/json"]["schema"]
        jsonschema.validate(value, schema | {"components": document["components"]})


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("name", "body", "status", "complaint"),
    [
        ("nothing", {}, 404, "has review"),
        ("review", {}, 400, "needs the argument 'essay'"),
        ("review", {"args": {"essay": 5}}, 400, "'essay'"),
        ("review", {"args": {"essay": "7" * 9000}}, 400, "8192"),
        ("story", {"args": {"tokens": 0}}, 400, "'tokens'"),
        ("story", {"temperature": -1}, 400, "temperature"),
        ("story", {"call": 1}, 400, "call"),
        ("story", {"timeout": "soon"}, 400, "timeout"),
        ("story", {"timeout": 1e-9, "args": {"tokens": 5000}}, 504, "timeout"),
        ("digits", {"args": {"pattern": "("}}, 400, ""),
        ("faulty", {"args": {"fault": "divide"}}, 500, "ZeroDivisionError"),
        ("faulty", {"args": {"fault": "surrogate"}}, 500, r"half of \ud83d"),
        ("faulty", {"args": {"fault": "exit"}}, 500, "SystemExit"),
        ("faulty", {"args": {"fault": "object"}}, 500, "not JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_come_before_a_streams_headers(http, stream, name, body, status, complaint):
    response = http.post(f"/v1/programs/{name}", json={**body, "stream": stream})
    assert response.status_code == status
    assert complaint in response.json()["error"]["message"]


def test_a_value_that_is_not_reached_is_422_or_a_last_event(http):
    assert http.post("/v1/programs/digits").status_code == 422
    *_, last = events(http.post("/v1/programs/digits", json={"stream": True}))
    assert last["error"]["kind"] == "ConstraintError"


def test_a_disconnect_cancels_the_program(http):
    body = {"args": {"tokens": 8000}}
    with http.stream("POST", "/v1/programs/story", json=body | {"stream": True}) as response:
        assert next(events(response))["name"] == "story"
    with pytest.raises(httpx.ReadTimeout):
        http.post(
            "/v1/programs", json=body | {"program": story.compile(tokens=8000), "args": {}}, timeout=0.2
        )
    with fw.connect(str(http.base_url)) as remote:
        before = remote.stats().steps
        wait_until_free(remote)
        assert remote.stats().steps - before < 1000


def program(*operations, result=None, text=None):
    arguments = {"properties": {"text": text or {"default": "a" * 10**5}}, "required": []}
    return {"version": 1, "name": "it", "arguments": arguments, "operations": operations, "result": result}


def forks(count, width=1, nested=False):
    return [
        {"op": "fork", "state": i * width * nested, "branches": [*range(i * width + 1, (i + 1) * width + 1)]}
        for i in range(count)
    ]


TEXT = {"is": "reference", "source": "text"}
BAD_PROGRAMS = {
    "needs": None,
    "an object with a version": "def review(s): ...",
    "version 2": program() | {"version": 2},
    "properties and required": program() | {"arguments": {}},
    "Invalid value 'exec'": program({"op": "exec", "state": 0}),
    "state 7 is used before": program({"op": "close", "state": 7}),
    "value 0 is used before": program(result={"is": "reference", "source": 0}),
    "state 0 is made twice": program({"op": "fork", "state": 0, "branches": [0]}),
    "state 1 is used before": program({"op": "together", "lanes": [forks(1), [{"op": "close", "state": 1}]]}),
    "has not begun": program({"op": "end", "state": 0}),
    "No variable": program({"op": "read", "state": 0, "name": "x", "value": 0}),
    "temperature": program({"op": "gen", "state": 0, "sampling": {"temperature": -1}}),
    "lacks it": program(result=TEXT | {"path": ["__class__"]}),
    "10000 operations": program(*[{"op": "append", "state": 0, "text": "a"}] * 10_001),
    "128 branches in one fork": program(*forks(1, 129)),
    "1024 branches": program(*forks(11, 100)),
    "32 levels": program(*forks(33, nested=True)),
    "characters of text": program(result={"is": "text", "pieces": [TEXT] * 10**4}),
    "of text in all": program(result={"is": "array", "items": [TEXT] * 10**4}),
    "nothing is fetched": program(text={"$ref": "other.json"}),
}


@pytest.mark.parametrize(("complaint", "data"), BAD_PROGRAMS.items(), ids=BAD_PROGRAMS)
def test_a_compiled_program_is_checked_and_bounded(http, complaint, data):
    response = http.post("/v1/programs", json={"program": data})
    assert response.status_code == 400
    assert complaint in response.json()["error"]["message"]


@pytest.mark.parametrize("arguments", [{}, [], {"essay": 5}, ESSAY | {"more": 1}])
def test_a_compiled_programs_arguments_are_validated(http, arguments):
    assert http.post("/v1/programs", json={"program": review.compile(), "args": arguments}).status_code == 400
