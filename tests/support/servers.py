"""Real server processes, on loopback."""

import contextlib
import random
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

MSTAR = [sys.executable, "-m", "mstar.cli"]


def free_port():
    """The first of three free ports, below the range that the kernel hands out."""
    while True:
        port = random.randrange(20_000, 30_000)
        with contextlib.suppress(OSError), contextlib.ExitStack() as sockets:
            for offset in range(3):
                sockets.enter_context(socket.socket()).bind(("127.0.0.1", port + offset))
            return port


def wait_for(condition, seconds, describe=str):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, describe()
        time.sleep(0.05)
    return result


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@dataclass
class Running:
    process: subprocess.Popen
    log_path: Path
    port: int
    host: str = "127.0.0.1"

    @property
    def url(self):
        return f"http://{self.host}:{self.port}"

    def log(self):
        return self.log_path.read_text()

    def family(self):
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]

    def workers(self):
        return [process for process in self.family() if "mstar.worker" in process.cmdline()]

    def wait_for(self, condition, seconds=240):
        def check():
            assert self.process.poll() is None, self.log()
            return condition()

        return wait_for(check, seconds, self.log)


@contextlib.contextmanager
def running(command, port=0, env=None, host="127.0.0.1"):
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=env)
        try:
            yield Running(process, Path(log.name), port, host)
        finally:
            process.terminate()
            try:
                process.wait(60)
            finally:
                process.kill()


@contextlib.contextmanager
def serving(*arguments, command=(*MSTAR, "serve"), env=None):
    port = free_port()
    address = ["--host", "127.0.0.1", "--port", str(port)]
    with running([*command, *map(str, arguments), *address], port, env) as server:
        server.wait_for(lambda: "is ready at" in server.log())
        yield server


def assert_work_stops(server, seconds=1):
    """For frontends whose engine we cannot ask: a worker with nothing to do uses no CPU."""
    [worker] = server.workers()
    time.sleep(seconds)
    assert worker.cpu_percent(interval=0.3) < 10


def assert_listens_on_loopback_only(server):
    listeners = [c for p in server.family() for c in p.net_connections() if c.status == "LISTEN"]
    assert {connection.laddr.ip.removeprefix("::ffff:") for connection in listeners} == {
        "127.0.0.1"
    }
