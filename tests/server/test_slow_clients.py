"""Clients that send too much, too slowly or not at all, or that do not read, harm no others."""

import asyncio
import base64
import contextlib
import json
import os
import resource
import time
import tracemalloc
from urllib.parse import urlencode

import msgspec
import numpy as np
import pytest
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed

from mstar.engine.inputs.budget import Reservation
from mstar.engine.outputs import delivery
from mstar.errors import RequestError
from mstar.protocol import Media
from mstar.server import connections
from tests.support.engines import chunks_of, engine_for, request_for, wait_until_idle
from tests.support.files import file_server
from tests.support.http import client_of
from tests.support.sockets import narrow_socket, post, rest_of, sent, until

MIB = 2**20
PLACES, BUDGET = 16, 16 * MIB
GATED = {"input_modalities": "image", "model_kwargs": '{"gated": true}'}


@pytest.fixture(scope="module")
async def flood():
    limits = {"max_concurrent_requests": 12, "max_queued_requests": 4, "upload_memory_mb": 16}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(connections, "SWEEP_SECONDS", 0.05)
        patch.setattr(delivery, "STALL_SECONDS", 0.2)
        async with engine_for("tests.toys.flood:Flood", "tiny", **limits) as engine:
            yield engine


@pytest.fixture
async def engine(flood):
    flood.model.gate.clear()
    flood.model.sizes.clear()
    yield flood
    await until(lambda: not (flood._places_taken or flood.upload_memory.used))
    await wait_until_idle(flood)


@pytest.fixture
async def http(engine):
    async with client_of(engine) as client:
        yield client


@pytest.fixture
def brief_timeout(engine, monkeypatch):
    """Ask for it before `http`."""
    monkeypatch.setattr(engine, "timeout", 2)
    monkeypatch.setattr(engine._input_processor, "timeout", 2)
    monkeypatch.setattr(connections, "_GRACE_SECONDS", 0.2)


def socket_to(http, **options):
    url = f"ws://127.0.0.1:{http.base_url.port}/generate/ws"
    return connect(url, proxy=None, max_size=None, close_timeout=0.1, **options)


def message_with(file):
    return msgspec.msgpack.encode(GATED | {"files": [{"data": file}]})


def leave_one_place(engine, monkeypatch):
    monkeypatch.setattr(engine, "_kept_places", PLACES - 1)


async def small_status(http):
    return (await http.post("/generate", data={"text": "Hi"})).status_code


async def by_form(http, file):
    return (await http.post("/generate", data=GATED, files={"files": file})).status_code


async def in_chunks(http, file):
    whole = http.build_request("POST", "/generate", data=GATED, files={"files": file})

    async def parts():
        yield whole.read()

    kind = {"content-type": whole.headers["content-type"]}
    return (await http.post("/generate", content=parts(), headers=kind)).status_code


def over_a_socket(frames, **options):
    async def send(http, file):
        async with socket_to(http, **options) as socket:
            await socket.send(frames(message_with(file)))
            return 200 if "data" in msgspec.msgpack.decode(await socket.recv()) else None

    return send


def fragments(message):
    return [message[at : at + 2**17] for at in range(0, len(message), 2**17)]


@pytest.mark.parametrize(
    "upload",
    [
        by_form,
        in_chunks,
        over_a_socket(bytes, compression=None),
        over_a_socket(bytes),
        over_a_socket(fragments, compression=None),
    ],
    ids=["form", "chunked", "frame", "deflated", "fragments"],
)
async def test_uploads_past_the_budget_wait_and_small_ones_pass(engine, http, upload):
    file, memory = bytes(6 * MIB), engine.upload_memory
    uploading = asyncio.gather(*(upload(http, file) for _ in range(5)))
    await until(lambda: len(memory._waiting) == 3 and len(engine.model.sizes) == 2)
    assert 12 * MIB < memory.used <= BUDGET
    small = await http.post(
        "/generate", data={"input_modalities": "image"}, files={"files": file[:MIB]}
    )
    assert small.status_code == 200
    engine.model.gate.set()
    assert await uploading == [200] * 5
    assert sorted(engine.model.sizes) == [MIB] + [len(file)] * 5


