"""Measures a worker's steps, for metrics, profiles, spans and timelines."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from mstar.kv_cache.manager import CacheManager
from mstar.scheduler.dataflow import Dataflow
from mstar.scheduler.scheduler import ScheduledBatch, Scheduler
from mstar.scheduler.state import CallTask
from mstar.telemetry.store import MetricStore
from mstar.transport import messages as wire
from mstar.worker.runner.executor import PendingStep

_MAX_SPANS = 256


@dataclass(slots=True)
class TimedStep:
    launched: PendingStep
    batch: ScheduledBatch
    # When its launch began, and the host's seconds on scheduling, launching and its results.
    start: float
    pre: float
    forward: float
    post: float = 0.0
    # How long it kept the worker, from `start`.
    seconds: float = 0.0

    def finish(self, collected: float, end: float, previous_end: float) -> None:
        self.post = end - collected
        if self.launched.finished is None:
            # A CPU computes inside the launch, and by now has computed the next step too.
            self.seconds = self.forward + self.post
        else:
            self.start = max(self.start, previous_end)
            self.seconds = end - self.start


class StepMetrics:
    """`caches` has only the nodes that this rank schedules, so a TP group counts once."""

    def __init__(
        self, scheduler: Scheduler, dataflow: Dataflow, caches: Mapping[str, list[CacheManager]]
    ) -> None:
        self.enabled = wire.EnableMetrics(metrics=False, profiles=False)
        # The requests whose clients asked for a timeline.
        self.timelines: set[int] = set()
        self._scheduler = scheduler
        self._dataflow = dataflow
        self._caches = caches
        self._increases = MetricStore()
        self._timings: defaultdict[int, dict[tuple[str, str], wire.Timing]] = defaultdict(dict)

    def record(self, step: TimedStep) -> None:
        if self.enabled.profiles or self.enabled.spans or self.timelines:
            self._add_timings(step)
        if not (self.enabled.metrics and step.batch):
            return
        node, walks = step.batch[0][0].call.node, {task.call.walk for task, _ in step.batch}
        labels = node, ",".join(sorted(walks))
        self._increases.observe("step_seconds", step.seconds, *labels)
        self._increases.observe("batch_size", len(step.batch), *labels)
        for task, row in step.batch:
            if row.start and task.block_hashes and not task.recomputes:
                self._increases.add("prefix_cache_query_tokens_total", len(task.tokens), node)
                self._increases.add("prefix_cache_hit_tokens_total", task.cached_tokens, node)

    def take_timings(self, request: int) -> list[wire.Timing]:
        self.timelines.discard(request)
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

    def _add_timings(self, step: TimedStep) -> None:
        end, is_detailed = step.start + step.seconds, self.enabled.profiles or self.timelines
        for task, _ in step.batch:
            timing = task.timing or self._start_timing(task, step.start)
            # A step counts once for a request, however many of its rows are that request's.
            if timing is None or timing.end == end or task.request.cancelled:
                continue
            timing.steps += 1
            timing.end = end
            if is_detailed:
                timing.pre += step.pre
                timing.forward += step.forward
                timing.post += step.post
                if task.request.id in self.timelines:
                    timing.seconds += step.seconds
                    add_span(timing.spans, step.start, end)

    def _start_timing(self, task: CallTask, start: float) -> wire.Timing | None:
        request, key = task.request, (task.call.node, task.call.walk)
        is_wanted = self.enabled.profiles or self.enabled.spans or request.id in self.timelines
        if is_wanted and not request.cancelled:
            task.timing = self._timings[request.id].setdefault(key, wire.Timing(*key, start=start))
        return task.timing


def add_span(spans: list[tuple[float, float]], start: float, end: float) -> None:
    """Keeps the list short by closing the narrower half of its gaps."""
    spans.append((start, end))
    if len(spans) > _MAX_SPANS:
        by_gap = sorted(range(1, len(spans)), key=lambda i: spans[i][0] - spans[i - 1][1])
        for index in sorted(by_gap[: _MAX_SPANS // 2], reverse=True):
            spans[index - 1] = spans[index - 1][0], spans.pop(index)[1]
