"""Scenes in which one client asks too much, and the others must not suffer for it."""

import asyncio
import contextlib
import json
import resource
import socket
import statistics
import time
from pathlib import Path

import httpx
import pytest
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus

from tests.soak import recordings
from tests.soak.client import chat_content
from tests.soak.load import Impossible, Load, answer, meanwhile, seconds_of, status_of
from tests.soak.scenes import Question
from tests.soak.server import FRONTENDS, MODEL, until
from tests.support.samples import b64
from tests.support.tools import closed

LOADS = {}
MOST_SLOWDOWN = 3
_MIB = 2**20
_LLAMA = {"model": "llama"}
_WHISPER = {"model": "whisper", "max_seq_len": 48}
_BRIEF = {"max_output_tokens": 8, "ignore_eos": True}


def load(*frontends, alone=False):
    def register(play):
        LOADS[play.__name__] = Load(play.__name__, frontends or FRONTENDS, play, alone)

    return register


def _rss(processes):
    return sum(process.memory_info().rss for process in processes.values()) // _MIB


async def _until_open(server, count):
    while (await server.probe())["open"] < count:  # noqa: ASYNC110
        await asyncio.sleep(0.05)


@load()
async def timeout(trial):
    async with trial.serving((await trial.long_llama())[0], timeout=3) as server:
        await answer(server, **_BRIEF)
        endless = (status_of(answer(server, streams=s, ignore_eos=True)) for s in (False, True))
        async with meanwhile(endless) as late:
            statuses, end = [], time.monotonic() + 5
            while time.monotonic() < end:
                statuses.append(await status_of(answer(server, **_BRIEF)))
            assert 200 not in await asyncio.gather(*late)
        assert set(statuses) == {200}, statuses
        assert not await server.leftovers(2)
    return f"2 requests timed out, and none of {len(statuses)} others failed"


@load(alone=True)
async def uploads(trial):
    """Ten of the largest that the standalone server takes, or as many bytes as the others carry."""
    is_own = trial.frontend == "standalone"
    count, large = (10, recordings.large_wav(400)) if is_own else (48, recordings.large_wav(24))
    if trial.frontend == "triton":
        route, body = f"/v2/models/{MODEL}/generate", {"audio": b64(large)}
    elif trial.frontend == "dynamo":
        content = chat_content(Question("large", "", {}, [("audio", large)]))
        route = "/v1/chat/completions"
        body = {"model": MODEL, "messages": [{"role": "user", "content": content}]}
    (path := trial.folder / "large").write_bytes(large if is_own else json.dumps(body).encode())

    async def parts(file):
        while part := file.read(_MIB):
            yield part

    async def send(number):
        # Dynamo's runtime would take a burst into the worker's memory before mstar saw any of it.
        await asyncio.sleep(0.25 * number * (trial.frontend == "dynamo"))
        with path.open("rb") as file:
            if is_own:
                reply = await http.post("/v1/audio/transcriptions", files={"file": file})
            else:
                headers = {"Content-Type": "application/json"}
                headers["Content-Length"] = str(path.stat().st_size)
                reply = await http.post(route, content=parts(file), headers=headers)
        # Triton gives every error as a 400.
        return 503 if "upload_memory_mb" in reply.text else reply.status_code

    config = _WHISPER | {"max_concurrent_requests": 2}
    async with trial.serving(config) as server, server.client() as http:
        await answer(server, "", [("audio", recordings.clip())])
        peak = before = _rss(processes := server.own_processes())
        # A stopped worker makes them pile up, as a real model would.
        [worker] = server.workers()
        worker.suspend()
        asyncio.get_running_loop().call_later(12, worker.resume)
        async with meanwhile(map(send, range(count))) as sent:
            while (await asyncio.wait(sent, timeout=0.05))[1]:
                peak = max(peak, _rss(processes))
            statuses = [task.result() for task in sent]
        measured = f"RSS rose from {before} to {peak} MiB; {statuses.count(200)} of {count} served"
        assert 200 in statuses
        assert set(statuses) <= {200, 503}, statuses
        # The default upload_memory_mb, and room to decode.
        assert peak - before < 1024 + 256, measured
        assert await until(lambda: not server.uploads, 2)
    return measured


