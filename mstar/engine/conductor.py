"""Owns the workers and the requests that run on them."""

import asyncio
import itertools
import logging
import os
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from mstar.deployment import Deployment
from mstar.engine.adapters import AdapterRegistry
from mstar.engine.inputs.admission import AdmissionQueue
from mstar.engine.router import Router
from mstar.engine.run import Run
from mstar.engine.stats_collector import StatsCollector
from mstar.engine.workers.pool import WorkerPool
from mstar.errors import RequestError, StartupError
from mstar.graph import Options, Prompt
from mstar.heap import return_freed_memory
from mstar.telemetry.recorder import Recorder
from mstar.telemetry.trace import Trace
from mstar.transport import messages as wire
from mstar.transport.arena import create_segment
from mstar.transport.codec import BFloat16, Codec, HostArray
from mstar.transport.mailbox import Mailbox
from mstar.transport.messages import CONDUCTOR
from mstar.transport.settings import Transport

log = logging.getLogger(__name__)

Listener = Callable[[int, wire.KVEvents | wire.StepReport | wire.PeersLost], None]

# How long the engine is idle before it gives freed memory back.
IDLE_TRIM_SECONDS = 3


def _refuse(value: Any) -> HostArray:
    raise TypeError(f"a {type(value).__name__} cannot be sent to a worker")


def _as_numpy(array: HostArray) -> Any:
    return array.to_float32() if isinstance(array, BFloat16) else array


