"""Which web pages may use the server."""

import asyncio

import pytest
import websocket
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus

from mstar.cli.main import build_parser
from tests.support.engines import engine_for
from tests.support.http import client_of

FOREIGN = "https://page.test"
PREFLIGHT = {"access-control-request-method": "POST"}


@pytest.fixture(scope="module")
async def engine():
    async with engine_for("tests.toys.flood:Flood", "tiny") as engine:
        yield engine


@pytest.fixture(scope="module")
async def http(engine):
    async with client_of(engine) as client:
        yield client


def ask(http, **headers):
    return http.post("/generate", data={"text": "Hi"}, headers=headers)


async def handshake(http, origin, path="/generate/ws", **options):
    url = f"ws://127.0.0.1:{http.base_url.port}{path}"
    try:
        async with connect(url, origin=origin, proxy=None, **options):
            return 101
    except InvalidStatus as refusal:
        return refusal.response.status_code


@pytest.mark.parametrize(
    "origin", [FOREIGN, "null", "http://127.0.0.1:1", "http://[", "http://a:b"]
)
async def test_a_foreign_page_is_refused_before_the_model(engine, http, origin):
    engine.model.sizes.clear()
    posted = await ask(http, origin=origin)
    assert (posted.status_code, "--allowed-origins" in posted.text) == (403, True)
    assert "access-control-allow-origin" not in posted.headers
    asked = await http.options("/generate", headers=PREFLIGHT | {"origin": origin})
    assert asked.status_code == 403
    for path in ("/generate/ws", "/v1/realtime", "/"):
        assert await handshake(http, origin, path) == 403
    assert engine.model.sizes == []


@pytest.mark.parametrize(
    ("origin", "headers", "status"),
    [
        ("http://127.0.0.1:PORT", {}, 200),
        ("http://localhost:PORT", {"host": "localhost:PORT"}, 200),
        ("http://[::1]:PORT", {"host": "[::1]:PORT"}, 200),
        # Through a tunnel, and through proxies that keep the name, drop the port or hide both.
        ("http://localhost:9", {"host": "localhost:9"}, 200),
        ("https://ai.test", {"host": "ai.test"}, 200),
        ("https://ai.test:8443", {"host": "ai.test"}, 200),
        ("https://ai.test", {"x-forwarded-host": "ai.test, inner.test"}, 200),
        ("https://ai.test", {"sec-fetch-site": "same-origin"}, 200),
        ("http://ai.test", {"x-mstar-page": "1"}, 200),
        (FOREIGN, {"host": "ai.test", "sec-fetch-site": "same-site"}, 403),
        ("http://localhost:3000", {"host": "localhost:PORT"}, 403),
        # A name that was pointed at loopback. Its page can send any header but the browser's own.
        ("http://page.test:PORT", {"host": "page.test:PORT"}, 403),
        ("http://page.test:PORT", {"x-forwarded-host": "page.test:PORT", "x-mstar-page": "1"}, 403),
    ],
)
async def test_the_servers_own_pages_are_told_from_others(http, origin, headers, status):
    port, given = str(http.base_url.port), headers | {"origin": origin}
    reply = await ask(http, **{name: value.replace("PORT", port) for name, value in given.items()})
    assert reply.status_code == status


async def test_a_library_that_makes_up_an_origin_connects(http):
    url = f"ws://127.0.0.1:{http.base_url.port}/generate/ws"
    socket = await asyncio.to_thread(websocket.create_connection, url, http_no_proxy=["127.0.0.1"])
    assert socket.status == 101
    socket.shutdown()


@pytest.mark.parametrize(
    ("options", "echoed", "another"),
    [
        ({"allowed_origins": [FOREIGN]}, FOREIGN, 403),
        ({"allowed_origins": ["*"]}, "*", 200),
        ({"api_key": "k"}, "*", 200),
        ({"api_key": "k", "allowed_origins": [FOREIGN]}, FOREIGN, 403),
    ],
)
async def test_a_list_or_a_key_lets_pages_in(engine, options, echoed, another):
    key = {"authorization": "Bearer k"}
    async with client_of(engine, **options) as http:
        asked = await http.options("/generate", headers=PREFLIGHT | {"origin": FOREIGN})
        for reply in (asked, await ask(http, origin=FOREIGN, **key)):
            assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (
                200,
                echoed,
            )
        assert await handshake(http, FOREIGN, additional_headers=key) == 101
        assert (await ask(http, origin="https://other.test", **key)).status_code == another


def test_the_flag_takes_origins_as_people_write_them(capsys):
    def parsed(*values):
        flags = [word for value in values for word in ("--allowed-origins", value)]
        return build_parser().parse_args(["serve", "llama", *flags]).allowed_origins

    assert parsed("HTTPS://A.test:443/, http://[::1]:8080", '["*"]') == [
        "https://a.test",
        "http://[::1]:8080",
        "*",
    ]
    for wrong in ("a.test", "https://a.test/app", "https://*.a.test"):
        with pytest.raises(SystemExit):
            parsed(wrong)
        assert "is not like https://a.example" in capsys.readouterr().err
