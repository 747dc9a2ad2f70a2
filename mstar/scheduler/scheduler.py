"""Continuous batching: chooses what each step runs. It sees no tensors.

A call is admitted to its node's queue once the dataflow has its inputs. A step is the batch of one
queue: its running loops, and then its waiting prompts, in chunks that fit the token budget. When a
pool runs out of pages, the least urgent and then youngest request in it is preempted.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

from mstar.errors import RequestError
from mstar.kv_cache.manager import CacheManager
from mstar.scheduler import calls, priority
from mstar.scheduler.cache_ops import CacheOpScheduler
from mstar.scheduler.calls import NodeLimits
from mstar.scheduler.dataflow import Dataflow
from mstar.scheduler.kv_cache_manager import KVCacheManager
from mstar.scheduler.output import ModelRunnerOutput, ScheduledRequest, SchedulerOutput
from mstar.scheduler.preemption import Preemptor
from mstar.scheduler.queues import BatchQueue
from mstar.scheduler.state import CallTask, RequestState, SequenceTask

ScheduledBatch = list[tuple[CallTask, ScheduledRequest]]


class Scheduler:
    """`schedule` may run one step ahead of `update_from_output`. Both go in the same order.

    `to_host` moves a value off the device.
    """

    def __init__(
        self,
        dataflow: Dataflow,
        limits: Mapping[str, NodeLimits],
        max_batch_tokens: int,
        to_host: Callable[[Any], Any] = lambda data: data,
    ) -> None:
        self._dataflow = dataflow
        self._limits = limits
        self._max_batch_tokens = max_batch_tokens
        self._kv_cache = KVCacheManager()
        self.counters = self._kv_cache.counters
        self._cache_ops = CacheOpScheduler(dataflow, self._kv_cache, to_host)
        token_nodes = {node for node, own in limits.items() if own.slots}
        self._preemptor = Preemptor(dataflow, self._kv_cache, token_nodes)
        self._queues: dict[Hashable, BatchQueue] = {}
        self._free_slots = {node: [*range(n.sampler_slots)][::-1] for node, n in limits.items()}
        self._in_flight: deque[ScheduledBatch] = deque()

    def schedule(self) -> SchedulerOutput | None:
        """The next step, or None when nothing can run until a message or a result arrives."""
        step = SchedulerOutput()
        self._kv_cache.cache_ops = step.cache_ops
        while True:
            self._admit_ready_tasks(step)
            if self._dataflow.prioritised and self._preempt_for_cache_op():
                continue
            batch, untried = self._choose_batch(step)
            if batch or step.cache_ops or step.forget:
                self._in_flight.append(batch)
                if batch and self._kv_cache.waiting:
                    self._preempt(untried)
                return step
            if not self._dataflow.ready and (self._in_flight or not self._preempt(untried)):
                return None

    def update_from_output(self, result: ModelRunnerOutput) -> None:
        self._cache_ops.complete(result)
        for (task, row), outcome in zip(self._in_flight.popleft(), result.rows, strict=True):
            if task.retired:
                continue
            if outcome.error:
                self._fail(task, outcome.error)
                continue
            if not task.call.loop and task.scores_prompt:
                self._dataflow.send_prompt_scores(task, outcome.prompt_scores)
            if row.gives_result:
                calls.record_result(self._dataflow, task, row, outcome)
                if task.collected == task.outgrows_at:
                    self._preemptor.recompute_as_long(task)

    @property
    def latest_batch(self) -> ScheduledBatch:
        return self._in_flight[-1]

    def tasks_of(self, node: str) -> list[CallTask]:
        return [task for q in self._queues.values() if q.node == node for task in q.tasks()]

    def pending_requests(self) -> defaultdict[str, set[int]]:
        """Per node, the requests that have a step ready and none under way."""
        running = set(self._running())
        pending: defaultdict[str, set[int]] = defaultdict(set)
        for queue in self._queues.values():
            for task in queue.tasks():
                if task not in running and not task.retired and calls.can_step(task):
                    pending[queue.node].add(task.request.id)
        return pending

    def _running(self) -> Iterator[CallTask]:
        return (task for batch in self._in_flight for task, _ in batch)

    def _choose_batch(self, step: SchedulerOutput) -> tuple[ScheduledBatch, list[BatchQueue]]:
        """The batch of the first queue in turn that has one, and the queues that were not asked."""
        queues = [queue for queue in self._queues.values() if queue.running or queue.waiting]
        urgent = priority.urgent_queues(queues) if self._dataflow.prioritised else ()
        for queue in queues:
            queue.turns_waited += 1
            queue.is_urgent = queue in urgent
        if len(queues) > 1:
            queues.sort(key=lambda queue: (queue.is_gathering(), -queue.urgency()))
        for index, queue in enumerate(queues):
            # With a step in flight, a queue that gathers waits for the calls that it may free.
            if queue.is_gathering() and any(self._in_flight):
                return [], queues[index:]
            if batch := self._build_batch(queue):
                queue.turns_waited, step.rows = 0, [row for _, row in batch]
                queue.steps += 1
                step.node, step.forward, step.causal = queue.node, queue.forward, queue.causal
                return batch, queues[index + 1 :]
        return [], []

    def _build_batch(self, queue: BatchQueue) -> ScheduledBatch:
        free_slots, budget = self._free_slots[queue.node], self._max_batch_tokens
        limits, tasks = self._limits[queue.node], queue.in_order()
        budget = min(budget, limits.max_prefill_tokens or budget)
        batch: ScheduledBatch = []
        adapters = {0}
        if limits.max_loras:
            queue.favour_adapters(tasks, limits.max_loras)
        # Per pool, the request that others must pause for, so that it can preempt them.
        waiters: dict[CacheManager, RequestState] = {}
        if is_prioritised := bool(self._dataflow.prioritised):
            tasks.sort(key=lambda task: task.request.priority)
            waiters = self._kv_cache.first_waiters()
        for task in tasks:
            if task.adapter not in adapters and len(adapters) > limits.max_loras:
                continue
            is_prefill = not task.call.loop and queue.forward is None
            needs_slot = task.slot < 0 and task.call.sampling is not None
            if (is_prefill and budget <= 0) or (needs_slot and not free_slots):
                continue
            if not calls.can_step(task):
                continue
            if not (
                self._allocate_by_priority(task, waiters)
                if is_prioritised
                else self._kv_cache.allocate_slots(task)
            ):
                continue
            if needs_slot:
                task.slot = free_slots.pop()
            if is_prefill:
                # Chunked prefill: the prompts of a step share its token budget.
                row = calls.next_row(task, self._kv_cache.next_chunk(task, budget))
                budget -= len(row.tokens or ())
            else:
                row = calls.next_row(task, budget)
            batch.append((task, row))
            adapters.add(task.adapter)
            if len(batch) == queue.max_rows:
                break
        if is_prioritised:
            ready = [*filter(calls.can_step, tasks), *self._kv_cache.waiting]
            priority.age({task.request for task, _ in batch}, (task.request for task in ready))
            batch.sort(key=lambda entry: not entry[0].call.loop)
        return batch

    def _allocate_by_priority(
        self, task: CallTask, waiters: dict[CacheManager, RequestState]
    ) -> bool:
        """`allocate_slots` that pauses for a more urgent request, and preempts less urgent ones."""
        request = task.request
        for pool in (table.manager for table in task.sequences) if any(self._in_flight) else ():
            is_outranked = waiters.get(pool, request).priority < request.priority
            if is_outranked and self._preemptor.can_preempt(request, pool):
                return False
        was_refused = task in self._kv_cache.waiting
        while not self._kv_cache.allocate_slots(task):
            pool, was_refused = self._kv_cache.waiting[task], True
            if waiters.get(pool, request).precedence < request.precedence:
                return False
            waiters[pool] = request
            if not self._preemptor.preempt_for(task, self._running()):
                return False
        if was_refused:
            waiters.clear()
            waiters |= self._kv_cache.first_waiters()
        return True

    def _preempt_for_cache_op(self) -> bool:
        first = self._kv_cache.first_waiters().values()
        tasks = [task for task in self._cache_ops.tasks if task.request in first]
        return any(self._preemptor.preempt_for(task, self._running()) for task in tasks)

    def _preempt(self, untried: list[BatchQueue]) -> bool:
        """Preempt a request from a stalled pool, or fail one if that is the only way on.

        A pool is stalled when tasks wait for its pages and no step uses it, whatever else runs.
        """
        running = [task for batch in self._in_flight for task, _ in batch[:1]]
        in_use = {table.manager.name for task in running for table in task.sequences}
        in_use.update(*(queue.resources for queue in untried))
        stalled = {pool for pool in set(self._kv_cache.waiting.values()) if pool.name not in in_use}
        if not stalled or self._preemptor.preempt_youngest(stalled):
            return bool(stalled)
        without_slots = {
            task.request
            for queue in self._queues.values()
            if not self._free_slots[queue.node]
            for task in queue.tasks()
            if task.call.sampling and task.slot < 0
        }
        busy = {task.request for task in self._running()}
        busy.update(t.request for queue in untried for t in queue.tasks() if calls.can_step(t))
        return self._preemptor.break_deadlock(stalled, without_slots, busy)

    def _admit_ready_tasks(self, step: SchedulerOutput) -> None:
        """Also drops those that have ended. Either may let further tasks go on."""
        ready, retired = self._dataflow.ready, self._dataflow.retired
        self._cache_ops.schedule()
        while ready or retired:
            while ready:
                task = ready.popleft()
                if isinstance(task, SequenceTask):
                    self._cache_ops.tasks[task] = None
                elif isinstance(task, CallTask) and not task.retired:
                    self._admit(task)
            while retired:
                self._kv_cache.waiting.pop(task := retired.popleft(), None)
                if isinstance(task, CallTask) and task.admitted:
                    self._remove(task, step)
            self._cache_ops.schedule()

    def _admit(self, task: CallTask) -> None:
        if not task.admitted:
            if (adapter := task.request.adapter) and task.call.node in adapter.nodes:
                task.adapter = adapter.number
            self._queue_of(task).place_of(task)[task] = None
            try:
                calls.admit(task, self._limits[task.call.node])
            except RequestError as error:
                self._fail(task, error)
                return
        calls.finish_if_exhausted(self._dataflow, task)
        if task.collected == task.outgrows_at:
            self._preemptor.recompute_as_long(task)

    def _remove(self, task: CallTask, step: SchedulerOutput) -> None:
        queue = self._queue_of(task)
        del queue.place_of(task)[task]
        if task.adapter and not (queue.running or queue.waiting):
            del self._queues[self._key_of(task)]
        task.inputs, task.history = {}, None
        if task.slot >= 0:
            self._free_slots[task.call.node].append(task.slot)
        if task.started:
            step.forget.append(task.id)

    def _queue_of(self, task: CallTask) -> BatchQueue:
        call, limits, key = task.call, self._limits[task.call.node], self._key_of(task)
        if key not in self._queues:
            most = limits.max_batch if call.forward or limits.samples_frames else limits.slots
            max_rows = most if call.shares_steps else 1
            self._queues[key] = BatchQueue(*key[0], call.gathers, max_rows, limits.samples_frames)
        return self._queues[key]

    def _key_of(
        self, task: CallTask
    ) -> tuple[tuple[str, str | None, bool, frozenset[str]], Hashable]:
        """What its queue runs, and what else keeps calls from sharing a step."""
        call, limits = task.call, self._limits[task.call.node]
        causal = all(use.causal for use in call.segments)
        resources = frozenset(use.resource for use in call.segments)
        # Sampling a frame takes too many kernels to run outside the graph of a pure decode step.
        is_apart = limits.samples_frames and call.loop is not None
        adapter = 0 if (call.forward or "forward") in limits.mixes_adapters else task.adapter
        return (call.node, call.forward, causal, resources), (call.shares_steps, is_apart, adapter)

    def _fail(self, task: CallTask, error: Exception) -> None:
        if isinstance(error, RequestError):
            self._dataflow.fail(task.request.id, error.status, str(error))
        else:
            reason = f"node {task.call.node!r} failed: {type(error).__name__}: {error}"
            self._dataflow.fail(task.request.id, 500, reason)