async def test_json_waits_for_room_to_be_decoded_and_gets_503_at_the_timeout(
    engine, brief_timeout, http
):
    body = {"messages": [{"role": "user", "content": "x" * 2 * MIB}]}
    with contextlib.ExitStack() as others:
        for _ in range(2):
            others.callback((other := Reservation(engine.upload_memory)).release)
            assert other.resize(5 * MIB)
        refused = await http.post("/v1/chat/completions", json=body)
    assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
    assert "upload_memory_mb" in refused.text
    assert "does not do chat" in (await http.post("/v1/chat/completions", json=body)).text


async def test_fetched_files_count_until_their_replies_end(engine, monkeypatch):
    async with file_server(bytes(6 * MIB)) as files:
        monkeypatch.setattr(engine.config, "private_media_hosts", [f"127.0.0.1:{files.port}"])

        def submit():
            url = f"http://127.0.0.1:{files.port}/file"
            return engine.submit(request_for(Media("image", b"", url=url), gated=True))

        calls = [await submit(), await submit()]
        with pytest.raises(RequestError, match="upload_memory_mb") as refusal:
            await submit()
        assert refusal.value.status == 503
        calls.pop().abort()
        for call in (*calls, await submit()):
            call.abort()


async def test_half_sent_uploads_hold_no_room_and_one_that_waits_may_leave(engine, http):
    memory, kind = engine.upload_memory, "multipart/form-data; boundary=b"
    async with contextlib.AsyncExitStack() as slow:
        for _ in range(4):
            await slow.enter_async_context(
                sent(http, post("/generate", bytes(5 * MIB), kind, 6 * MIB))
            )
        uploading = asyncio.gather(*(by_form(http, bytes(5 * MIB)) for _ in range(2)))
        await until(lambda: len(engine.model.sizes) == 2)
    async with sent(http, post("/generate", bytes(6 * MIB), kind)):
        await until(lambda: memory._waiting)
    await until(lambda: not memory._waiting)
    engine.model.gate.set()
    assert await uploading == [200, 200]


@pytest.mark.parametrize(
    ("data", "answer", "logged"),
    [
        (b"", b"", "no whole headers"),
        (b"GET /health HTTP/1.1\r\nhost: a", b"HTTP/1.1 408", "no whole headers"),
        (b"GET /health HTTP/1.1\r\n\r\nGET /hea", b"HTTP/1.1 200", "no whole headers"),
        (post("/generate", b"text=", length=99), b"HTTP/1.1 408", "the body brought less"),
        (post("/nowhere", b"text=", length=99), b"HTTP/1.1 404", "the body brought less"),
    ],
    ids=["idle", "headers", "second request", "body", "unwanted body"],
)
async def test_a_half_sent_request_is_closed_and_logged(http, caplog, data, answer, logged):
    async with sent(http, data) as client:
        assert (await rest_of(client))[:12] == answer
    await until(lambda: f"Closed 1 connection: {logged}" in caplog.text)
    assert "Traceback" not in caplog.text


async def test_a_body_must_keep_up_a_pace_but_may_take_long(http):
    async def status(step):
        async def body():
            yield b"text="
            for _ in range(30):
                yield b"x" * step
                await asyncio.sleep(0.05)

        kind = {"content-type": "application/x-www-form-urlencoded"}
        return (await http.post("/generate", content=body(), headers=kind)).status_code

    async def trickle():
        async with sent(http, post("/generate", b"", length=MIB)) as client:
            closed = asyncio.create_task(rest_of(client))
            while not (await asyncio.wait([closed], timeout=0.02))[0]:
                with contextlib.suppress(OSError):
                    client.send(b"x")
            return closed.result()[:12]

    assert await asyncio.gather(status(16384), trickle()) == [200, b"HTTP/1.1 408"]


