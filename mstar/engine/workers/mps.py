"""A private CUDA MPS daemon, under which workers on one GPU overlap their kernels.

Run as a script, this file is the keeper, which runs the daemon until the conductor has gone. A
parent-death signal alone would miss the daemon's server and leave the folder behind, as
`test_the_daemon_does_not_outlive_a_killed_conductor` shows.
"""

import asyncio
import contextlib
import logging
import os
import select
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from subprocess import DEVNULL, Popen, SubprocessError, TimeoutExpired, check_output

from mstar.errors import StartupError
from mstar.processes import Sidecar, kill_session, set_parent_death_signal

log = logging.getLogger(__name__)

PROGRAM = "nvidia-cuda-mps-control"
_READY = b"ready"
_START_SECONDS, _QUIT_SECONDS = 20, 5


class Mps:
    def __init__(self, on_death: Callable[[str], None]) -> None:
        self._on_death = on_death
        self._loop = asyncio.get_running_loop()
        self._keeper: Sidecar | None = None

    async def start(self) -> dict[str, str]:
        """Returns the variables that make a process the daemon's client."""
        if not shutil.which(PROGRAM):
            raise StartupError(
                f"'mps: true' needs {PROGRAM}, which comes with NVIDIA's driver; "
                "put it on PATH, or remove the key"
            )
        # Apart from the sockets' folder, which orphaned workers remove while this is still needed.
        folder = self._folder = tempfile.mkdtemp(prefix="mstar-mps-")
        self._keeper = Sidecar(__file__, folder)
        # If we exit, it must live on to clear up.
        self._keeper.kill.detach()
        self._keeper.socket.setblocking(False)
        answer = await self._loop.sock_recv(self._keeper.socket, 4096)
        if answer != _READY:
            reason = answer.decode(errors="replace") or "its keeper exited"
            raise StartupError(f"the MPS daemon did not start ({reason}); remove 'mps: true'")
        self._loop.add_reader(self._keeper.socket, self._report_death, self._keeper)
        log.info("Started an MPS daemon in %s", folder)
        return _client_variables(folder) | _renumbered_devices()

    async def stop(self) -> None:
        """Call this once the clients have exited, since the daemon waits for them."""
        if keeper := self._keeper:
            self._loop.remove_reader(keeper.socket)
            keeper.process.terminate()
            await asyncio.to_thread(keeper.process.wait)
            self._clear_up(keeper)

    def _clear_up(self, keeper: Sidecar) -> None:
        """The keeper does this itself, unless it is killed."""
        self._keeper = None
        kill_session(keeper.process.pid)
        keeper.process.wait()
        keeper.socket.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _report_death(self, keeper: Sidecar) -> None:
        self._loop.remove_reader(keeper.socket)
        self._clear_up(keeper)
        self._on_death("the MPS daemon exited")


def _client_variables(folder: str) -> dict[str, str]:
    return {"CUDA_MPS_PIPE_DIRECTORY": folder, "CUDA_MPS_LOG_DIRECTORY": folder}


def _renumbered_devices() -> dict[str, str]:
    """A client sees only the daemon's GPUs, numbered from 0."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    if not all(entry.strip().isdigit() for entry in visible):
        return {}
    return {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(len(visible))))}


def _keep_daemon(folder: str) -> None:
    os.environ.update(_client_variables(folder))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with (log_path := Path(folder, "daemon.log")).open("wb") as output:
        daemon = Popen(
            [PROGRAM, "-f"],
            stdin=DEVNULL,
            stdout=output,
            stderr=output,
            preexec_fn=lambda: set_parent_death_signal(signal.SIGTERM),  # noqa: PLW1509
        )
    try:
        deadline = time.monotonic() + _START_SECONDS
        # A client that finds no daemon runs without MPS and says nothing, so we wait for an answer.
        while not _command("get_default_active_thread_percentage"):
            if not _both_live(daemon, 0.05) or time.monotonic() > deadline:
                os.write(0, log_path.read_bytes().strip()[-500:] or b"it does not answer")
                return
        os.write(0, _READY)
        while _both_live(daemon, 1):
            pass
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if daemon.poll() is None and not _command("quit"):
            daemon.terminate()
        with contextlib.suppress(TimeoutExpired):
            daemon.wait(_QUIT_SECONDS)
        shutil.rmtree(folder, ignore_errors=True)
        kill_session(os.getpid())


def _both_live(daemon: Popen[bytes], seconds: float) -> bool:
    """The daemon and the conductor, after that long."""
    return not select.select([0], [], [], seconds)[0] and daemon.poll() is None


def _command(text: str) -> bool:
    with contextlib.suppress(SubprocessError):
        check_output([PROGRAM], input=f"{text}\n".encode(), stderr=DEVNULL, timeout=_QUIT_SECONDS)
        return True
    return False


if __name__ == "__main__":
    _keep_daemon(sys.argv[1])
