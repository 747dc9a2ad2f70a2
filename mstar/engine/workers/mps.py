"""A private CUDA MPS daemon, under which workers on one GPU overlap their kernels."""

import asyncio
import logging
import os
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Callable

from mstar.engine.workers.mps_daemon import PROGRAM, READY
from mstar.engine.workers.supervisor import child_environment, python_module
from mstar.errors import StartupError
from mstar.processes import kill_session

log = logging.getLogger(__name__)


class Mps:
    """A keeper process owns the daemon, and ends it when its socket to us closes."""

    def __init__(self, on_death: Callable[[str], None]) -> None:
        self._on_death = on_death
        self._loop = asyncio.get_running_loop()
        self._keeper: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._folder: str | None = None

    async def start(self) -> dict[str, str]:
        """Returns the variables that make a process the daemon's client."""
        if not shutil.which(PROGRAM):
            raise StartupError(
                f"'mps: true' needs {PROGRAM}, which comes with NVIDIA's driver; "
                "put it on PATH, or remove the key"
            )
        # Apart from the sockets' folder, which orphaned workers remove while this is still needed.
        folder = self._folder = tempfile.mkdtemp(prefix="mstar-mps-")
        variables = {"CUDA_MPS_PIPE_DIRECTORY": folder, "CUDA_MPS_LOG_DIRECTORY": folder}
        lifeline = self._spawn_keeper(variables)
        answer = await self._loop.sock_recv(lifeline, 4096)
        if answer != READY:
            reason = answer.decode(errors="replace") or "its keeper exited"
            raise StartupError(f"the MPS daemon did not start ({reason}); remove 'mps: true'")
        self._loop.add_reader(lifeline, self._report_death, lifeline)
        log.info("Started an MPS daemon in %s", folder)
        return variables | _renumbered_devices()

    async def stop(self) -> None:
        """Call this once the clients have exited, since the daemon waits for them."""
        if self._keeper:
            (process, lifeline), self._keeper = self._keeper, None
            self._loop.remove_reader(lifeline)
            lifeline.shutdown(socket.SHUT_RDWR)
            lifeline.close()
            await asyncio.to_thread(process.wait)
            self._clear_up(process)

    def _clear_up(self, keeper: subprocess.Popen[bytes]) -> None:
        """The keeper does this itself, unless it is killed."""
        if folder := self._folder:
            self._folder = None
            kill_session(keeper.pid)
            shutil.rmtree(folder, ignore_errors=True)

    def _spawn_keeper(self, variables: dict[str, str]) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                python_module("mstar.engine.workers.mps_daemon"),
                stdin=theirs.fileno(),
                env=child_environment() | variables,
                start_new_session=True,
            )
        ours.setblocking(False)
        self._keeper = process, ours
        return ours

    def _report_death(self, lifeline: socket.socket) -> None:
        self._loop.remove_reader(lifeline)
        if self._keeper:
            self._clear_up(self._keeper[0])
        self._on_death("the MPS daemon exited")


def _renumbered_devices() -> dict[str, str]:
    """A client sees only the daemon's GPUs, numbered from 0."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    if not all(entry.strip().isdigit() for entry in visible):
        return {}
    return {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(len(visible))))}
