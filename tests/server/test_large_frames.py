"""Messages of megabytes on /generate/ws, which take a way of their own through the socket."""

import asyncio
import os

import httpx
import msgspec
import numpy as np
import pytest
import uvicorn
from websockets.asyncio.client import connect
from websockets.extensions.permessage_deflate import PerMessageDeflate
from websockets.frames import Frame, Opcode

from mstar.launch import bind
from mstar.server.app import create_app
from tests.server.test_websocket import replies
from tests.support.engines import engine_for, wait_until_idle
from tests.support.http import client_of

LARGE, SMALL = 3 << 20, 1000


@pytest.fixture(scope="module")
async def engine():
    async with engine_for("tests.toys.faulty:Faulty", "tiny") as engine:
        yield engine


@pytest.fixture(scope="module")
async def url(engine):
    async with client_of(engine) as http:
        yield f"ws://127.0.0.1:{http.base_url.port}/generate/ws"


async def ask(socket, name, size):
    await socket.send(msgspec.msgpack.encode({"request_id": name, "model_kwargs": {"size": size}}))


@pytest.mark.parametrize("compression", [None, "deflate"])
async def test_large_and_small_replies_share_a_socket(url, compression):
    sizes, arrays = {"a": SMALL, "b": LARGE, "c": LARGE + 1, "d": SMALL}, {}
    async with connect(url, compression=compression, max_size=None, proxy=None) as socket:
        for name, size in sizes.items():
            await ask(socket, name, size)
        for _ in sizes:
            for reply in await replies(socket, msgspec.msgpack.decode):
                if reply.get("data"):
                    assert reply["metadata"]["shape"] == [sizes[reply["request_id"]]]
                    arrays[reply["request_id"]] = np.frombuffer(reply["data"], np.float32)
    for name, size in sizes.items():
        assert np.array_equal(arrays[name], np.arange(size) + 2)


@pytest.mark.parametrize("compression", [None, "deflate"])
async def test_large_and_small_requests_share_a_socket(url, compression):
    # The id comes back in each reply.
    names = [os.urandom(size // 2).hex() for size in (LARGE, 10, LARGE + 2, LARGE + 4)]
    async with connect(url, compression=compression, max_size=None, proxy=None) as socket:
        for name in names:
            await ask(socket, name, SMALL)
        ends = [(await replies(socket, msgspec.msgpack.decode))[-1] for _ in names]
    assert {end["request_id"] for end in ends} == set(names)


async def test_the_application_sends_large_replies_under_a_plain_asgi_server(engine):
    server = uvicorn.Server(uvicorn.Config(create_app(engine, "test"), log_config=None))
    with bind("127.0.0.1", 0) as listener:
        listener.listen()
        url = f"://127.0.0.1:{listener.getsockname()[1]}/generate"
        serving = asyncio.create_task(server.serve([listener]))
        fields = {"text": "Hi", "model_kwargs": f'{{"size": {1 << 19}}}', "streaming": False}
        try:
            async with httpx.AsyncClient(trust_env=False) as http:
                assert len((await http.post(f"http{url}", data=fields)).content) > 2 << 20
            async with connect(f"ws{url}/ws", max_size=None, proxy=None) as socket:
                for codec in (msgspec.json, msgspec.msgpack):
                    await socket.send(codec.encode(fields), text=codec is msgspec.json)
                    assert len((await replies(socket, codec.decode))[0]["data"]) >= 2 << 20
        finally:
            server.should_exit = True
            await serving


async def test_a_client_that_leaves_in_the_middle_of_a_frame_harms_no_other(url, caplog):
    async with connect(url, proxy=None) as socket:
        socket.transport.write(Frame(Opcode.BINARY, bytes(LARGE)).serialize(mask=True)[:SMALL])
        socket.transport.write_eof()
        await asyncio.wait_for(socket.wait_closed(), 10)
    async with connect(url, proxy=None) as socket:
        await ask(socket, "a", SMALL)
        assert (await replies(socket, msgspec.msgpack.decode))[-1]["finish"]
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


async def test_only_small_replies_are_compressed(url, monkeypatch):
    lengths, encode = [], PerMessageDeflate.encode

    def noting(extension, frame):
        lengths.append(len(frame.data))
        return encode(extension, frame)

    monkeypatch.setattr(PerMessageDeflate, "encode", noting)
    async with connect(url, max_size=None, proxy=None) as socket:
        for size in (LARGE, SMALL):
            await ask(socket, "a", size)
            await replies(socket, msgspec.msgpack.decode)
    assert 4 * SMALL < max(lengths) < 8 * SMALL


async def test_a_client_that_leaves_with_replies_unread_leaves_nothing_behind(engine, url, caplog):
    async with connect(url, max_size=None, max_queue=1, proxy=None) as socket:
        for name in "abcdef":
            await ask(socket, name, LARGE)
        await socket.recv()
        socket.transport.abort()
    await wait_until_idle(engine)
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
