"""Starts the worker processes, notices when one dies, and stops them."""

import asyncio
import os
import socket
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from subprocess import Popen, TimeoutExpired

import msgspec

from mstar.deployment import WorkerSpec
from mstar.engine.workers.folders import compile_caches
from mstar.errors import writing_to
from mstar.processes import kill_session, python_command, spawn


class Supervisor:
    """Each worker shares a socket pair with us. Either side's death closes it for the other."""

    def __init__(self, on_death: Callable[[int, str], None]) -> None:
        self._on_death = on_death
        self._loop = asyncio.get_running_loop()
        self._lifelines: dict[int, socket.socket] = {}
        self.processes: dict[int, Popen[bytes]] = {}

    def spawn(self, spec: WorkerSpec, workers: int, variables: Mapping[str, str]) -> None:
        spec_path = Path(spec.socket_folder) / f"worker-{spec.rank}.spec"
        with writing_to(spec_path.parent):
            spec_path.write_bytes(msgspec.msgpack.encode(spec))
        threads = max(1, len(os.sched_getaffinity(0)) // workers)
        # With OpenMP's long default spin, CPU steps slow severalfold when a core is shared.
        environment = {"OMP_NUM_THREADS": str(threads), "GOMP_SPINCOUNT": "10000"}
        # oneDNN and PyTorch each keep 1,024 compiled kernels, one per shape. As prompts of new
        # lengths came, a CPU worker would grow by 400 MB.
        environment |= dict.fromkeys(
            ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"), "128"
        )
        environment |= {**os.environ, **compile_caches(os.environ), **variables}
        # FlashInfer runs the ninja that pip put beside the interpreter, activated or not.
        command = python_command("-m", "mstar.worker", str(spec_path))
        environment["PATH"] = os.pathsep.join([*os.get_exec_path(), str(Path(command[0]).parent)])
        ours, theirs = socket.socketpair()
        with theirs:
            inherited = [theirs.fileno(), *spec.segments.values()]
            process = spawn([*command, str(theirs.fileno())], environment, pass_fds=inherited)
        self.processes[spec.rank], self._lifelines[spec.rank] = process, ours
        self._loop.add_reader(ours, self._report_death, spec.rank, ours)

    def kill(self, ranks: Iterable[int]) -> None:
        """End these workers and all that they have started, which a dead one leaves behind."""
        for rank in ranks:
            if lifeline := self._lifelines.pop(rank, None):
                self._loop.remove_reader(lifeline)
                kill_session(self.processes[rank].pid)
                lifeline.close()

    async def wait(self, ranks: Iterable[int]) -> None:
        for rank in self.processes.keys() & ranks:
            await asyncio.to_thread(self.processes[rank].wait)

    def _report_death(self, rank: int, lifeline: socket.socket) -> None:
        self._loop.remove_reader(lifeline)
        try:
            # Descriptors close a moment before the exit status is ready.
            code = self.processes[rank].wait(0.1)
        except TimeoutExpired:
            cause = "exited"
        else:
            cause = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
        self._on_death(rank, f"worker {rank} {cause}")
