"""Reports to a router outside the engine what one token node has cached, and how busy it is."""

from collections.abc import Callable

from msgspec import structs

from mstar.kv_cache.manager import CacheManager
from mstar.protocol import StepLoad
from mstar.scheduler.output import SchedulerOutput
from mstar.scheduler.scheduler import ScheduledBatch, Scheduler
from mstar.transport import messages as wire
from mstar.worker.step_metrics import TimedStep

# Routers and planners only sample, so reporting every step would waste the host's time.
_SAMPLE_SECONDS = 0.05


class KVEventPublisher:
    def __init__(
        self,
        subscription: wire.SubscribeKVEvents,
        pool: CacheManager,
        scheduler: Scheduler,
        send: Callable[[wire.Message], None],
    ) -> None:
        self._node = subscription.node
        self._pool = pool
        self._scheduler = scheduler
        self._send = send
        if subscription.pages:
            pool.events = []
        self._next_sample = 0.0
        self._reported_pages = -1
        # The step being timed, and what is known of it so far.
        self._sample: tuple[TimedStep, StepLoad] | None = None

    def after_launch(self, scheduled: SchedulerOutput, step: TimedStep) -> None:
        is_due = not self._sample and step.start >= self._next_sample
        if is_due and scheduled.node == self._node and not scheduled.forward:
            self._sample = step, self._describe(step.batch)
            self._next_sample = step.start + _SAMPLE_SECONDS

    def after_step(self, step: TimedStep) -> None:
        if self._sample and self._sample[0] is step:
            self._send(wire.StepReport(structs.replace(self._sample[1], seconds=step.seconds)))
            self._sample = None

    def publish_events(self) -> None:
        pool = self._pool
        if pool.events or pool.used != self._reported_pages:
            self._send(wire.KVEvents(pool.used, pool.events or []))
            self._reported_pages = pool.used
            if pool.events:
                pool.events = []

    def _describe(self, batch: ScheduledBatch) -> StepLoad:
        load, in_step = StepLoad(seconds=0), {task for task, _ in batch}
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
