"""Starts `tritonserver` on a repository written for one launch."""

import asyncio
import contextlib
import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from mstar.errors import StartupError
from mstar.integrations.child import child_process, exited, stop, wait_until_serving
from mstar.integrations.triton.install import installed_server
from mstar.integrations.triton.losses import lost_a_stub, lost_a_worker
from mstar.integrations.triton.parameters import STOP_SERVER, parameters_of
from mstar.integrations.triton.repository import model_files, model_name, write_files
from mstar.launch import DRAIN_SECONDS, Launch, Shutdown, bind
from mstar.telemetry.scope import HEADERS
from mstar.telemetry.spans import chosen_exporter

log = logging.getLogger(__name__)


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
    for protocol in ("http", "grpc"):
        command.append(f"--{protocol}-header-forward-pattern=(?i)^({'|'.join(HEADERS)})$")
    for offset, service in enumerate(("http", "grpc", "metrics")):
        bind(host, port + offset).close()
        command += [f"--{service}-address={host}", f"--{service}-port={port + offset}"]
    return command, {**os.environ, **environment, "MSTAR_PYTHON": sys.executable}


async def serve(launch: Launch, host: str, port: int, on_ready: Callable[[], None]) -> int:
    if launch.config.allow_runtime_lora:
        raise StartupError(
            "Triton loads adapters at run time from a repository's multi_lora.json; "
            "write a repository with 'mstar triton init', or remove --allow-runtime-lora"
        )
    shutdown, name = Shutdown(), model_name(launch.name)
    level = logging.getLogger("mstar").getEffectiveLevel()
    parameters = parameters_of(launch) | {STOP_SERVER: "true"}
    with tempfile.TemporaryDirectory(prefix="mstar-triton-") as folder:
        write_files(Path(folder), model_files(name, launch.config, parameters))
        command, environment = server_command(Path(folder), host, port)
        command.append(f"--log-info={str(level <= logging.DEBUG).lower()}")
        command += _trace_flags()
        regions = f"triton_{os.getuid()}_{host.replace(':', '.')}_{port}_"
        command.append(f"--backend-config=python,shm-region-prefix-name={regions}")
        with (
            _swept(regions),
            child_process(command, environment, grace=DRAIN_SECONDS + 10) as server,
        ):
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


def _trace_flags() -> list[str]:
    """The generate routes forward no header, so only Triton's own tracing brings traceparent."""
    if chosen_exporter() != "http/protobuf":
        return []
    base = os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT") or "http://localhost:4318"
    url = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") or f"{base.rstrip('/')}/v1/traces"
    # At this rate, it traces only the requests that come with a context.
    settings = "mode=opentelemetry", "level=TIMESTAMPS", "rate=0", f"opentelemetry,url={url}"
    return [f"--trace-config={setting}" for setting in settings]


@contextlib.contextmanager
def _swept(prefix: str) -> Iterator[None]:
    """A Triton that is killed leaves its shared memory. The port was free, so none is in use."""

    def sweep() -> None:
        for region in Path("/dev/shm").glob(f"{prefix}*"):
            with contextlib.suppress(OSError):
                region.unlink()

    sweep()
    try:
        yield
    finally:
        sweep()
