"""`mstar serve` with any frontend, and what the soak can observe of it."""

import asyncio
import contextlib
import json
import os
import time
from dataclasses import dataclass
from pathlib import Path

import httpx
import yaml

from tests.support.servers import MSTAR, Running, running

ROOT = Path(__file__).parents[2]
FRONTENDS = ("standalone", "dynamo", "triton")
MODEL = "soaked"


async def until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not (result := condition()) and time.monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(0.05)
    return result


@dataclass(kw_only=True)
class Server(Running):
    frontend: str
    folder: Path

    @property
    def uploads(self):
        return list(self.folder.glob("uploads/*"))

    def client(self):
        limits = httpx.Limits(max_connections=None)
        return httpx.AsyncClient(
            base_url=self.url, verify=False, trust_env=False, timeout=300, limits=limits
        )

    async def probe(self, question=b"stats\n"):
        """Any other question gets an empty answer, as soon as the engine's loop is free."""
        reader, writer = await asyncio.open_unix_connection(self.folder / "probe")
        with contextlib.closing(writer):
            writer.write(question)
            return json.loads(await reader.read() or "null")

    async def leftovers(self, seconds):
        """None once the engine holds nothing, or else its statistics after those seconds."""
        deadline = time.monotonic() + seconds
        while True:
            stats = await self.probe()
            held = [count for name, count in stats.items() if name != "workers"]
            for worker in stats["workers"]:
                held += [worker["requests"], worker["arena_bytes"]]
                held += [*worker["pages_used"].values(), *worker["host_pages_used"].values()]
            if not any(held) or time.monotonic() > deadline:
                return stats if any(held) else None
            await asyncio.sleep(0.1)

    def ranks(self):
        return sorted(self.workers(), key=lambda worker: worker.cmdline()[-2])

    def own_processes(self):
        """Those that run mstar's code and serve requests, by name."""
        family = self.family()
        stubs = [process for process in family if process.name().startswith("triton_python")]
        named = {"server": family[0]} | {f"stub {n}": stub for n, stub in enumerate(stubs)}
        return named | {f"worker {rank}": worker for rank, worker in enumerate(self.ranks())}

    def tracebacks(self):
        log = self.log()
        return log[log.find("Traceback") :][:3000] if "Traceback" in log else ""


@contextlib.asynccontextmanager
async def serving(frontend, config, folder, port, seconds, variables=(), prefix=()):
    """`seconds` is its `--timeout`, and `prefix` goes before the command."""
    config = {"weights": "tiny", "device": "cpu"} | config
    config["model"] = f"tests.soak.probe:{config['model']}"
    (path := folder / "config.yaml").write_text(yaml.safe_dump(config))
    command = [*prefix, *MSTAR, "serve", "--config", path, "--frontend", frontend]
    command += ["--host", "127.0.0.1", "--port", port, "--served-model-name", MODEL]
    command += ["--timeout", seconds, "--api-key", ""]
    command += ["--upload-dir", folder / "uploads"] * (frontend == "standalone")
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "MSTAR_SOAK_PROBE": str(folder / "probe")}
    # TF32 would let the choice of a kernel change the answer.
    environment |= {"NVIDIA_TF32_OVERRIDE": "0", "OMP_NUM_THREADS": "1"} | dict(variables)
    with running(list(map(str, command)), port, environment) as started:
        server = Server(**vars(started), frontend=frontend, folder=folder)
        try:
            await asyncio.to_thread(server.wait_for, lambda: "is ready at" in server.log())
            yield server
        except BaseException:
            print(f"The server's log ends:\n{server.log()[-2000:]}", flush=True)
            server.process.kill()
            raise
        # Waiting for it on this thread would stall the other scenes' clients.
        server.process.terminate()
        await until(lambda: server.process.poll() is not None, 10)
        assert not server.tracebacks(), f"it logged {server.tracebacks()}"
