"""Which web pages may use a server, and the CORS headers that they get."""

import asyncio

import httpx
import pytest
from typer.testing import CliRunner

from forkwright import cli
from forkwright.protocol.errors import InputError
from forkwright.protocol.events import Details, Done, Started
from forkwright.server.app import create_app
from forkwright.server.middleware.origin import normalize_origin
from forkwright.server.service import Service
from tests.server.support import CHAT, COMPLETIONS, HELLO
from tests.server.test_scripted import Scripted

PAGE, KEY = "https://app.example", {"Authorization": "Bearer sesame"}


def request(method, url, headers, backend=None, body=None, **settings):
    """A request to an application in this process. The URL gives the address that it listens on."""
    app = create_app(
        Service(backend=backend or Scripted(), model="m", vocabulary=None, max_context=9, **settings)
    )

    async def send():
        async with httpx.AsyncClient(
            transport=httpx.ASGITransport(app, raise_app_exceptions=False)
        ) as client:
            return await client.request(method, url, headers=headers, json=body)

    return asyncio.run(send())


@pytest.mark.parametrize("path", [CHAT, "/v1/programs", "/v1/states", "/tokenize", "/health", "/nowhere"])
def test_a_foreign_page_is_refused_on_every_route(http, path):
    reply = http.post(path, content=b"{}", headers={"Origin": PAGE, "Content-Type": "text/plain"})
    assert (reply.status_code, reply.json()["error"]["code"]) == (403, "forbidden")
    assert "--allow-origin" in reply.json()["error"]["message"]
    assert "access-control-allow-origin" not in reply.headers


def test_a_loopback_server_accepts_only_its_own_origin_and_clients_without_one(http):
    def status(**headers):
        return http.post("/tokenize", content=b'{"prompt": "Hi"}', headers=headers).status_code

    port = http.base_url.port
    assert {status(origin=f"http://{host}:{port}") for host in ("localhost", "127.0.0.1", "[::1]")} == {200}
    assert status() == status(host="proxy.example") == 200
    assert status(host="localhost:9", origin="http://localhost:9") == 200  # Through a tunnel.
    for origin in ("null", "http://localhost:9", "http://localhost", f"http://localhost.example:{port}"):
        assert status(origin=origin) == 403
    for host in (f"rebound.example:{port}", f"127.0.0.1.example:{port}"):
        assert status(host=host, origin=f"http://{host}") == 403


@pytest.mark.parametrize(
    ("headers", "settings", "status"),
    [
        ({"Origin": "http://192.0.2.1:8000"}, {}, 200),
        ({"Origin": "http://192.0.2.2:8000"}, {}, 403),
        ({"Origin": "http://localhost:8000"}, {}, 403),
        ({"Origin": "http://box:8000", "Host": "box:8000"}, {}, 403),
        ({"Origin": "http://box:8000", "Host": "box:8000"}, {"allowed_origins": ["http://box:8000"]}, 200),
        ({"Origin": "https://box", "Host": "box"}, {"api_key": "sesame"}, 401),
        ({"Origin": PAGE}, {"api_key": "sesame"}, 403),
        ({"Origin": "app://editor"} | KEY, {"api_key": "sesame"}, 200),
        ({"Origin": PAGE} | KEY, {}, 403),
        ({"Origin": PAGE + ":444"}, {"allowed_origins": [PAGE]}, 403),
        ({"Origin": "null"}, {"allowed_origins": ["*"]}, 200),
    ],
    ids=str,
)
def test_a_server_on_a_network(headers, settings, status):
    assert request("GET", "http://192.0.2.1:8000/v1/models", headers, **settings).status_code == status


def test_a_preflight_needs_no_key_and_allows_an_sdks_headers():
    asked = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization,content-type,x-stainless-os",
        "Access-Control-Request-Private-Network": "true",
    }
    allowed, refused = (
        request(
            "OPTIONS",
            f"http://app{CHAT}",
            asked | {"Origin": origin},
            api_key="sesame",
            allowed_origins=[PAGE],
        )
        for origin in (PAGE, "https://other.example")
    )
    assert (allowed.status_code, allowed.headers["access-control-allow-origin"]) == (200, PAGE)
    assert allowed.headers["access-control-allow-headers"] == asked["Access-Control-Request-Headers"]
    assert (refused.status_code, refused.json()["error"]["code"]) == (403, "forbidden")


def test_streams_and_errors_carry_the_cors_headers():
    def status(path, headers, backend=None):
        body, headers = {"messages": HELLO, "stream": True}, headers | {"Origin": PAGE}
        reply = request(
            "POST", f"http://app{path}", headers, backend, body, api_key="sesame", allowed_origins=[PAGE]
        )
        assert reply.headers["access-control-allow-origin"] == PAGE
        return reply.status_code

    assert status(CHAT, KEY, Scripted([Started(0, 1), Done(0, Details("Hi", "stop"))])) == 200
    assert status(CHAT, KEY, Scripted(refusal=RuntimeError("A bug"))) == 500
    assert status(CHAT, KEY | {"Content-Length": "99999999"}) == 413
    assert [status(COMPLETIONS, KEY), status(CHAT, {}), status("/nowhere", KEY)] == [400, 401, 404]


@pytest.mark.parametrize(
    ("flag", "origin"),
    [
        ("HTTPS://App.Example/", PAGE),
        ("https://app.example:443", PAGE),
        ("http://[::1]:3000/", "http://[::1]:3000"),
        ("chrome-extension://abc", "chrome-extension://abc"),
        ("*", "*"),
    ],
)
def test_the_flag_is_read_as_browsers_write_it(flag, origin):
    assert normalize_origin(flag) == origin


@pytest.mark.parametrize(
    "flag",
    ["", "null", "localhost:3000", f"{PAGE}/chat", "https://*.example", f"{PAGE}:70000", f"{PAGE},{PAGE}"],
)
def test_a_malformed_origin_is_refused_at_start(flag):
    with pytest.raises(InputError, match="--allow-origin"):
        CliRunner().invoke(cli.app, ["serve", "none", "--allow-origin", flag], catch_exceptions=False)
