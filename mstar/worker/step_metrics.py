"""Measures a worker's steps, for metrics, profiles and timelines."""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from time import perf_counter

from mstar.kv_cache.manager import CacheManager
from mstar.scheduler.dataflow import Dataflow
from mstar.scheduler.output import ModelRunnerOutput, SchedulerOutput
from mstar.scheduler.scheduler import Scheduler
from mstar.scheduler.state import CallTask
from mstar.telemetry.store import MetricStore
from mstar.transport import messages as wire
from mstar.worker.runner.executor import PendingStep

_MAX_SPANS = 256


@dataclass(slots=True)
class _Step:
    launched: PendingStep
    tasks: list[CallTask]
    began: float
    pre: float
    forward: float


class StepMetrics:
    """`caches` has only the nodes that this rank schedules, so ranks in lockstep count once."""

    def __init__(
        self,
        asked: wire.EnableMetrics,
        scheduler: Scheduler,
        dataflow: Dataflow,
        caches: Mapping[str, list[CacheManager]],
    ) -> None:
        self._asked = asked
        self._scheduler = scheduler
        self._dataflow = dataflow
        self._caches = caches
        self._increases = MetricStore()
        self._steps: deque[_Step] = deque()
        self._last_end = 0.0
        self._timings: defaultdict[int, dict[tuple[str, str], wire.Timing]] = defaultdict(dict)
        self._charted: set[int] = set()

    @property
    def is_needed(self) -> bool:
        return self._asked.metrics or self._asked.profiles or bool(self._charted)

    def chart(self, request: int) -> None:
        self._charted.add(request)

    def start_step(self, launch: Callable[[SchedulerOutput], PendingStep]) -> PendingStep | None:
        planning = perf_counter()
        if not (scheduled := self._scheduler.schedule()):
            return None
        began = perf_counter()
        launched = launch(scheduled)
        if batch := self._scheduler.latest_batch:
            tasks, forward = [task for task, _ in batch], perf_counter() - began
            self._steps.append(_Step(launched, tasks, began, began - planning, forward))
        for task, row in batch:
            if row.start and task.block_hashes and not task.recomputes:
                # The first row starts where the cached tokens end.
                asked, found = len(task.tokens), task.cursor - len(row.tokens or ())
                self._increases.add("prefix_cache_query_tokens_total", asked, scheduled.node)
                self._increases.add("prefix_cache_hit_tokens_total", found, scheduled.node)
        return launched

    def finish_step(self, launched: PendingStep, result: ModelRunnerOutput) -> None:
        collected = perf_counter()
        self._scheduler.update_from_output(result)
        if not (self._steps and self._steps[0].launched is launched):
            return
        step, now = self._steps.popleft(), perf_counter()
        post = now - collected
        # A CPU computes inside the launch, and by now has computed the next step too.
        on_gpu = launched.finished is not None
        start = max(step.began, self._last_end) if on_gpu else step.began
        seconds = now - start if on_gpu else step.forward + post
        self._last_end = now
        if self._asked.metrics:
            walks = ",".join(sorted({task.call.walk for task in step.tasks}))
            labels = step.tasks[0].call.node, walks
            self._increases.observe("step_seconds", seconds, *labels)
            self._increases.observe("batch_size", len(step.tasks), *labels)
        if self._asked.profiles or self._charted:
            self._add_timings(step, post, start, seconds)

    def take_timings(self, request: int) -> list[wire.Timing]:
        self._charted.discard(request)
        return list(self._timings.pop(request, {}).values())

    def report(self) -> wire.MetricsReport:
        gauges, pending = MetricStore(), self._scheduler.pending_requests()
        in_flight: dict[str, set[int]] = {node: set() for node in self._caches}
        for request in self._dataflow.requests.values():
            for task in request.tasks:
                if isinstance(task, CallTask):
                    in_flight[task.call.node].add(request.id)
        for node, pools in self._caches.items():
            gauges.add("component_pending_steps", len(pending[node]), node)
            for pool in pools:
                gauges.add("kv_pages_total", pool.total, node, pool.name)
                gauges.add("kv_pages_used", pool.used + pool.cached, node, pool.name)
                gauges.add("kv_pages_cached", pool.cached_blocks, node, pool.name)
        increases, self._increases = self._increases, MetricStore()
        return wire.MetricsReport(increases.series(), gauges.series(), in_flight)

    def _add_timings(self, step: _Step, post: float, start: float, seconds: float) -> None:
        # A step counts once for a request, however many of its rows are that request's.
        shares = {(t.request, t.call.node, t.call.walk) for t in step.tasks}
        for request, node, walk in shares:
            charted = request.id in self._charted
            if (self._asked.profiles or charted) and not request.cancelled:
                timing = self._timings[request.id].setdefault((node, walk), wire.Timing(node, walk))
                timing.steps += 1
                timing.pre += step.pre
                timing.forward += step.forward
                timing.post += post
                if charted:
                    timing.seconds += seconds
                    add_span(timing.spans, start, start + seconds)


def add_span(spans: list[tuple[float, float]], start: float, end: float) -> None:
    """Keeps the list short by closing the narrower half of its gaps."""
    spans.append((start, end))
    if len(spans) > _MAX_SPANS:
        by_gap = sorted(range(1, len(spans)), key=lambda i: spans[i][0] - spans[i - 1][1])
        for index in sorted(by_gap[: _MAX_SPANS // 2], reverse=True):
            spans[index - 1] = spans[index - 1][0], spans.pop(index)[1]
