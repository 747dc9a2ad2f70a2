"""Runs the engine behind uvicorn."""

import asyncio
import contextlib
import gc
import logging
import os
from collections.abc import Callable, Iterator

import uvicorn

from mstar.errors import StartupError
from mstar.launch import DRAIN_SECONDS, Launch, Shutdown, bind, listen
from mstar.server.app import create_app

log = logging.getLogger(__name__)

# After a worker dies, health checks get this long to see the reason.
_LAST_WORDS_SECONDS = 2


class Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are ours to handle: uvicorn would raise them again, and lose the exit status."""
        yield


async def serve(
    launch: Launch, host: str, port: int, api_key: str, on_ready: Callable[[], None]
) -> int:
    shutdown, max_body_mb = Shutdown(), _max_body_mb()
    if not api_key:
        log.warning("No API key is set: anyone who can reach %s:%d can use the model.", host, port)
    with bind(host, port) as listener:
        async with launch.engine() as engine:
            app = create_app(engine, launch.name, api_key=api_key, max_body_mb=max_body_mb)
            config = uvicorn.Config(
                app,
                lifespan="off",
                log_config=None,
                access_log=False,
                timeout_keep_alive=75,
                timeout_graceful_shutdown=DRAIN_SECONDS,
            )
            server = Server(config)
            listen(listener, config.backlog)
            serving = asyncio.create_task(server.serve([listener]))
            # Later collections then skip the long-lived objects, and so cannot stall streams.
            gc.collect()
            gc.freeze()
            on_ready()
            await shutdown.wait(engine.wait_for_failure())
            failed = engine.health() is not None
            if failed:
                await asyncio.sleep(_LAST_WORDS_SECONDS)
            server.should_exit = True
            await serving
    return int(failed)


def _max_body_mb() -> float:
    text = os.environ.get("MSTAR_MAX_BODY_MB") or "128"
    with contextlib.suppress(ValueError):
        if 0 < float(text) < 2**30:
            return float(text)
    raise StartupError(f"MSTAR_MAX_BODY_MB must be a positive number, not {text!r}")
