"""Starts, watches and ends processes. A session is a child of ours and all that it has started."""

import contextlib
import ctypes
import os
import select
import signal
import socket
import sys
import threading
import weakref
from collections.abc import Container, Iterator, Mapping, Sequence
from pathlib import Path
from subprocess import DEVNULL, Popen
from typing import Any, NamedTuple

_PR_SET_PDEATHSIG = 1
# Some builds of Python lack os.pidfd_open.
_SYS_PIDFD_OPEN = 434

API_KEY_VARIABLES = ("MSTAR_API_KEY", "VLLM_API_KEY")


def python_command(*arguments: str) -> list[str]:
    # Under Triton this process is no ordinary interpreter, so the launcher names one.
    return [os.environ.get("MSTAR_PYTHON", sys.executable), "-P", *arguments]


def spawn(command: Sequence[str], env: Mapping[str, str], **options: Any) -> Popen[bytes]:
    """The child leads a session, so Ctrl-C reaches us alone, and we stop our children in order."""
    env = {name: value for name, value in env.items() if name not in API_KEY_VARIABLES}
    options.setdefault("stdin", DEVNULL)
    return Popen(command, env=env, start_new_session=True, **options)


class Sidecar:
    """A script in a process that ends with this object. Its standard input is a socket to us."""

    def __init__(self, *arguments: str) -> None:
        self.socket, theirs = socket.socketpair()
        with theirs:
            self.process = spawn(python_command(*arguments), os.environ, stdin=theirs, stdout=2)
        self.kill = weakref.finalize(self, _kill, self.process, self.socket)

    def is_alive(self) -> bool:
        return self.process.poll() is None


def _kill(process: Popen[bytes], ours: socket.socket) -> None:
    with ours, process:
        process.kill()


class Process(NamedTuple):
    pid: int
    state: str
    parent: int
    session: int
    # Its children's are added as they end.
    cpu_seconds: float


def look_up(pid: int) -> Process | None:
    """None once it has ended."""
    try:
        # The name before these may hold any character.
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    if not fields or fields[0] in b"ZX":
        return None
    seconds = sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
    return Process(pid, fields[0].decode(), int(fields[1]), int(fields[3]), seconds)


def session_of(leader: int) -> Iterator[Process]:
    return (process for process in _all() if process.session == leader)


def children_of(parents: Container[int]) -> set[int]:
    return {process.pid for process in _all() if process.parent in parents}


def arguments_of(pid: int) -> list[bytes]:
    """Empty once it has ended."""
    try:
        return Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")
    except OSError:
        return []


def _all() -> Iterator[Process]:
    for entry in Path("/proc").iterdir():
        if entry.name.isdigit() and (process := look_up(int(entry.name))):
            yield process


def kill_session(leader: int) -> None:
    """Its process group would not do, since ninja gives each compiler a group of its own.

    A leader that calls this goes last.
    """
    killed = {os.getpid()}
    while found := {process.pid for process in session_of(leader)} - killed:
        for pid in found:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
        killed |= found
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


def set_parent_death_signal(number: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, number)


def die_with_parent() -> None:
    """PR_SET_PDEATHSIG would fire as soon as the parent's thread that started us had ended."""
    parent = ctypes.CDLL(None).syscall(_SYS_PIDFD_OPEN, os.getppid(), 0)

    def watch() -> None:
        wait_until_readable(parent)
        os.kill(os.getpid(), signal.SIGKILL)

    if parent >= 0:
        threading.Thread(target=watch, daemon=True).start()


def wait_until_readable(descriptor: int) -> None:
    watched = select.poll()
    watched.register(descriptor, select.POLLIN)
    watched.poll()
