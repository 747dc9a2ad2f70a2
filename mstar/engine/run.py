"""One request inside the conductor: its program, its outputs and its live input."""

import asyncio
import logging
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from mstar.config.placement import Instance
from mstar.deployment import Deployment
from mstar.engine.handoff import DividedRequest
from mstar.engine.router import Router
from mstar.errors import Aborted, RequestError
from mstar.graph import Attention, Options, Prompt, Ref, Request, Stream, TextPrompt
from mstar.graph.handles import Collected
from mstar.graph.request import CURRENT
from mstar.telemetry.trace import Trace
from mstar.telemetry.transfer_labels import TransferLabels
from mstar.transport import messages as wire
from mstar.transport.messages import CONDUCTOR
from mstar.transport.sampling import PROMPT_SCORES
from mstar.transport.streams import StreamReceiver, StreamSender

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Output:
    modality: str
    # What each of its chunks must say, even an empty one.
    metadata: dict[str, Any]
    end: wire.End | None = None
    # What has arrived and the client has not read yet.
    unread: deque[wire.Items] = field(default_factory=deque)
    # What has arrived while an earlier output of this modality is still open.
    held: list[wire.Items] = field(default_factory=list)


def _size(message: wire.Items) -> int:
    """With what CPython takes for the message, each item and each alternative."""
    alternatives = sum(1 + len(entry.top) for entry in message.logprobs or ())
    return 200 + sum(40 + getattr(item, "nbytes", 0) for item in message.items) + 120 * alternatives


