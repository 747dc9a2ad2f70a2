"""Starting engines and asking them things."""

import asyncio
import contextlib
import time

import pytest

from mstar.engine import Engine, Transport, parse_config
from mstar.protocol import Chunk, GenerateRequest, Message
from tests.support.in_process import InProcessEngine, can_share_a_process
from tests.support.namespace import is_isolated

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def engine_for(
    model,
    weights,
    layout=(),
    timeout=600,
    protocol="SHM",
    telemetry=None,
    role=None,
    processes=False,
    **config,
):
    """`layout` has one entry per rank: "node", "node node" or "node:walk,walk".

    A `protocol` other than SHM is for tests marked with `tests.support.namespace.isolated`.
    The workers are threads where they can be, unless a test of their processes sets `processes`.
    """
    assert (protocol == "SHM" and not role) or is_isolated(), (
        "Mooncake would listen on every interface"
    )
    groups = []
    for rank, entry in enumerate(layout):
        nodes, _, walks = entry.partition(":")
        walk_names = walks.split(",") if walks else None
        groups.append({"node_names": nodes.split(), "ranks": [rank], "graph_walks": walk_names})
    shared = {
        "device": "cpu",
        "node_groups": groups,
        "rank_devices": dict.fromkeys(range(len(layout)), 0),
        "max_concurrent_requests": 32,
    }
    given = {"model": model, "weights": str(weights)} | shared | config
    kind = Engine
    if not (processes or is_isolated()) and can_share_a_process(parse_config(given)):
        # The heartbeat cannot see that a thread in a long step is at work.
        kind, given = InProcessEngine, {"heartbeat_timeout_s": 600} | given
    return kind(
        parse_config(given),
        timeout=timeout,
        transport=Transport(protocol),
        telemetry=telemetry,
        role=role,
    )


def request_for(*parts, raw=None, outputs=None, request_id=None, adapter=None, **options):
    return GenerateRequest(
        messages=[Message("user", list(parts))],
        raw_prompt=raw,
        output_modalities=outputs,
        request_id=request_id,
        adapter=adapter,
        options=options,
    )


async def chunks_of(engine, *parts, **rest):
    return [chunk async for chunk in engine.generate(request_for(*parts, **rest))]


async def reply_to(engine, *parts, **rest):
    return Chunk.join_text(await chunks_of(engine, *parts, **rest))


@contextlib.asynccontextmanager
async def streaming(engine, *parts, **rest):
    """A request that has given its first chunk. Leaving the block aborts it."""
    async with contextlib.aclosing(engine.generate(request_for(*parts, **rest))) as chunks:
        await anext(chunks)
        yield chunks


async def wait_until_idle(engine, seconds=5):
    """Fails unless every request, page and arena block is released in time."""
    deadline = time.monotonic() + seconds
    while True:
        stats = await engine.stats()
        held = [stats.waiting, stats.running, stats.draining]
        for worker in stats.workers.values():
            held += [worker.requests, worker.arena_bytes, *worker.pages_used.values()]
        if not any(held):
            return stats
        assert time.monotonic() < deadline, stats
        await asyncio.sleep(0.02)


def pretend_adapters(engine, monkeypatch, *names):
    """Gives the list of those that requests ask for, and runs them on the base model."""
    used, begin = [], engine._begin

    def note(request, live):
        used.append(request.adapter)
        request.adapter = None
        return begin(request, live)

    monkeypatch.setattr(type(engine), "adapters", property(lambda _: dict.fromkeys(names, "")))
    monkeypatch.setattr(engine, "_begin", note)
    return used
