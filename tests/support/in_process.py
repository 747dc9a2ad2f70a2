"""Runs an engine's workers as threads of the test, which saves starting their processes.

Each runs `mstar.worker.process.run`, and so has the scheduler, runners, sockets and arenas of any
worker. It logs through the test's own handlers, so `caplog` has its lines and `capfd` does not.
"""

import asyncio
import threading
import traceback
from pathlib import Path
from unittest import mock

import msgspec

from mstar.engine import Engine
from mstar.engine.workers import pool
from mstar.transport.mailbox import Mailbox

# Other toys end, stop or patch the process that they run in.
_HARMLESS_TOYS = (
    "drafter",
    "guided",
    "listener",
    "painter",
    "relay",
    "scripted",
    "speaker",
    "studio",
)


def can_share_a_process(config):
    """A CUDA context, a process group, a default dtype and the knobs belong to a whole process."""
    module = config.model.rpartition(":")[0]
    return (
        (not module.startswith("tests.") or module.removeprefix("tests.toys.") in _HARMLESS_TOYS)
        and config.device == "cpu"
        and config.dtype in ("auto", "float32")
        and all(group.tp_size == group.sp_size == 1 for group in config.node_groups or ())
        and not (config.mps or config.knobs != type(config.knobs)())
    )


class InProcessEngine(Engine):
    async def start(self):
        # The conductor is made after an await, and other engines may start meanwhile.
        _starting.add(task := asyncio.current_task())
        try:
            await super().start()
        finally:
            _starting.discard(task)

    @property
    def worker_pids(self):
        raise AssertionError("these workers are threads; give engine_for processes=True")


class _Stopped(BaseException):
    pass


class _WorkerThread(threading.Thread):
    pid = None

    def __init__(self, spec_path, on_death):
        super().__init__(daemon=True)
        self._spec_path, self._on_death = spec_path, on_death
        self.mailbox, self.is_stopping = None, False

    def run(self):
        from mstar.worker import process

        try:
            process.run(self._spec_path)
        except _Stopped:
            pass
        except BaseException:
            traceback.print_exc()
            self._on_death()

    def stop(self):
        self.is_stopping = True
        if self.mailbox:
            self.mailbox.wake()


class _StoppableMailbox(Mailbox):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.wake = self.waker()
        threading.current_thread().mailbox = self

    def receive(self):
        self._stop_if_asked()
        return super().receive()

    def wait(self):
        self._stop_if_asked()
        super().wait()

    def _stop_if_asked(self):
        if threading.current_thread().is_stopping:
            raise _Stopped


class _ThreadSupervisor:
    """As much of `Supervisor` as the pool uses."""

    def __init__(self, on_death):
        from mstar.worker import process

        process.Mailbox = _StoppableMailbox
        # Freezing the test's heap would keep every model that it has loaded.
        process.gc = mock.Mock()
        process.configure_logging = mock.Mock()
        self._on_death, self._loop = on_death, asyncio.get_running_loop()
        self.processes = {}

    def spawn(self, spec, *_):
        def report_death():
            self._loop.call_soon_threadsafe(self._on_death, spec.rank, f"worker {spec.rank} raised")

        path = Path(spec.socket_folder) / f"worker-{spec.rank}.spec"
        path.write_bytes(msgspec.msgpack.encode(spec))
        self.processes[spec.rank] = thread = _WorkerThread(path, report_death)
        thread.start()

    def kill(self, ranks):
        for rank in self.processes.keys() & ranks:
            self.processes[rank].stop()

    async def wait(self, ranks):
        for rank in self.processes.keys() & ranks:
            thread = self.processes.pop(rank)
            await asyncio.to_thread(thread.join)
            if thread.mailbox:
                thread.mailbox.close()


def _choose_supervisor(on_death, usual=pool.Supervisor):
    return (_ThreadSupervisor if asyncio.current_task() in _starting else usual)(on_death)


_starting = set()
pool.Supervisor = _choose_supervisor
