"""Starts workers as copies of a process that has imported torch, which saves two seconds each.

A copy is a child of the test, with the session, descriptors and environment that `Popen` would have
given it. Servers that tests start as programs get their workers the ordinary way.
"""

import contextlib
import ctypes
import fcntl
import functools
import gc
import importlib
import json
import os
import runpy
import socket
import subprocess
import sys
import time
import weakref
from pathlib import Path

_PR_SET_CHILD_SUBREAPER = 36


class ForkedWorker:
    """Stands in for `processes.spawn`, with as much of `Popen` as the supervisor uses."""

    def __init__(self, command, env, *, pass_fds):
        split = command.index("-m") + 1
        module, spec, *rest = map(str, command[split:])
        left_out = ("PYTEST_CURRENT_TEST", "MSTAR_API_KEY")
        lasting = frozenset(item for item in env.items() if item[0] not in left_out)
        template = _template(tuple(command[:split]), lasting, Path(spec).name)
        numbers = [1, 2, *pass_fds]
        order = json.dumps([module, [spec, *rest], numbers, str(Path.cwd())])
        with _adopting_orphans():
            socket.send_fds(template, [order.encode()], numbers)
            self.pid = int(template.recv(32))
        self.returncode = None

    def poll(self):
        if self.returncode is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            self.returncode = os.waitstatus_to_exitcode(status) if pid else None
        return self.returncode

    def wait(self, timeout=float("inf")):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired("mstar.worker", timeout)
            time.sleep(0.005)
        return self.returncode


@functools.lru_cache(maxsize=8)
def _template(python, environment, rank):
    """A socket to the process that workers are copied from, which ends when the socket closes.

    Imports read the environment, so each has its own. So has each rank, or a shared hash seed would
    hide that two ranks order a set differently.
    """
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        process = subprocess.Popen(
            [*python, __name__, str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            env=dict(environment),
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    weakref.finalize(ours, lambda: (process.kill(), process.wait()))
    return ours


@contextlib.contextmanager
def _adopting_orphans():
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


def _fork_orphan():
    """As `os.fork`, but the copy leads a session and has lost its parent."""
    reader, writer = os.pipe()
    if between := os.fork():
        os.close(writer)
        pid = int(os.read(reader, 32))
        os.close(reader)
        os.waitpid(between, 0)
        return pid
    if os.fork():
        os._exit(0)
    os.setsid()
    os.write(writer, b"%d" % os.getpid())
    os.close(reader)
    os.close(writer)
    return 0


def _renumber(descriptors, numbers):
    clear = [fcntl.fcntl(d, fcntl.F_DUPFD, max(numbers) + 1) for d in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)
    for descriptor, number in zip(clear, numbers, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)


def _serve(orders):
    while True:
        order, descriptors, *_ = socket.recv_fds(orders, 1 << 16, 64)
        if not order:
            os._exit(0)
        if pid := _fork_orphan():
            for descriptor in descriptors:
                os.close(descriptor)
            orders.send(b"%d" % pid)
            continue
        orders.close()
        module, sys.argv[1:], numbers, folder = json.loads(order)
        _renumber(descriptors, numbers)
        os.chdir(folder)
        runpy.run_module(module, run_name="__main__")
        return


if __name__ == "__main__":
    gc.disable()
    importlib.import_module("mstar.worker.process")
    _serve(socket.socket(fileno=int(sys.argv[1])))