@load(alone=True)
async def long_recordings(trial):
    short, long = ([("audio", data)] for data in (recordings.clip(), recordings.long_mp3(45)))

    async def times(seconds):
        found, end = [], time.monotonic() + seconds
        while time.monotonic() < end:
            found.append(await seconds_of(answer(server, "", short)))
        return found

    async with trial.serving(_WHISPER) as server:
        await answer(server, "", short)
        alone = statistics.mean(await times(1.5))
        async with meanwhile(answer(server, "", long) for _ in range(8)) as others:
            await _until_open(server, 8)
            beside = await times(10)
            assert not any(task.exception() for task in others if task.done())
            assert not all(task.done() for task in others), "the load ended too soon"
        mean = statistics.mean(beside)
        measured = f"a clip took {alone:.3f} s alone, and {mean:.3f} s (at most {max(beside):.2f})"
        assert mean < MOST_SLOWDOWN * alone, measured
    return measured


def _shaped(schema):
    shape = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
    return {"response_format": shape, "max_output_tokens": 8}


@load(alone=True)
async def schemas(trial):
    async def chat(name):
        """Every third turn brings a cheap schema that the server has not seen."""
        for turn in range(21):
            cheap = _shaped(closed(**{f"{name}{turn}": {"type": "string", "minLength": 30}}))
            options = (_BRIEF if turn % 3 else cheap) | {"max_output_tokens": 24}
            await answer(server, name + " Tell me more about that red bird." * turn, **options)

    # The first kind compiles within the limit, and the second does not.
    factors = [first + 2 * n for n in range(30) for first in (30_001, 1_000_003)]
    costly = [_shaped(closed(n={"type": "integer", "multipleOf": n})) for n in factors]
    async with trial.serving(_LLAMA) as server:
        await chat("warm")
        alone = await seconds_of(chat("alone"))
        async with meanwhile(status_of(answer(server, **shape)) for shape in costly) as others:
            await _until_open(server, 50)
            first = await seconds_of(chat("first"))
            # By now the workers get those that have passed.
            while [task.result() for task in others if task.done()].count(200) < 2:
                await asyncio.wait(others, timeout=0.1)
            later = await seconds_of(chat("later"))
            assert {task.result() for task in others if task.done()} <= {200, 400}
            assert not all(task.done() for task in others), "the load ended too soon"
        measured = f"21 turns took {alone:.2f} s alone, then {first:.2f} s and {later:.2f} s"
        assert max(first, later) < MOST_SLOWDOWN * alone, measured
    return measured


def _is_open(link):
    try:
        while link.recv(4096, socket.MSG_DONTWAIT):
            pass
    except BlockingIOError:
        return True
    except ConnectionError:
        pass
    return False


@load()
async def connections(trial):
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if most < 4096:
        raise Impossible(f"a process may have only {most} descriptors")
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    routes = {"standalone": "/v1/completions", "dynamo": "/v1/completions"}
    route = routes.get(trial.frontend, f"/v2/models/{MODEL}/generate")
    head = (
        f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n".encode()
    )
    beginnings = (b"", head, head + b"Content-Length: 100\r\n\r\n{")
    health = "/v2/health/ready" if trial.frontend == "triton" else "/health"
    async with trial.serving(_LLAMA, prefix=("prlimit", "--nofile=1024:")) as server:
        with contextlib.ExitStack() as stack:
            links = []
            for number in range(1100):
                links.append(
                    stack.enter_context(socket.create_connection((server.host, server.port)))
                )
                links[-1].sendall(beginnings[number % 3])
            async with server.client() as http, asyncio.timeout(5):
                assert (await http.get(health)).is_success
                await answer(server, **_BRIEF)
            if trial.frontend != "standalone":
                return "it serves beside 1,100 stalled connections"
            closing = await seconds_of(until(lambda: not any(map(_is_open, links)), 40))
            assert not any(map(_is_open, links))
        assert "connections" in server.log()
    return f"it serves beside 1,100 stalled connections, and closes them in {closing:.0f} s"


@load(alone=True)
async def choices(trial):
    options = {"n": 128, "max_tokens": 48, "temperature": 1, "ignore_eos": True}
    if trial.frontend == "triton":
        path, body = f"/v2/models/{MODEL}/generate", {"text_input": "Hi", "return_logprobs": True}
        body |= options | {"logprobs": 20}
    else:
        path, body = "/v1/chat/completions", {"model": MODEL, "logprobs": True, "top_logprobs": 20}
        body |= options | {"messages": [{"role": "user", "content": "Hi"}]}

    async def drain():
        async with http.stream("POST", path, json=body) as reply:
            assert reply.is_success, await reply.aread()
            return sum([len(part) async for part in reply.aiter_raw()])

    async with trial.serving(_LLAMA) as server, server.client() as http:
        await answer(server, **_BRIEF)
        waits, own_health = [], trial.frontend == "standalone"
        async with meanwhile([drain()]) as [large]:
            while (await asyncio.wait([large], timeout=0.02))[1]:
                # The other frontends answer for their health without asking our event loop.
                probe = http.get("/health") if own_health else server.probe(b"\n")
                waits.append(await seconds_of(probe))
            size = large.result() / _MIB
        measured = f"beside a reply of {size:.0f} MiB, a probe took at most {max(waits):.3f} s"
        assert max(waits) < 0.2, measured
    return measured