async def test_endless_headers_are_refused(http):
    async with sent(http, b"GET /health HTTP/1.1\r\n") as client:
        await asyncio.sleep(0.05)
        await asyncio.get_running_loop().sock_sendall(client, b"a: " + b"b" * 70_000)
        assert (await rest_of(client)).startswith(b"HTTP/1.1 431")


async def test_a_half_sent_message_closes_its_socket_and_frees_its_room(engine, http):
    async with socket_to(http) as socket:
        socket.transport.write(b"\x82\xff" + (6 * MIB).to_bytes(8) + bytes(100))
        await until(lambda: engine.upload_memory.used == 6 * MIB)
        with pytest.raises(ConnectionClosed, match="1008"):
            await socket.recv()
    assert engine.upload_memory.used == 0


async def test_idle_connections_give_way_when_descriptors_run_short(engine, monkeypatch, caplog):
    monkeypatch.setattr(connections, "HEADER_SECONDS", 10**6)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (40, 40))
    async with client_of(engine) as http, contextlib.AsyncExitStack() as idle:
        working = asyncio.create_task(by_form(http, b"?"))
        await until(lambda: engine.model.sizes)
        clients = [await idle.enter_async_context(sent(http)) for _ in range(60)]
        assert (await http.get("/health")).status_code == 200
        assert [await rest_of(client) for client in clients[:30]] == [b""] * 30
        engine.model.gate.set()
        assert await working == 200
        await until(lambda: "idle at the limit of 30 connections" in caplog.text)


@contextlib.asynccontextmanager
async def unread(http, way, streaming=True, **options):
    fields = {"text": "Hi", "streaming": streaming, "model_kwargs": json.dumps(options)}
    if way == "http":
        async with sent(http, post("/generate", urlencode(fields).encode())):
            yield
    else:
        async with socket_to(http, sock=narrow_socket(http)) as socket:
            socket.transport.pause_reading()
            await socket.send(
                json.dumps(fields) if way == "json" else msgspec.msgpack.encode(fields)
            )
            yield
            socket.transport.abort()