class Run:
    """Ends when the program has returned and all its outputs have ended, or at a failure."""

    def __init__(
        self,
        number: int,
        deployment: Deployment,
        prompt: Prompt,
        options: Options,
        router: Router,
        output_modalities: list[str],
        post: Callable[[int, wire.Message], None],
        on_end: Callable[["Run"], None],
        handoff: Any = None,
        adapter: wire.Adapter | None = None,
    ) -> None:
        model = deployment.model
        self.number = number
        self.options = options
        self.adapter = adapter
        self.prompt_tokens = prompt.prompt_tokens
        # How to read the text, which is still needed when the prompt has been let go.
        self.reasoning = prompt.reasoning if isinstance(prompt, TextPrompt) else None
        self.shown_tokens = prompt.shown_tokens if isinstance(prompt, TextPrompt) else {}
        self._prompt: Prompt | None = prompt
        self.outputs: list[Output] = []
        # The `PROMPT_SCORES` that the client has not read yet.
        self.prompt_scores: deque[bytes] = deque()
        # The workers that know of this request, and so take part in its teardown.
        self.ranks: set[int] = set()
        self.ended = False
        self.error: RequestError | None = None
        self.changed = asyncio.Event()
        self.on_end: list[Callable[[Run], object]] = [on_end]
        # Only for metrics, a profile or a timeline.
        self.trace: Trace | None = None
        self.edges: TransferLabels | None = None
        self._deployment = deployment
        self._router = router
        self._chosen: dict[tuple[Instance, ...], int] = {}
        self._post = post
        self._loop = asyncio.get_running_loop()
        self._program: asyncio.Task[None] | None = None
        self._program_returned = False
        self._flush_scheduled = False
        self._collecting: dict[int, Collected] = {}
        self._values: dict[int, asyncio.Future[Any]] = defaultdict(self._loop.create_future)
        self._dropped_values: set[int] = set()
        self._readers: dict[int, list[Output]] = {}
        # Per modality, the outputs from the first one that is still open.
        self._output_queues: dict[str, deque[Output]] = {}
        self._turns: deque[tuple[list[Output], asyncio.Future[None]]] = deque()
        self._outputs_in_turns = 0
        self._inlets: dict[int, StreamReceiver] = {}
        self._outlets: dict[int, StreamSender] = {}
        states = {n: r for n, r in model.resources.items() if not isinstance(r, Attention)}
        self._handoff = handoff
        kind = DividedRequest if deployment.role else Request
        self.request = kind(self, options, output_modalities, states, model.client_streams)

    def start(self) -> None:
        self._program = self._loop.create_task(self._run_program())

    def end(self, error: RequestError | None = None) -> None:
        if self.ended:
            return
        self.ended, self.error = True, error
        for pending in (self._program, *self._values.values()):
            if pending:
                pending.cancel()
        # The run and its request refer to each other, so decoded media would otherwise linger.
        self._prompt = self._program = None
        self.request._take_operations()
        while self._chosen:
            self._router.release(self._chosen.popitem()[1])
        self._values.clear()
        self._outlets.clear()
        self.changed.set()
        while self.on_end:
            self.on_end.pop()(self)

    def abort(self) -> None:
        self.end(Aborted())

    def unread_bytes(self) -> int:
        """An estimate from one message of each output, so that a token pays nothing for it."""
        waiting = (output.unread for output in self.outputs if output.unread)
        sizes = (len(unread) * _size(unread[(len(unread) - 1) // 2]) for unread in waiting)
        return sum(sizes) + sum(map(len, self.prompt_scores))

    def discard_output(self) -> None:
        self.prompt_scores.clear()
        for output in self.outputs:
            output.unread.clear()
            output.held.clear()

    def close_output(self, output: Output, end: wire.End) -> None:
        output.end = end
        self._release_outputs()

    def write(self, stream: Stream, items: list[Any], end: wire.End | None = None) -> None:
        """Add to a stream whose producer is the conductor."""
        index = stream.next_index
        stream.next_index += len(items)
        self._outlet(stream.id).put(wire.Items(self.number, stream.id, index, items, None, end))

    def receive(self, message: wire.Deliver | wire.Items | wire.Failed) -> None:
        if self.ended:
            return
        if isinstance(message, wire.Items):
            for items in self._inlets[message.stream].accept(message):
                if outputs := self._readers.get(message.stream):
                    self._deliver(outputs, items)
                if not self.ended and (collected := self._collecting.get(message.stream)):
                    collected._add(items)
                    if items.end:
                        del self._collecting[message.stream]
                        self._values.pop(message.stream).set_result(collected)
        elif isinstance(message, wire.Deliver) and message.value == PROMPT_SCORES:
            self.prompt_scores.append(message.data)
            self.changed.set()
        elif isinstance(message, wire.Deliver):
            self._values[message.value].set_result(message.data)
            if message.value in self._dropped_values:
                self._dropped_values.remove(message.value)
                del self._values[message.value]
        else:
            self.end(RequestError(message.reason, message.status))

    def rank_of(self, node: str, walk: str) -> int:
        """A request stays with the replica that it first gets."""
        replicas = self._deployment.placement.replicas[node, walk]
        if replicas not in self._chosen:
            prompt, tokens = self._prompt, []
            cached = self._deployment.caches_prefixes(node, replicas[0])
            if isinstance(prompt, TextPrompt) and cached and self.request._reuses_prefixes:
                tokens = [hash((prompt.media_key, self.adapter, self.options.cache_salt))]
                tokens += prompt.ids
            self._chosen[replicas] = self._router.acquire(replicas, tokens)
        return self._chosen[replicas]

    def uses(self, ranks: tuple[int, ...]) -> bool:
        return not {*self.ranks, *self._chosen.values()}.isdisjoint(ranks)

    def is_placed(self, node: str) -> bool:
        return node in self._deployment.placement.nodes

    def expect_items(self, stream: int) -> Awaitable[Collected]:
        self._collecting.setdefault(stream, Collected())
        self._inlets.setdefault(stream, StreamReceiver())
        return self.expect_value(stream)

    def expect_value(self, value: int) -> Awaitable[Any]:
        return asyncio.shield(self._values[value])

    def add_output(self, modality: str, source: Any, metadata: dict[str, Any]) -> None:
        output = Output(modality, metadata)
        self.outputs.append(output)
        self._output_queues.setdefault(modality, deque()).append(output)

        def deliver_whole(value: Any) -> None:
            self._deliver([output], wire.Items(self.number, 0, 0, [value], None, wire.End("stop")))

        if isinstance(source, Stream):
            self._readers.setdefault(source.id, []).append(output)
            self._inlets.setdefault(source.id, StreamReceiver())
        elif isinstance(source, Ref):
            self._values[source.id].add_done_callback(
                lambda future: None if future.cancelled() else deliver_whole(future.result())
            )
        else:
            deliver_whole(source)

    def end_streams(self, streams: list[Stream]) -> None:
        self._flush()
        for stream in streams:
            self.write(stream, [], wire.End("stop"))

    def outputs_so_far(self) -> Awaitable[object]:
        """Done when the outputs named since the last call have ended."""
        finished = self._loop.create_future()
        self._turns.append((self.outputs[self._outputs_in_turns :], finished))
        self._outputs_in_turns = len(self.outputs)
        self._release_outputs()
        return finished

    def spare_turns(self) -> int:
        """Work ahead takes the sampler slots of requests yet to come, so it gets only half."""
        load = max(map(self._router.load, self._chosen.values()), default=1)
        return max(0, self._deployment.config.max_concurrent_requests // (2 * load) - 1)

    def flush_soon(self) -> None:
        # A handle's finaliser calls this, from whichever thread the collector runs in.
        if not (self._flush_scheduled or self.ended or self._loop.is_closed()):
            self._flush_scheduled = True
            self._loop.call_soon_threadsafe(self._flush)

    async def _run_program(self) -> None:
        CURRENT.set(self.request)
        try:
            if isinstance(self.request, DividedRequest):
                await self.request.run(self._deployment, self._prompt, self._handoff, self.adapter)
            else:
                await self._deployment.model.run(self.request, self._prompt)
        except RequestError as error:
            self.end(error)
        except Exception as error:
            log.exception("A request program failed")
            self.end(RequestError(f"the model failed: {type(error).__name__}: {error}"))
        else:
            self._program_returned = True
            self.end_streams(self.request._unended_streams())
            self._end_if_complete()

    def _flush(self) -> None:
        self._flush_scheduled = False
        if self.ended:
            return
        by_rank = self.request._take_operations()
        own = by_rank.pop(CONDUCTOR, [])
        timeline = bool(self.trace and self.trace.complete)
        terms = timeline, self.adapter, self.options.priority, self.options.cache_salt
        for rank, operations in by_rank.items():
            self.ranks.add(rank)
            if self.edges:
                self.edges.note(rank, operations)
            self._post(rank, wire.Submit(self.number, operations, *terms))
        for operation in own:
            if isinstance(operation, wire.RouteStream):
                self._outlet(operation.stream).route(operation.ranks)
            elif isinstance(operation, wire.DropValue) and not self.ended:
                if self._values[operation.value].done():
                    del self._values[operation.value]
                else:
                    self._dropped_values.add(operation.value)

    def _outlet(self, stream: int) -> StreamSender:
        if stream not in self._outlets:
            self._outlets[stream] = StreamSender(self._send_items)
        return self._outlets[stream]

    def _send_items(self, rank: int, items: wire.Items) -> None:
        if rank == CONDUCTOR:
            self.receive(items)
        elif not self.ended:
            self._post(rank, items)

    def _deliver(self, outputs: list[Output], items: wire.Items) -> None:
        for output in outputs:
            if output.end is None:
                output.held.append(items)
                output.end = items.end
        self._release_outputs()

    def _release_outputs(self) -> None:
        if self.ended:
            return
        for queue in self._output_queues.values():
            while queue:
                queue[0].unread += queue[0].held
                queue[0].held.clear()
                if not queue[0].end:
                    break
                queue.popleft()
        while self._turns and all(output.end for output in self._turns[0][0]):
            self._turns.popleft()[1].set_result(None)
        self.changed.set()
        self._end_if_complete()

    def _end_if_complete(self) -> None:
        if self._program_returned and not any(self._output_queues.values()):
            self.end()
