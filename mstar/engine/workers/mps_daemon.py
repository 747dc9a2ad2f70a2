"""Runs the MPS daemon for as long as stdin, a socket to the conductor, stays open.

A parent-death signal alone would not do: it misses the server that the daemon starts, and leaves
the folder behind.
"""

import contextlib
import ctypes
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

PROGRAM = "nvidia-cuda-mps-control"
READY = b"ready"
_LIFELINE = 0
_PR_SET_PDEATHSIG = 1
_START_SECONDS = 20
_QUIT_SECONDS = 5


def main() -> None:
    folder = Path(os.environ["CUDA_MPS_PIPE_DIRECTORY"])
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    prctl = ctypes.CDLL(None).prctl
    with contextlib.ExitStack() as cleanup, (folder / "daemon.log").open("wb") as output:
        cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        daemon = subprocess.Popen(
            [PROGRAM, "-f"],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            # In our session, by which the conductor finds it if we are killed.
            process_group=0,
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),  # noqa: PLW1509
        )
        cleanup.callback(_stop, daemon)
        started = _comes_up(daemon)
        last_words = (folder / "daemon.log").read_bytes().strip()[-500:] or b"it does not answer"
        with contextlib.suppress(BrokenPipeError):
            os.write(_LIFELINE, READY if started else last_words)
        while started and daemon.poll() is None and not _conductor_has_gone(within=1):
            pass


def _conductor_has_gone(within: float) -> bool:
    return bool(select.select([_LIFELINE], [], [], within)[0])


def _comes_up(daemon: subprocess.Popen[bytes]) -> bool:
    """A client that finds no daemon runs without MPS and says nothing, so we wait for an answer."""
    deadline = time.monotonic() + _START_SECONDS
    while daemon.poll() is None and time.monotonic() < deadline:
        if _conductor_has_gone(within=0.05):
            break
        if _command("get_default_active_thread_percentage"):
            return True
    return False


def _command(text: str) -> bool:
    try:
        done = subprocess.run(
            [PROGRAM],
            input=f"{text}\n".encode(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=_QUIT_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return False
    return done.returncode == 0


def _stop(daemon: subprocess.Popen[bytes]) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if daemon.poll() is None and not _command("quit"):
        daemon.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        daemon.wait(_QUIT_SECONDS)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(daemon.pid, signal.SIGKILL)
    daemon.wait()


if __name__ == "__main__":
    main()
