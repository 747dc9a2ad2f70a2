"""Keeps a call out of the steps until its grammar has compiled, so that no other waits for that."""

from collections import deque
from collections.abc import Callable

from mstar.errors import BadRequest
from mstar.processing.grammar_compiler import GrammarCompiler
from mstar.scheduler.dataflow import Dataflow
from mstar.scheduler.state import CallTask


class GrammarWait:
    def __init__(self, grammars: GrammarCompiler | None, wake: Callable[[], None]) -> None:
        self._grammars = grammars
        self._wake = wake
        self._compiled: deque[CallTask] = deque()

    def begin(self, task: CallTask) -> bool:
        """Whether the call has to wait."""
        sampling = task.call.sampling
        if not (sampling and sampling.grammar and self._grammars):
            return False
        try:
            task.grammar = future = self._grammars.compile(sampling.grammar)
        except (BadRequest, RuntimeError):
            # Its first step meets the same fault, and fails only its request.
            return False
        if future.done():
            return False

        def announce(_: object) -> None:
            self._compiled.append(waiting.pop())
            self._wake()

        # A future keeps its callbacks, and must not keep the task with them.
        waiting = [task]
        future.add_done_callback(announce)
        return True

    def finish(self, dataflow: Dataflow) -> None:
        while self._compiled:
            dataflow.unblock(self._compiled.popleft())
