"""Lets ranks in lockstep give up a step together, when it fails on only some of them.

A rank that has entered a collective cannot leave it until all have. So their hosts first tell each
other that they have come that far, and a rank that has failed says so instead. No device waits.
"""

import contextlib
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch

from mstar.distributed.parallel import using_failure_barrier
from mstar.errors import RequestError

T = TypeVar("T")

_HERE, _DONE, _FAILED, _NO_MEMORY = b"h", b"d", b"f", b"m"
# Being woken would cost a GPU's rank more than it usually has to wait.
_SPIN_SECONDS = 200e-6


class StepAborted(RequestError):
    """The ranks may have got unequally far, so the work cannot be tried again."""


def out_of_memory() -> StepAborted:
    return StepAborted("the GPU ran out of memory; retry later", 503)


class FailureBarrier:
    def __init__(self, peers: list[socket.socket], spins: bool) -> None:
        self._peers = peers
        self._spin_seconds = _SPIN_SECONDS * spins
        self._given_up: StepAborted | None = None

    @classmethod
    def join(
        cls,
        ranks: tuple[int, ...],
        rank: int,
        folder: Path,
        meet: Callable[[], object],
        spins: bool,
    ) -> "FailureBarrier":
        """`meet` returns once all the ranks have called it."""
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(folder / f"r{rank}"))
            listener.listen(len(ranks))
            meet()
            peers = []
            for earlier in ranks[: ranks.index(rank)]:
                peers.append(socket.socket(socket.AF_UNIX))
                peers[-1].connect(str(folder / f"r{earlier}"))
            peers += [listener.accept()[0] for _ in range(len(ranks) - 1 - len(peers))]
        return cls(peers, spins)

    def run(self, work: Callable[[], T]) -> T:
        """All ranks return, or all raise `StepAborted`, or each raises its own error."""
        self._given_up = None
        try:
            with using_failure_barrier(self._answer):
                result = work()
        except Exception as error:
            if self._given_up:
                raise self._given_up from None
            mark = _NO_MEMORY if isinstance(error, torch.OutOfMemoryError) else _FAILED
            if (marks := self._exchange(mark)) == {_FAILED}:
                raise
            raise _verdict(marks) from error
        while self._answer(_DONE) != {_DONE}:
            pass
        return result

    def _answer(self, mark: bytes = _HERE) -> set[bytes]:
        if not self._given_up:
            if (marks := self._exchange(mark)) <= {_HERE, _DONE}:
                return marks
            self._given_up = _verdict(marks)
        raise self._given_up

    def _exchange(self, mark: bytes) -> set[bytes]:
        """Every rank's mark. That of a dead one is empty."""
        for peer in self._peers:
            with contextlib.suppress(ConnectionError):
                peer.send(mark)
        return {mark, *map(self._hear, self._peers)}

    def _hear(self, peer: socket.socket) -> bytes:
        patience = time.perf_counter() + self._spin_seconds
        while True:
            try:
                return peer.recv(1, socket.MSG_DONTWAIT if time.perf_counter() < patience else 0)
            except BlockingIOError:
                continue
            except ConnectionError:
                return b""


def _verdict(marks: set[bytes]) -> StepAborted:
    if b"" in marks:
        return StepAborted("a worker in lockstep has exited", 503)
    if _NO_MEMORY in marks:
        return out_of_memory()
    return StepAborted("a step failed on only some of the ranks in lockstep; their log says why")