@load("standalone", "dynamo")
async def unread_streams(trial):
    """Triton takes a whole reply off our hands, however slowly its client reads."""
    # Nearly 20 MiB of sound, which is ready in a second.
    body = {"model": MODEL, "input": "Abcdefghi. " * 370, "response_format": "pcm"}
    body |= {"at_once": True} | ({"stream": True} if trial.frontend == "standalone" else {})
    config = {"model": "speaker", "max_concurrent_requests": 2, "max_queued_requests": 2}

    async def say_hello():
        return (await http.post("/v1/audio/speech", json=body | {"input": "Hi."})).status_code

    async with trial.serving(config, timeout=6) as server, server.client() as http:
        assert await say_hello() == 200
        before, began = _rss(processes := server.own_processes()), time.monotonic()
        async with contextlib.AsyncExitStack() as stack:
            streams = [http.stream("POST", "/v1/audio/speech", json=body) for _ in range(4)]
            replies = [await stack.enter_async_context(stream) for stream in streams]
            for reply in replies:
                assert reply.is_success, await reply.aread()
            await asyncio.sleep(began + 4.5 - time.monotonic())
            assert await say_hello() == 503, "unread streams left the queue"
            held = _rss(processes) - before
            assert not await server.leftovers(5), "unread streams outlasted the timeout"
            assert await say_hello() == 200
            for reply in replies:
                with pytest.raises(httpx.TransportError):
                    await reply.aread()
    return f"4 streams held their places and {held} MiB until the timeout"


@contextlib.contextmanager
def _memory_cgroup(name, limit):
    """A new one inside this process's own, so that every limit on that still holds."""
    paths = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().split())
    mount, file = ("memory", "memory.limit_in_bytes") if "memory" in paths else ("", "memory.max")
    folder = Path("/sys/fs/cgroup", mount, paths[mount].lstrip("/"), name)
    with contextlib.ExitStack() as cleanup:
        try:
            folder.mkdir()
            cleanup.callback(folder.rmdir)
            with (folder / file).open("r+") as setting:
                setting.write(str(limit))
        except OSError as error:
            raise Impossible(f"it cannot make a memory cgroup: {error}") from None
        yield folder


@load("standalone")
async def memory_limit(trial):
    (config, sizes), limit = await trial.long_llama(), 1024
    head = sizes.get("head_dim") or sizes["hidden_size"] // sizes["num_attention_heads"]
    token_bytes = 2 * 4 * sizes["num_hidden_layers"] * sizes["num_key_value_heads"] * head
    config |= {"dtype": "float32", "resources": {"kv_cache": {"page_size": 16}}}
    with _memory_cgroup(trial.folder.name, limit * _MIB) as cgroup:
        enter = ("sh", "-c", 'echo $$ > "$0" && exec "$@"', cgroup / "cgroup.procs")
        async with trial.serving(config, prefix=enter) as server:
            await answer(server, **_BRIEF)
            [worker] = (await server.probe())["workers"]
    cache = worker["pages_total"]["kv_cache"] * 16 * token_bytes / _MIB
    measured = f"the cache takes {cache:.0f} of {limit} MiB"
    assert limit / 8 < cache <= limit / 4, measured
    return measured


@load("standalone")
async def foreign_origins(trial):
    async def statuses(origin):
        # A form, which a browser sends without asking first.
        form = {"text": "Hi", "model_kwargs": '{"max_output_tokens": 1}'}
        posted = await http.post("/generate", data=form, headers={"Origin": origin})
        try:
            async with connect(
                f"ws://{server.host}:{server.port}/generate/ws", origin=origin, proxy=None
            ):
                return posted.status_code, 101
        except InvalidStatus as refusal:
            return posted.status_code, refusal.response.status_code

    async with trial.serving(_LLAMA) as server, server.client() as http:
        assert await statuses("https://elsewhere.example") == (403, 403)
        assert await statuses(server.url) == (200, 101)
    return "another site's form and WebSocket get 403"
