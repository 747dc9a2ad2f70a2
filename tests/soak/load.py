"""What the scenes of tests.soak.loads have in common."""

import asyncio
import contextlib
import json
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tests.soak.client import Manner, Refused, ask
from tests.soak.frontends import through
from tests.soak.scenes import Question
from tests.soak.server import serving
from tests.support.servers import free_port

_MOST_SECONDS = 240
# In another process, since this one leaves torch alone.
_WRITE_LLAMA = """
import pathlib, sys
from mstar.graph import Checkpoint
from mstar.registry import find_family
find_family("llama").write_configs(Checkpoint(pathlib.Path(sys.argv[1])), tiny=True)
"""


class Impossible(Exception):
    """This machine does not let the scene be set up."""


@dataclass
class Load:
    name: str
    frontends: tuple
    # Takes a `Trial`. It returns what it measured, in words, and asserts what must hold.
    play: Callable
    alone: bool


@dataclass
class Trial:
    frontend: str
    folder: Path

    def serving(self, config, timeout=600, **rest):
        return serving(self.frontend, config, self.folder, free_port(), timeout, **rest)

    async def long_llama(self):
        """The config of a tiny Llama whose replies can outlast any scene, and its own sizes."""
        (folder := self.folder / "llama").mkdir()
        await asyncio.to_thread(subprocess.check_call, [sys.executable, "-c", _WRITE_LLAMA, folder])
        path = folder / "config.json"
        sizes = json.loads(path.read_text()) | {"max_position_embeddings": 2**17}
        path.write_text(json.dumps(sizes))
        return {"model": "llama", "weights": f"random:{folder}"}, sizes


async def answer(server, text="Hello", files=(), streams=False, **options):
    """By chat, or what stands for it behind the server's frontend."""
    question = Question("load", text, options, list(files), ways=("chat",))
    question = through(server.frontend, question)
    return await ask(server.port, question, Manner(question.ways[0], streams))


async def status_of(asking):
    try:
        await asking
    except Refused as refusal:
        return refusal.status
    return 200


async def seconds_of(work):
    began = time.monotonic()
    await work
    return time.monotonic() - began


@contextlib.asynccontextmanager
async def meanwhile(works):
    """Their tasks, which end with the block."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def faults_of_load(load, frontend):
    """None if it could not be run."""
    began, faults = time.monotonic(), []
    # Gigabytes of uploads would measure the disk. Files here count in no process's RSS.
    parent = "/dev/shm" if shutil.disk_usage("/dev/shm").free > 16 << 30 else None
    with tempfile.TemporaryDirectory(prefix="soak-", dir=parent) as folder:
        try:
            async with asyncio.timeout(_MOST_SECONDS):
                measured = await load.play(Trial(frontend, Path(folder)))
        except Impossible as reason:
            measured, faults = f"not run: {reason}", None
        except Exception:
            measured, faults = "failed", [f"{load.name}: {traceback.format_exc()[-1500:]}"]
    print(f"{time.monotonic() - began:6.1f} s  {frontend} {load.name}: {measured}", flush=True)
    return faults
