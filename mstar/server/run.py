"""Runs the engine behind uvicorn."""

import asyncio
import atexit
import contextlib
import gc
import logging
import os
import socket
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import uvicorn

from mstar.engine import Engine
from mstar.errors import StartupError
from mstar.launch import DRAIN_SECONDS, Launch, Shutdown, bind, listen
from mstar.server.app import create_app
from mstar.server.connections import KEEP_ALIVE_SECONDS, HttpProtocol, Sweeper
from mstar.server.socket_protocol import SocketProtocol

log = logging.getLogger(__name__)

# After a worker dies, health checks get this long to see the reason.
_FAILURE_GRACE_SECONDS = 2


class Server(uvicorn.Server):
    def __init__(self, engine: Engine, name: str, max_body_mb: float = 128, **options: Any) -> None:
        """`options` are those of `create_app`."""
        app = create_app(engine, name, max_body_mb=max_body_mb, **options)
        self._engine, self._socket_work = engine, app.state.socket_work
        config = uvicorn.Config(
            app,
            lifespan="off",
            log_config=None,
            access_log=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=DRAIN_SECONDS,
            http=HttpProtocol,
            ws=SocketProtocol,
            ws_max_size=int(max_body_mb * 2**20),
            ws_per_message_deflate=engine.config.ws_per_message_deflate,
        )
        super().__init__(config)
        self._sweeper = app.state.sweeper = Sweeper(self.server_state.connections, engine.timeout)

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        sweeping = asyncio.create_task(self._sweeper.run())
        try:
            await super().serve(sockets)
        finally:
            sweeping.cancel()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # With a dead engine, a client that neither sends nor reads must not delay the restart.
        seconds = 0 if self._engine.health() else DRAIN_SECONDS
        deadline = time.monotonic() + seconds
        for server in self.servers:
            server.close()
        await self._socket_work.finish(seconds)
        self.config.timeout_graceful_shutdown = max(1, round(deadline - time.monotonic()))
        await super().shutdown(sockets)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are ours to handle: uvicorn would raise them again, and lose the exit status."""
        yield


async def serve(
    launch: Launch,
    host: str,
    port: int,
    api_key: str,
    upload_dir: Path,
    allowed_origins: Sequence[str],
    on_ready: Callable[[], None],
) -> int:
    shutdown, max_body_mb = Shutdown(), _max_body_mb()
    _check_upload_dir(upload_dir)
    if not api_key:
        log.warning("No API key is set: anyone who can reach %s:%d can use the model.", host, port)
        if launch.config.allow_runtime_lora:
            log.warning("They can also load and unload adapters, from any folder of this machine.")
    options = {"api_key": api_key, "upload_dir": upload_dir, "allowed_origins": allowed_origins}
    with bind(host, port) as listener:
        async with launch.engine() as engine:
            server = Server(engine, launch.name, max_body_mb, **options)
            listen(listener, server.config.backlog)
            serving = asyncio.create_task(server.serve([listener]))
            # Later collections then skip the long-lived objects, and so cannot stall streams.
            gc.collect()
            gc.freeze()
            # Native libraries report what is still frozen at exit as leaked.
            atexit.register(gc.unfreeze)
            on_ready()
            await shutdown.wait(engine.wait_for_failure())
            failed = engine.health() is not None
            if failed:
                await asyncio.sleep(_FAILURE_GRACE_SECONDS)
            server.should_exit = True
            await serving
    return int(failed)


def _max_body_mb() -> float:
    text = os.environ.get("MSTAR_MAX_BODY_MB") or "128"
    with contextlib.suppress(ValueError):
        if 0 < float(text) < 2**30:
            return float(text)
    raise StartupError(f"MSTAR_MAX_BODY_MB must be a positive number, not {text!r}")


def _check_upload_dir(folder: Path) -> None:
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise StartupError(
            f"cannot keep uploads in {folder}: {error.strerror}; choose another --upload-dir"
        ) from None
