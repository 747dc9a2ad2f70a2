"""Starts `tritonserver` on a repository written for one launch, and watches its processes."""

import asyncio
import contextlib
import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from mstar.errors import StartupError
from mstar.integrations.child import child_process, exited, stop, wait_until_serving
from mstar.integrations.triton.install import installed_server
from mstar.integrations.triton.parameters import STOP_SERVER, parameters_of
from mstar.integrations.triton.repository import model_files, model_name, write_files
from mstar.launch import DRAIN_SECONDS, Launch, Shutdown, bind
from mstar.processes import arguments_of, children_of, look_up

log = logging.getLogger(__name__)

# The Python backend's processes: one for the streaming model, and one for the unary.
_STUBS = 2
_POLL_SECONDS = 0.2


def server_command(repository: Path, host: str, port: int) -> tuple[list[str], dict[str, str]]:
    """The command and its environment. gRPC and metrics take the two ports after HTTP's."""
    environment: dict[str, str]
    if path := shutil.which("tritonserver"):
        command, environment = [path], {}
    elif installed := installed_server():
        command, environment = installed
    else:
        raise StartupError("tritonserver is not installed; run 'mstar install triton'")
    command += [f"--model-repository={repository}", f"--exit-timeout-secs={DRAIN_SECONDS}"]
    # Completing a config would import mstar in one more process, to find nothing missing.
    command.append("--disable-auto-complete-config")
    for offset, service in enumerate(("http", "grpc", "metrics")):
        bind(host, port + offset).close()
        command += [f"--{service}-address={host}", f"--{service}-port={port + offset}"]
    return command, {**os.environ, **environment, "MSTAR_PYTHON": sys.executable}


async def serve(launch: Launch, host: str, port: int, on_ready: Callable[[], None]) -> int:
    shutdown, name = Shutdown(), model_name(launch.name)
    level = logging.getLogger("mstar").getEffectiveLevel()
    parameters = parameters_of(launch) | {STOP_SERVER: "true"}
    with tempfile.TemporaryDirectory(prefix="mstar-triton-") as folder:
        write_files(Path(folder), model_files(name, launch.config, parameters))
        command, environment = server_command(Path(folder), host, port)
        command.append(f"--log-info={str(level <= logging.DEBUG).lower()}")
        regions = f"triton_{os.getuid()}_{host.replace(':', '.')}_{port}_"
        command.append(f"--backend-config=python,shm-region-prefix-name={regions}")
        _sweep(regions)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(_sweep, regions)
            server = cleanup.enter_context(child_process(command, environment, DRAIN_SECONDS + 10))
            lost = asyncio.ensure_future(lost_a_stub(server.pid))
            path = f"/v2/models/{name}/ready"
            ready = asyncio.ensure_future(wait_until_serving(server, host, port, path))
            await asyncio.wait((lost, ready), return_when=asyncio.FIRST_COMPLETED)
            if not ready.done():
                ready.cancel()
                stop(server)
                raise StartupError("one of Triton's Python processes exited; see above")
            ready.result()
            on_ready()
            if await shutdown.wait(exited(server), lost, lost_a_worker(server.pid)):
                return 0
            log.error("Triton, one of its Python processes or a worker has exited")
            # Left to itself, it would wait for idle clients to close their connections.
            stop(server)
            return 1


async def lost_a_stub(server: int) -> None:
    """Triton would outlive a stub or a worker, still reporting good health."""
    stubs: set[int] = set()
    while all(map(look_up, stubs)):
        if len(stubs) < _STUBS:
            # Triton also runs the stub's program for a moment with no model, to see that it can.
            stubs |= _running(b"/model.py", children_of({server}))
        await asyncio.sleep(_POLL_SECONDS)


async def lost_a_worker(server: int) -> None:
    """For a server that is ready. An engine that fails in any way ends all of its workers."""
    workers = _running(b"mstar.worker", children_of(children_of({server})))
    while workers and all(map(look_up, workers)):  # noqa: ASYNC110
        await asyncio.sleep(_POLL_SECONDS)


def _running(ending: bytes, pids: set[int]) -> set[int]:
    return {pid for pid in pids if any(word.endswith(ending) for word in arguments_of(pid))}


def _sweep(prefix: str) -> None:
    """A Triton that is killed leaves its shared memory. The port was free, so none is in use."""
    for region in Path("/dev/shm").glob(f"{prefix}*"):
        with contextlib.suppress(OSError):
            region.unlink()
