"""Lets the soak ask an engine what it holds, in whichever process a frontend runs it.

A config names its family as "tests.soak.probe:llama". The engine then answers each connection
to the Unix socket that MSTAR_SOAK_PROBE names with its statistics.
"""

import asyncio
import contextlib
import os

import msgspec

from mstar.engine import Engine
from mstar.errors import RequestError
from mstar.registry import find_family

_TOYS = {"echo": "tests.toys.listener:Echo", "speaker": "tests.toys.speaker:Speaker"}
_warm_up = Engine._warm_up


def __getattr__(name):
    if name.startswith("_"):
        raise AttributeError(name)
    return find_family(_TOYS.get(name, name))


async def _listen_and_warm_up(engine):
    async def answer(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(RequestError):
            if await reader.readline() == b"stats\n":
                held = await engine.stats()
                workers = [msgspec.structs.asdict(worker) for worker in held.workers.values()]
                # Places in the queue, which unread replies also take.
                extra = {"open": engine._places_taken, "workers": workers}
                writer.write(msgspec.json.encode(vars(held) | extra))

    server = await asyncio.start_unix_server(answer, os.environ["MSTAR_SOAK_PROBE"])
    engine._cleanup.callback(server.close)
    await _warm_up(engine)


Engine._warm_up = _listen_and_warm_up