class Conductor:
    def __init__(self, deployment: Deployment, folder: Path, transport: Transport) -> None:
        self.workers = WorkerPool(deployment, folder, transport, self._post, self)
        self._deployment = deployment
        self._ranks = deployment.placement.ranks
        self._loop = asyncio.get_running_loop()
        self._segments = {rank: create_segment() for rank in (CONDUCTOR, *self._ranks)}
        self._mailbox = Mailbox(
            folder, CONDUCTOR, Codec(CONDUCTOR, self._segments, _refuse, _as_numpy)
        )
        self._router = Router(self.workers.down)
        self._stats: StatsCollector | None = None
        self._trim_timer: asyncio.TimerHandle | None = None
        self._listener: Listener | None = None
        self._numbers = itertools.count()
        self._flush_scheduled = False
        self._closed = False
        self._max_live_calls = deployment.config.max_concurrent_requests
        self._cancel_acks: dict[int, dict[int, wire.CancelAck]] = {}
        self._stats_waiters: dict[int, deque[asyncio.Future[Any]]] = defaultdict(deque)
        self.adapters = AdapterRegistry(deployment.config, deployment.placement, folder, self._post)
        # Running, or draining until every worker has acknowledged the cancel.
        self.admitted: dict[int, Run] = {}
        self.waiting = AdmissionQueue(deployment.config, self.admitted)
        self.failure: str | None = None
        self.failed = asyncio.Event()

    @property
    def running(self) -> int:
        return len(self.admitted) - len(self._cancel_acks)

    @property
    def is_full(self) -> bool:
        return self.running + len(self.waiting) >= self._max_live_calls

    def count_states(self) -> dict[str, int]:
        draining = len(self._cancel_acks)
        return {"waiting": len(self.waiting), "running": self.running, "draining": draining}

    def watch(self, recorder: Recorder) -> None:
        """Measure every request that has a trace, from now on."""
        deployment = self._deployment
        usual_output = deployment.model.output_modalities[0]
        recorder.start(deployment.config.model, self._ranks, usual_output, self.count_states)
        self._stats = StatsCollector(recorder, deployment, self.admitted, self._post_if_up)
        self._stats.enable(self._ranks)
        if recorder.settings.measures_all:
            self._mailbox.time_transfers(self._stats.take_transfer, recorder.settings.profiles)

    def subscribe_kv_events(self, listener: Listener) -> None:
        """Forward the KV events of the cache that prompts go into, from now on."""
        self._listener = listener
        self._subscribe(self.workers.up)

    async def spawn_workers(self, nvtx: bool) -> None:
        self._loop.add_reader(self._mailbox.fileno(), self._receive_messages)
        self._receive_messages()
        await self.workers.spawn(self._segments, nvtx)

    async def wait_until_ready(self) -> None:
        await self.workers.wait_until_ready()
        if self.failure:
            raise StartupError(self.failure)
        readies = self.workers.ready.values()
        self._deployment.model.on_cpu = all(ready.device.startswith("CPU") for ready in readies)
        for ready in readies:
            self._deployment.dtype = ready.dtype
            self.adapters.add_layers(ready.lora_layers)
        self._fit_limits()

    def submit(
        self,
        prompt: Prompt,
        options: Options,
        output_modalities: list[str],
        trace: Trace | None,
        handoff: Any,
        adapter: wire.Adapter | None,
    ) -> Run:
        """The run takes over the caller's hold on `adapter`."""
        if self.failure:
            raise RequestError(self.failure, 503)
        number = next(self._numbers)
        run = Run(
            number,
            self._deployment,
            prompt,
            options,
            self._router,
            output_modalities,
            self._post,
            self._tear_down,
            handoff,
            adapter,
        )
        if self._stats and trace:
            self._stats.follow(run, trace)
        self.waiting.add(run)
        self._admit()
        return run

    async def worker_stats(self) -> dict[int, wire.WorkerStats]:
        if self.failure:
            raise RequestError(self.failure, 503)
        futures = {rank: self._loop.create_future() for rank in self.workers.up}
        for rank, future in futures.items():
            self._stats_waiters[rank].append(future)
            self._post(rank, wire.GetStats())
        replies = zip(futures, await asyncio.gather(*futures.values()), strict=True)
        return {rank: stats for rank, stats in replies if stats}

    async def close(self) -> None:
        self._fail_all_requests("the server is shutting down")
        self._closed = True
        self._loop.remove_reader(self._mailbox.fileno())
        await self.workers.close()
        self._mailbox.close()
        for descriptor in self._segments.values():
            os.close(descriptor)

    def on_replica_lost(self, lost: wire.PeersLost, reason: str) -> None:
        self._mailbox.forget(lost)
        self.adapters.on_lost(lost.ranks, reason)
        self._fit_limits()
        for rank in lost.ranks:
            self._router.forget(rank)
            if self._listener:
                self._listener(rank, lost)
            for future in self._stats_waiters.pop(rank, ()):
                if not future.done():
                    future.set_result(None)
        if self._stats:
            self._stats.on_lost(lost.ranks)
        for run in [run for run in self.admitted.values() if run.uses(lost.ranks)]:
            run.ranks.difference_update(lost.ranks)
            if (replies := self._cancel_acks.get(run.number)) is None:
                run.end(RequestError(f"{reason}; retry the request", 503))
            else:
                for rank in lost.ranks:
                    replies.pop(rank, None)
                self._release_if_acked(run)

    async def restore_replica(self, ranks: tuple[int, ...]) -> None:
        await self.adapters.restore(ranks)

    def on_replica_back(self, ranks: tuple[int, ...]) -> None:
        self._fit_limits()
        if self._listener:
            self._subscribe(ranks)
        if self._stats:
            self._stats.on_back(ranks)

    def on_fatal_error(self, reason: str) -> None:
        if self.workers.has_started:
            log.error("The engine cannot go on: %s", reason)
        self._fail_all_requests(reason)

    def _subscribe(self, ranks: Collection[int]) -> None:
        node, cache = self._deployment.prompt_cache()
        replicas = self._deployment.placement.replicas
        prefilling = {instance.leader for instance in replicas[node.name, node.prefill.name]}
        leaders = {i.leader for walk in node.walk_names for i in replicas[node.name, walk]}
        for rank in leaders.intersection(ranks):
            self._post(rank, wire.SubscribeKVEvents(node.name, cache.name, rank in prefilling))

    def _fit_limits(self) -> None:
        """To the workers that are up. A live call that found no room would wait with no answer."""
        model, down = self._deployment.model, self.workers.down
        replicas = self._deployment.placement.replicas.values()
        serving = [[i for i in copies if i.leader not in down] for copies in replicas]
        self._max_live_calls = self._deployment.config.max_concurrent_requests
        for rank in self.workers.up:
            ready = self.workers.ready[rank]
            for cache, tokens in ready.capacity.items():
                model.capacity[cache] = min(tokens, model.capacity.get(cache, tokens))
            copies = min(len(copies) for copies in serving if any(rank in i.ranks for i in copies))
            most = (ready.max_sequences or 0) * copies
            if model.client_streams and 0 < most < self._max_live_calls:
                self._max_live_calls = most
                log.info("Worker %d limits the server to %d live calls", rank, most)

    def _admit(self) -> None:
        while run := self.waiting.take():
            self.admitted[run.number] = run
            if run.trace:
                run.trace.dispatched, run.trace.on_workers = time.perf_counter(), True
            run.start()

    def _tear_down(self, run: Run) -> None:
        """Every request ends here, however it ended: Cancel, CancelAck from all, then Release."""
        if self.waiting.pop(run.number, None) or self.failure:
            self.adapters.release(run.adapter)
            return
        self._cancel_acks[run.number] = {}
        for rank in run.ranks:
            self._post(rank, wire.Cancel(run.number))
        self._release_if_acked(run)

    def _release_if_acked(self, run: Run) -> None:
        replies = self._cancel_acks[run.number]
        if len(replies) < len(run.ranks):
            return
        for rank in run.ranks:
            frames = {peer: reply.last_frames.get(rank, 0) for peer, reply in replies.items()}
            self._post(rank, wire.Release(run.number, frames))
        del self._cancel_acks[run.number], self.admitted[run.number]
        self.adapters.release(run.adapter)
        if self._stats:
            self._stats.on_released(run, replies)
        self._admit()
        if not self.admitted:
            if self._trim_timer:
                self._trim_timer.cancel()
            self._trim_timer = self._loop.call_later(IDLE_TRIM_SECONDS, self._trim_memory)

    def _trim_memory(self) -> None:
        if not (self.admitted or self.failure):
            return_freed_memory()
            for rank in self.workers.up:
                self._post(rank, wire.TrimMemory())

    def _post_if_up(self, rank: int, message: wire.Message) -> None:
        if rank not in self.workers.down:
            self._post(rank, message)

    def _post(self, rank: int, message: wire.Message) -> None:
        self._mailbox.post(rank, message)
        if not self._flush_scheduled:
            self._flush_scheduled = True
            self._loop.call_soon(self._flush_messages)

    def _flush_messages(self) -> None:
        self._flush_scheduled = False
        if self._closed:
            return
        for message, error in self._mailbox.flush():
            if run := self.admitted.get(getattr(message, "request", -1)):
                run.end(RequestError(f"the model failed: {error}"))

    def _receive_messages(self) -> None:
        for rank, message in self._mailbox.receive():
            if self.failure:
                continue
            match message:
                case wire.Items() | wire.Deliver() | wire.Failed():
                    if run := self.admitted.get(message.request):
                        run.receive(message)
                case wire.CancelAck(request):
                    self._cancel_acks[request][rank] = message
                    self._release_if_acked(self.admitted[request])
                case wire.AdapterLoaded():
                    self.adapters.receive(rank, message)
                case wire.WorkerStats():
                    if not (future := self._stats_waiters[rank].popleft()).done():
                        future.set_result(message)
                case wire.KVEvents() | wire.StepReport() if self._listener:
                    self._listener(rank, message)
                case wire.MetricsReport() if self._stats:
                    self._stats.take_report(rank, message)
                case wire.Transfer() if self._stats:
                    self._stats.take_transfer(message)
                case _:
                    self.workers.receive(rank, message)
        # Acknowledges any tensors that were pulled.
        self._flush_messages()

    def _fail_all_requests(self, reason: str) -> None:
        self.failure = self.failure or reason
        self.adapters.fail(self.failure)
        self.workers.halt()
        for run in [*self.waiting.values(), *self.admitted.values()]:
            run.end(RequestError(self.failure, 503))
            if self._stats:
                self._stats.on_released(run, {})
        for waiters in self._stats_waiters.values():
            while waiters:
                if not (future := waiters.pop()).done():
                    future.set_exception(RequestError(self.failure, 503))
        self.admitted.clear()
        self._cancel_acks.clear()
        self.failed.set()
