"""Tracks which tasks can run, hands values and stream items on, and tears requests down."""

import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from mstar.errors import BadRequest
from mstar.kv_cache.manager import CacheManager
from mstar.processing.grammar_compiler import GrammarCompiler
from mstar.protocol import TokenLogprobs
from mstar.scheduler.state import (
    CallTask,
    FutureValue,
    RequestState,
    SequenceOperation,
    SequenceState,
    SequenceTask,
    StreamState,
    Task,
    WindowReader,
)
from mstar.transport import messages as wire
from mstar.transport.messages import CONDUCTOR
from mstar.transport.sampling import PROMPT_SCORES
from mstar.transport.streams import StreamSender


class Dataflow:
    """The scheduler drains `ready` and `retired`, and reports back through `finish`."""

    def __init__(
        self,
        rank: int,
        pools: Mapping[str, CacheManager],
        post: Callable[[int, wire.Message], None],
        grammars: GrammarCompiler | None = None,
        wake: Callable[[], None] = lambda: None,
    ) -> None:
        self._rank = rank
        self._pools = pools
        self._post = post
        self._grammars = grammars
        self._wake = wake
        # Unique across ranks, since a follower runs its leader's tasks beside its own.
        self._task_ids = itertools.count(rank << 48)
        self.requests: dict[int, RequestState] = {}
        # The open requests that came with a priority.
        self.prioritised: set[int] = set()
        # Tasks that have just become free to run, or whose feed has just ended.
        self.ready: deque[Task] = deque()
        self.retired: deque[Task] = deque()
        self.start_import: Callable[[RequestState, wire.Import], None] | None = None
        self._compiled: deque[CallTask] = deque()

    def handle(self, message: wire.Submit | wire.Deliver | wire.Items) -> None:
        request = self._request(message.request)
        if request.cancelled:
            return
        if isinstance(message, wire.Items):
            self._accept(request, message)
        elif isinstance(message, wire.Deliver):
            self.resolve(request, message.value, message.data)
        else:
            request.adapter, request.cache_salt = message.adapter, message.cache_salt
            if message.priority and request.id not in self.prioritised:
                self.prioritised.add(request.id)
                request.priority = message.priority
            for operation in message.operations:
                self._apply(request, operation)
            for stream in request.streams.values():
                if stream.readers:
                    stream.unread.clear()

    def resolve(self, request: RequestState, value: int, data: Any) -> None:
        future = request.values.setdefault(value, FutureValue())
        future.data, future.resolved = data, True
        for rank in future.ranks:
            self._post(rank, wire.Deliver(request.id, value, data))
        for task in future.waiters:
            self._unblock(task)
        future.waiters.clear()
        if future.dropped:
            del request.values[value]

    def emit(
        self,
        task: CallTask,
        items: list[Any],
        logprobs: list[TokenLogprobs] | None = None,
        end: wire.End | None = None,
    ) -> None:
        stream, request = task.emits, task.request
        if stream is None or task.call.emit is None:
            return
        if stream.sample_rate and items:
            now = time.monotonic()
            seconds = (
                sum(math.prod(getattr(item, "shape", [0])) for item in items) / stream.sample_rate
            )
            request.plays_until = max(request.plays_until or now, now) + seconds
        if end and task.reader:
            end.fed_items = task.reader.taken
        index = task.next_index
        task.next_index += len(items)
        stream.sender.put(wire.Items(request.id, task.call.emit, index, items, logprobs, end))

    def send_prompt_scores(self, task: CallTask, scores: bytes) -> None:
        self._post(CONDUCTOR, wire.Deliver(task.request.id, PROMPT_SCORES, scores))

    def unblock_compiled(self) -> None:
        """To follow each `wake`, which the thread that compiled a call's grammar calls."""
        while self._compiled:
            self._unblock(self._compiled.popleft())

    def new_task_id(self) -> int:
        return next(self._task_ids)

    def put_first(self, task: Task) -> None:
        """Make a task of the worker's own go before all else on its sequences."""
        for sequence in task.sequences:
            if sequence.queue:
                sequence.queue[0].blockers += 1
            sequence.queue.appendleft(task)
        task.request.tasks.add(task)
        self.ready.append(task)

    def finish(self, task: Task) -> None:
        """Retire the task and pass its sequences to whatever is next on them."""
        task.request.tasks.remove(task)
        self._retire(task)
        for sequence in task.sequences:
            sequence.queue.popleft()
            if sequence.queue:
                self._unblock(sequence.queue[0])

    def fail(self, request_id: int, status: int, reason: str) -> None:
        if not self._request(request_id).cancelled:
            self._post(CONDUCTOR, wire.Failed(request_id, status, reason))
            self.cancel(request_id)

    def cache_unfinished(self, request_id: int) -> None:
        """Put what its loops have computed into the prefix cache, as at a stop string."""
        for task in self._request(request_id).tasks:
            if isinstance(task, CallTask) and task.history and task.call.loop:
                task.sequences[0].manager.cache_blocks(task.sequences[0])

    def cancel(self, request_id: int) -> None:
        """Stop the request's work and ignore whatever else arrives for it.

        Its pages can go at once: a step that reuses them runs after any step now in flight.
        """
        request = self._request(request_id)
        request.cancelled = True
        self.prioritised.discard(request_id)
        for task in request.tasks:
            self._retire(task)
        for sequence in request.sequences.values():
            sequence.clear()
            sequence.queue.clear()
        for stream in request.streams.values():
            stream.readers.clear()
        for held in (request.tasks, request.sequences, request.streams, request.values):
            held.clear()

    def release(self, request_id: int) -> None:
        del self.requests[request_id]

    def _request(self, request_id: int) -> RequestState:
        if request_id not in self.requests:
            self.requests[request_id] = RequestState(request_id)
        return self.requests[request_id]

    def _apply(self, request: RequestState, operation: wire.Operation) -> None:
        match operation:
            case wire.Call():
                self._add_call(request, operation)
            case wire.Import():
                assert self.start_import
                self.start_import(request, operation)
            case wire.RouteValue(value, rank):
                future = request.values.setdefault(value, FutureValue())
                if future.resolved:
                    self._post(rank, wire.Deliver(request.id, value, future.data))
                else:
                    future.ranks.append(rank)
            case wire.DropValue(value):
                future = request.values.setdefault(value, FutureValue())
                future.dropped = True
                if future.resolved:
                    del request.values[value]
            case wire.RouteStream(stream_id, ranks, sample_rate):
                stream = self._stream(request, stream_id)
                if sample_rate:
                    stream.sample_rate = sample_rate
                    request.plays_until = request.plays_until or time.monotonic()
                stream.sender.route(ranks)
            case _:
                self._add_sequence_task(request, operation)

    def _add_call(self, request: RequestState, call: wire.Call) -> None:
        sequences = [self._sequence(request, use.sequence, use.resource) for use in call.segments]
        task = CallTask(id=self.new_task_id(), request=request, sequences=sequences, call=call)
        if call.emit is not None:
            task.emits, task.next_index = self._stream(request, call.emit), call.first_index
        if call.loop and call.loop.feed:
            task.reader = WindowReader(call.loop.feed)
            stream = self._stream(request, call.loop.feed.stream)
            stream.readers.append(task)
            for items in stream.unread:
                task.reader.push(items)
        values = call.token_values()
        for ids in call.refs.values():
            values += ids if isinstance(ids, list) else [ids]
        task.blockers += self._awaits_grammar(task)
        self._add(task, values)

    def _awaits_grammar(self, task: CallTask) -> bool:
        """A call stays out of the steps until its grammar has compiled, so that no other waits."""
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

    def _add_sequence_task(self, request: RequestState, operation: SequenceOperation) -> None:
        if isinstance(operation, wire.Fork):
            ids = [operation.source, operation.target]
        else:
            ids = [operation.sequence]
        sequences = [self._sequence(request, sequence, operation.resource) for sequence in ids]
        task = SequenceTask(
            id=self.new_task_id(), request=request, sequences=sequences, operation=operation
        )
        self._add(task, [operation.value] if isinstance(operation, wire.MoveIn) else [])

    def _add(self, task: Task, value_ids: Iterable[int]) -> None:
        task.request.tasks.add(task)
        task.values = {
            value: task.request.values.setdefault(value, FutureValue()) for value in value_ids
        }
        task.blockers += 1
        for future in task.values.values():
            if not future.resolved:
                future.waiters.append(task)
                task.blockers += 1
        for sequence in task.sequences:
            task.blockers += bool(sequence.queue)
            sequence.queue.append(task)
        self._unblock(task)

    def _unblock(self, task: Task) -> None:
        task.blockers -= 1
        if not task.blockers:
            self.ready.append(task)

    def _retire(self, task: Task) -> None:
        task.retired = True
        task.values.clear()
        self.retired.append(task)

    def _sequence(self, request: RequestState, sequence: int, resource: str) -> SequenceState:
        if sequence not in request.sequences:
            request.sequences[sequence] = SequenceState(self._pools[resource])
        return request.sequences[sequence]

    def _stream(self, request: RequestState, stream: int) -> StreamState:
        if stream not in request.streams:
            request.streams[stream] = StreamState(StreamSender(self._send_items))
        return request.streams[stream]

    def _send_items(self, rank: int, items: wire.Items) -> None:
        if rank == self._rank:
            self.handle(items)
        else:
            self._post(rank, items)

    def _accept(self, request: RequestState, arrived: wire.Items) -> None:
        stream = self._stream(request, arrived.stream)
        for items in stream.receiver.accept(arrived):
            if not stream.readers:
                stream.unread.append(items)
            for task in stream.readers:
                if task.reader and not task.retired:
                    task.reader.push(items)
                    if items.end and not task.blockers:
                        self.ready.append(task)
