"""Chooses what each step runs. It sees no tensors."""

import itertools
import time
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from mstar.errors import RequestError
from mstar.scheduler import calls
from mstar.scheduler.cache_ops import CacheOpPlanner
from mstar.scheduler.calls import NodeLimits
from mstar.scheduler.dataflow import Dataflow
from mstar.scheduler.kv_cache_manager import KVCacheManager
from mstar.scheduler.output import ModelRunnerOutput, ScheduledRequest, SchedulerOutput
from mstar.scheduler.preemption import preempt, preempt_sibling
from mstar.scheduler.state import CallTask, SequenceTask

# A listener with less audio than this in hand is about to starve.
_STARVING_SECONDS = 0.25
# Starving work jumps this many turns. It is finite so that all other work still advances.
_STARVING_TURNS = 3
# The most turns that a walk gives up to gather a batch.
_GATHERING_TURNS = 32


@dataclass
class _Lane:
    """The calls that can share a batch."""

    node: str
    forward: str | None
    causal: bool
    resources: frozenset[str]
    gathers: bool
    max_rows: int
    loops: dict[CallTask, None] = field(default_factory=dict)
    single_calls: dict[CallTask, None] = field(default_factory=dict)
    turns_waited: int = 0

    def tasks(self) -> list[CallTask]:
        return [*self.loops, *self.single_calls]

    def holder_of(self, task: CallTask) -> dict[CallTask, None]:
        return self.loops if task.call.loop else self.single_calls


