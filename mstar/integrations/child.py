"""Runs Dynamo's or Triton's server as a child, for `mstar serve --frontend`."""

import asyncio
import contextlib
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from signal import SIGKILL

import httpx

from mstar.errors import StartupError
from mstar.processes import kill_session, set_parent_death_signal, spawn

_POLL_SECONDS = 0.2
_FAILED_GRACE_SECONDS = 1.5


@contextlib.contextmanager
def child_process(
    command: Sequence[str], environment: Mapping[str, str], grace: float
) -> Iterator[subprocess.Popen[bytes]]:
    """A frontend's server. It gets `grace` seconds to stop when the block ends.

    If this process dies it is killed, or it would hold the port until its clients had left.
    """
    process = spawn(command, environment, preexec_fn=lambda: set_parent_death_signal(SIGKILL))
    try:
        yield process
    finally:
        stop(process, grace)


def stop(process: subprocess.Popen[bytes], grace: float = _FAILED_GRACE_SECONDS) -> None:
    """Ends what it has started too. The default is for when no request can be finished."""
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(grace)
    kill_session(process.pid)
    process.wait()


async def exited(process: subprocess.Popen[bytes]) -> None:
    while process.poll() is None:  # noqa: ASYNC110
        await asyncio.sleep(_POLL_SECONDS)


async def wait_until_serving(
    process: subprocess.Popen[bytes], host: str, port: int, path: str, expected: str = ""
) -> None:
    """Return once a GET of `path` succeeds, with `expected` in the body."""
    local_host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    url = httpx.URL(scheme="http", host=local_host, port=port, path=path)
    async with httpx.AsyncClient(trust_env=False) as client:
        while process.poll() is None:
            with contextlib.suppress(httpx.HTTPError):
                if expected in (await client.get(url)).raise_for_status().text:
                    return
            await asyncio.sleep(_POLL_SECONDS)
    raise StartupError(f"the frontend exited with status {process.returncode}; see above")