@pytest.mark.parametrize(
    ("way", "streaming", "arrays"),
    [("http", True, 16), ("http", False, 16), ("json", True, 1), ("msgpack", False, 16)],
)
async def test_an_unread_reply_keeps_its_place_until_the_timeout(
    engine, brief_timeout, http, monkeypatch, caplog, way, streaming, arrays
):
    with monkeypatch.context() as patch:
        leave_one_place(engine, patch)
        async with unread(http, way, streaming, arrays=arrays, kib=16384 // arrays):
            await until(lambda: engine.model.sizes)
            await wait_until_idle(engine)
            await asyncio.sleep(0.2)
            assert await small_status(http) == 503
            await until(lambda: "the reply was not read within --timeout" in caplog.text)
            assert await small_status(http) == 200
    assert "Traceback" not in caplog.text


async def test_the_timeout_frees_what_is_unread_and_tells_a_late_reader(engine, brief_timeout):
    call = await engine.submit(request_for("Hi", arrays=4, kib=1024))
    await anext(chunks := call.chunks())
    assert call._run.ended
    assert call._run.unread_bytes() > 3 * MIB
    await until(lambda: not engine._places_taken)
    assert call._run.unread_bytes() == 0
    with pytest.raises(RequestError, match="timed out"):
        await anext(chunks)


async def test_the_largest_of_the_stalled_readers_lose_their_replies(engine, monkeypatch):
    monkeypatch.setattr(delivery, "MAX_STALLED_BYTES", 5 * MIB)
    small, large = [await engine.submit(request_for("Hi", arrays=n, kib=1024)) for n in (3, 4)]
    steady = 0
    async for _ in engine.generate(request_for("Hi", arrays=80, kib=256)):
        steady += 1
        await asyncio.sleep(0.01)
    await until(lambda: engine._places_taken == 1)
    assert (steady, len([chunk async for chunk in small.chunks()])) == (80, 3)
    with pytest.raises(RequestError, match="left unread") as failure:
        await anext(large.chunks())
    assert failure.value.status == 429


@pytest.mark.parametrize(("way", "streaming"), [("http", False), ("msgpack", True)])
async def test_replies_that_wait_in_the_server_are_bounded_too(
    engine, http, monkeypatch, caplog, way, streaming
):
    monkeypatch.setattr(delivery, "MAX_STALLED_BYTES", 8 * MIB)
    async with unread(http, way, streaming, kib=16384):
        await until(lambda: "too much of the replies was left unread" in caplog.text)
        await until(lambda: not engine._places_taken)


@pytest.mark.parametrize("way", ["close", "drop the generator", "drop the call"])
async def test_a_reply_that_was_never_started_is_aborted(engine, way):
    call = await engine.submit(request_for("Hi", gated=True, request_id="mine"))
    assert (await engine.stats()).running == 1
    if way == "close":
        await call.chunks().aclose()
    elif way == "drop the generator":
        call.chunks()
    else:
        del call
    await wait_until_idle(engine)
    assert len(await chunks_of(engine, "Hi", request_id="mine")) == 1


async def test_large_arrays_arrive_whole_though_they_are_encoded_in_slices(http):
    fields = {"text": "Hi", "model_kwargs": '{"arrays": 2, "kib": 2051}'}
    lines = (await http.post("/generate", data=fields)).text.splitlines()
    whole = (await http.post("/generate", data=fields | {"streaming": "false"})).json()
    async with socket_to(http) as socket:
        await socket.send(json.dumps(fields))
        frames = [await socket.recv() for _ in range(2)]
    assert {type(frame) for frame in frames} == {str}
    chunks = [*map(json.loads, lines + frames), *whole["outputs"]["tensor"]]
    expected = np.arange(2051 * 256, dtype="<f4").tobytes()
    assert [base64.b64decode(chunk["data"]) == expected for chunk in chunks] == [True] * 6


async def test_large_text_that_is_not_utf8_closes_the_socket(http):
    async with socket_to(http) as socket:
        await socket.send(b"\xff" + os.urandom(2**17), text=True)
        with pytest.raises(ConnectionClosed, match="1007"):
            await socket.recv()


async def test_messages_that_share_a_deflate_stream_keep_their_order(engine, http):
    noise, sizes = os.urandom(3000), [3000, 3 * MIB, 3000, 90_000, 20 * MIB, 3000]
    engine.model.gate.set()
    async with socket_to(http) as socket:
        for size in sizes:
            await socket.send(message_with((noise * (size // 3000 + 1))[:size]))
        replies = [msgspec.msgpack.decode(await socket.recv()) for _ in range(2 * len(sizes))]
    assert sum("finish" in reply for reply in replies) == len(sizes)
    assert engine.model.sizes == sizes


async def test_a_deflate_bomb_is_refused_without_holding_up_the_event_loop(engine):
    longest = 0
    async with client_of(engine, max_body_mb=100) as http, socket_to(http) as socket:
        await socket.send(bytes(101 * MIB))
        while socket.close_code is None:
            before = time.thread_time()
            await asyncio.sleep(0.001)
            longest = max(longest, time.thread_time() - before)
    assert (socket.close_code, longest < 0.05) == (1009, True)


async def test_a_quiet_socket_keeps_nothing_of_its_last_message(engine, http):
    engine.model.gate.set()
    async with socket_to(http, compression=None) as socket:
        tracemalloc.start()
        try:
            await socket.send(message_with(bytes(6 * MIB)))
            assert b"finish" in await socket.recv() + await socket.recv()
            await until(lambda: tracemalloc.get_traced_memory()[0] < MIB)
        finally:
            tracemalloc.stop()