class Scheduler:
    """`schedule` may run one step ahead of `update_from_output`. Both go in the same order.

    `set_aside` moves a value off the device.
    """

    def __init__(
        self,
        dataflow: Dataflow,
        limits: Mapping[str, NodeLimits],
        max_batch_tokens: int,
        set_aside: Callable[[Any], Any] = lambda data: data,
    ) -> None:
        self._dataflow = dataflow
        self._limits = limits
        self._max_batch_tokens = max_batch_tokens
        self._manager = KVCacheManager()
        self.counters = self._manager.counters
        self._cache_ops = CacheOpPlanner(dataflow, self._manager, set_aside)
        self._lanes: dict[Hashable, _Lane] = {}
        self._free_slots = {node: list(range(n.slots))[::-1] for node, n in limits.items()}
        self._in_flight: deque[list[tuple[CallTask, ScheduledRequest]]] = deque()

    @property
    def latest_batch(self) -> list[tuple[CallTask, ScheduledRequest]]:
        return self._in_flight[-1]

    def tasks_of(self, node: str) -> list[CallTask]:
        return [task for lane in self._lanes.values() if lane.node == node for task in lane.tasks()]

    def pending_requests(self) -> defaultdict[str, set[int]]:
        """Per node, the requests that have a step ready and none under way."""
        running = {task for batch in self._in_flight for task, _ in batch}
        pending: defaultdict[str, set[int]] = defaultdict(set)
        for lane in self._lanes.values():
            for task in lane.tasks():
                if task not in running and not task.retired and calls.can_step(task):
                    pending[lane.node].add(task.request.id)
        return pending

    def schedule(self) -> SchedulerOutput | None:
        """The next step, or None when nothing can run until a message or a result arrives."""
        scheduled = SchedulerOutput()
        self._manager.cache_ops = scheduled.cache_ops
        while True:
            self._absorb_changes(scheduled)
            batch, untried = self._choose_batch(scheduled)
            if batch or scheduled.cache_ops or scheduled.forget:
                self._in_flight.append(batch)
                if batch and self._manager.has_waiters:
                    self._make_way(untried)
                return scheduled
            if self._in_flight or not self._make_way([]):
                return None

    def update_from_output(self, result: ModelRunnerOutput) -> None:
        self._cache_ops.complete(result)
        for (task, row), outcome in zip(self._in_flight.popleft(), result.rows, strict=True):
            if task.retired:
                continue
            if outcome.error:
                self._fail(task, outcome.error)
            elif row.gives_result:
                calls.record_result(self._dataflow, task, row, outcome)

    def _absorb_changes(self, scheduled: SchedulerOutput) -> None:
        ready, retired = self._dataflow.ready, self._dataflow.retired
        self._cache_ops.plan()
        while ready or retired:
            while ready:
                task = ready.popleft()
                if isinstance(task, SequenceTask):
                    self._cache_ops.tasks[task] = None
                elif isinstance(task, CallTask) and not task.retired:
                    self._review(task)
            while retired:
                self._manager.forget(task := retired.popleft())
                self._manager.snapshots.settle(task)
                if isinstance(task, CallTask) and task.admitted:
                    self._remove(task, scheduled)
            self._cache_ops.plan()

    def _review(self, task: CallTask) -> None:
        if not task.admitted:
            self._lane_of(task).holder_of(task)[task] = None
            try:
                calls.admit(task, self._limits[task.call.node])
            except RequestError as error:
                self._fail(task, error)
                return
        calls.end_if_spent(self._dataflow, task)

    def _remove(self, task: CallTask, scheduled: SchedulerOutput) -> None:
        del self._lane_of(task).holder_of(task)[task]
        task.inputs, task.history = {}, None
        if task.slot >= 0:
            self._free_slots[task.call.node].append(task.slot)
        if task.started:
            scheduled.forget.append(task.id)

    def _lane_of(self, task: CallTask) -> _Lane:
        call = task.call
        causal = all(use.causal for use in call.segments)
        resources = frozenset(use.resource for use in call.segments)
        limits = self._limits[call.node]
        # Sampling a frame takes too many kernels to run outside the graph of a pure decode step.
        is_apart = limits.samples_frames and call.loop is not None
        key = (call.node, call.forward, causal, resources, call.shares_steps, is_apart)
        if key not in self._lanes:
            most = limits.max_batch if call.forward or limits.samples_frames else limits.slots
            max_rows = most if call.shares_steps else 1
            self._lanes[key] = _Lane(
                call.node, call.forward, causal, resources, call.gathers, max_rows
            )
        return self._lanes[key]

    def _choose_batch(
        self, scheduled: SchedulerOutput
    ) -> tuple[list[tuple[CallTask, ScheduledRequest]], list[_Lane]]:
        """The batch, and the lanes with work that were not asked for one."""
        lanes = [lane for lane in self._lanes.values() if lane.loops or lane.single_calls]
        if len(lanes) > 1:
            lanes.sort(key=self._urgency, reverse=True)
        for lane in lanes:
            lane.turns_waited += 1
        # With a step in flight, a lane that gathers waits for the calls that it may free.
        gathering = [] if any(self._in_flight) else list(filter(self._is_gathering, lanes))
        for lane in [*itertools.filterfalse(self._is_gathering, lanes), *gathering]:
            lanes.remove(lane)
            if batch := self._fill(lane):
                lane.turns_waited = 0
                scheduled.node, scheduled.forward, scheduled.causal = (
                    lane.node,
                    lane.forward,
                    lane.causal,
                )
                scheduled.rows = [row for _, row in batch]
                return batch, lanes
        return [], lanes

    def _is_gathering(self, lane: _Lane) -> bool:
        if not lane.gathers or lane.turns_waited >= _GATHERING_TURNS or _is_starving(lane):
            return False
        # Loops wait only for each other, but further single calls may yet arrive.
        wanted = min(lane.max_rows, len(lane.loops) or lane.max_rows)
        return len(lane.single_calls) + sum(map(calls.can_step, lane.loops)) < wanted

    def _urgency(self, lane: _Lane) -> int:
        return lane.turns_waited + _STARVING_TURNS * _is_starving(lane)

    def _fill(self, lane: _Lane) -> list[tuple[CallTask, ScheduledRequest]]:
        tasks, max_rows, is_token_lane = lane.tasks(), lane.max_rows, lane.forward is None
        if len(tasks) > max_rows:
            soon = time.monotonic() + _STARVING_SECONDS
            tasks.sort(key=lambda task: task.request.plays_until or soon)
        free_slots, budget = self._free_slots[lane.node], self._max_batch_tokens
        budget = min(budget, self._limits[lane.node].max_prefill_tokens or budget)
        batch: list[tuple[CallTask, ScheduledRequest]] = []
        for task in tasks:
            prefills = is_token_lane and not task.call.loop
            needs_slot = task.slot < 0 and task.call.sampling is not None
            if (prefills and budget <= 0) or (needs_slot and not free_slots):
                continue
            if not calls.can_step(task) or not self._make_room(task):
                continue
            if needs_slot:
                task.slot = free_slots.pop()
            if prefills:
                chunk = self._manager.snapshots.next_chunk(task, budget, self._manager.cache_ops)
                row = calls.next_row(task, chunk)
                budget -= len(row.tokens or ())
            else:
                row = calls.next_row(task, budget)
            batch.append((task, row))
            if len(batch) == max_rows:
                break
        return batch

    def _make_room(self, task: CallTask) -> bool:
        """A prefill takes the pages for all its chunks at once, so that it never stops halfway."""
        if not task.started and (task.block_hashes or _is_recurrent_prefill(task)):
            return self._manager.start_prefill(task)
        steps = 1 + len(task.drafts)
        for table, use in zip(task.sequences, task.call.segments, strict=True):
            length = 1 if table.pool.fixed_size else table.length + use.length * steps
            if length > table.room and not (
                self._manager.grow(task, table, length)
                if task.history
                else self._manager.enter(task, table, table.length, length)
            ):
                return False
        return True

    def _make_way(self, untried: list[_Lane]) -> bool:
        """Preempt a request from a stalled pool, or fail one if that is the only way on.

        A pool is stalled when tasks wait for its pages and no step uses it, whatever else runs.
        """
        running = [task for batch in self._in_flight for task, _ in batch[:1]]
        in_use = {table.pool.name for task in running for table in task.sequences}
        if not (stalled := self._manager.awaited(in_use.union(*(u.resources for u in untried)))):
            return False
        requests = self._dataflow.requests.values()
        token_nodes = {node for node, limits in self._limits.items() if limits.slots}
        for request, pool in self._manager.in_the_way(requests, stalled):
            if preempt(self._dataflow, self._manager, request, pool, token_nodes):
                return True
        without_slots = {
            task.request
            for lane in self._lanes.values()
            if not self._free_slots[lane.node]
            for task in lane.tasks()
            if task.call.sampling and task.slot < 0
        }
        busy = {task.request for batch in self._in_flight for task, _ in batch}
        busy.update(t.request for lane in untried for t in lane.tasks() if calls.can_step(t))
        busy.update(task.request for task in self._dataflow.ready)
        if deadlock := self._manager.find_deadlock(requests, without_slots, stalled, busy):
            request, pool = deadlock
            if not preempt_sibling(self._dataflow, self._manager, request, pool, token_nodes):
                reason = f"{pool.name!r} ran out of memory; retry later"
                self._dataflow.fail(request.id, 503, reason)
        return deadlock is not None

    def _fail(self, task: CallTask, error: Exception) -> None:
        if isinstance(error, RequestError):
            self._dataflow.fail(task.request.id, error.status, str(error))
        else:
            reason = f"node {task.call.node!r} failed: {type(error).__name__}: {error}"
            self._dataflow.fail(task.request.id, 500, reason)


def _is_starving(lane: _Lane) -> bool:
    soon = time.monotonic() + _STARVING_SECONDS
    return any((task.request.plays_until or soon) < soon for task in lane.tasks())


def _is_recurrent_prefill(task: CallTask) -> bool:
    return bool(task.history) and len(task.sequences) > 1 and not task.call.loop
