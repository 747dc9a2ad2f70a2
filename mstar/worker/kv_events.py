"""Tells a router outside the engine what one token node has cached, and how busy it is."""

from collections.abc import Callable
from time import perf_counter

from mstar.kv_cache.manager import CacheManager
from mstar.scheduler.output import SchedulerOutput
from mstar.scheduler.scheduler import Scheduler
from mstar.transport import messages as wire
from mstar.worker.runner.executor import Executor, PendingStep

# Routers and planners only sample, so telling them of every step would waste the host's time.
_SAMPLE_SECONDS = 0.05


class KVEventPublisher:
    def __init__(
        self,
        asked: wire.SubscribeKVEvents,
        pool: CacheManager,
        scheduler: Scheduler,
        tell: Callable[[wire.Message], None],
    ) -> None:
        self._node = asked.node
        self._pool = pool
        self._scheduler = scheduler
        self._tell = tell
        if asked.pages:
            pool.events = []
        self._next_sample = self._last_end = 0.0
        self._told_pages = -1
        # The step being timed, when it began, and what is known of it so far.
        self._sample: tuple[PendingStep, float, wire.StepLoad] | None = None

    def launch(self, runner: Executor, scheduled: SchedulerOutput) -> PendingStep:
        began, launched = perf_counter(), runner.launch(scheduled)
        if (
            scheduled.node == self._node
            and not scheduled.forward
            and not self._sample
            and began >= self._next_sample
        ):
            self._sample = launched, began, self._describe(perf_counter() - began)
            self._next_sample = began + _SAMPLE_SECONDS
        return launched

    def after_step(self, launched: PendingStep) -> None:
        now = perf_counter()
        if self._sample and self._sample[0] is launched:
            (_, began, load), self._sample = self._sample, None
            # On a CPU the launch was the whole step.
            if launched.finished is not None:
                load.seconds = now - max(began, self._last_end)
            self._tell(load)
        self._last_end = now

    def publish_events(self) -> None:
        pool = self._pool
        if pool.events or pool.used != self._told_pages:
            self._tell(wire.KVEvents(pool.used, pool.events or []))
            self._told_pages = pool.used
            if pool.events:
                pool.events = []

    def _describe(self, seconds: float) -> wire.StepLoad:
        batch = self._scheduler.latest_batch
        load, in_step = wire.StepLoad(seconds), {task for task, _ in batch}
        for task, row in batch:
            if task.call.loop:
                load.decodes += 1
                load.decode_past += row.spans[0].past
            else:
                load.prefills += 1
                load.prefill_tokens += row.spans[0].length
                load.prefill_past += row.spans[0].past
        for task in self._scheduler.tasks_of(self._node):
            if task.call.forward or task in in_step or task.launched >= task.limit:
                continue
            if task.call.loop:
                load.queued_decodes += 1
                load.queued_decode_past += task.sequences[0].length
            else:
                load.queued_prefills += 1
                load.queued_prefill_tokens += len(task.tokens) - task.cursor
        return load
