"""`python -m mstar.worker SPEC LIFELINE`, as the supervisor starts it."""

import contextlib
import ctypes
import fcntl
import gc
import os
import shutil
import signal
import sys
import threading
from pathlib import Path

from mstar.processes import kill_session, set_parent_death_signal, wait_until_readable


def _exit_with_parent(lifeline: int, folder: Path) -> None:
    # This returns only when the conductor's end closes, however that process died. A read would
    # too, but Linux raises no signal for a socket on which a read is waiting.
    wait_until_readable(lifeline)
    shutil.rmtree(folder, ignore_errors=True)
    # No kernel compiler may outlive us either.
    kill_session(os.getpid())


def _exit_even_if_stuck(lifeline: int) -> None:
    """The thread above cannot run while we are stopped, or while native code holds the GIL."""
    libc = ctypes.CDLL(None)
    set_parent_death_signal(signal.SIGCONT)
    # The lifeline's closing raises signal 3. Its handler is C's alarm(), which needs no GIL, takes
    # that number for seconds, and so ends us after the thread has had its chance.
    libc.signal(signal.SIGQUIT, libc.alarm)
    with contextlib.suppress(OSError):
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGQUIT)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def main() -> None:
    spec_path, lifeline = Path(sys.argv[1]), int(sys.argv[2])
    os.set_inheritable(lifeline, False)
    _exit_even_if_stuck(lifeline)
    watched = (lifeline, spec_path.parent)
    threading.Thread(target=_exit_with_parent, args=watched, daemon=True).start()
    # Collections would take a quarter of the import's time, and free next to nothing.
    gc.disable()
    # Imported only now: torch takes seconds to load, and the parent may die meanwhile.
    from mstar.worker.process import run

    gc.freeze()
    gc.enable()
    run(spec_path)


if __name__ == "__main__":
    main()
