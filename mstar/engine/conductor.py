"""Owns the workers and the requests that run on them."""

import asyncio
import itertools
import logging
import os
import time
from collections import defaultdict, deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mstar.deployment import Deployment, WorkerSpec
from mstar.engine.adapters import AdapterRegistry
from mstar.engine.inputs.admission import AdmissionQueue
from mstar.engine.router import Router
from mstar.engine.run import Run
from mstar.engine.stats_collector import StatsCollector
from mstar.engine.workers.heartbeat import Heartbeat
from mstar.engine.workers.mps import Mps
from mstar.engine.workers.supervisor import Supervisor
from mstar.engine.workers.transports import choose_transports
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

Listener = Callable[[int, wire.KVEvents | wire.StepReport], None]

# How long the engine is idle before it gives freed memory back.
IDLE_TRIM_SECONDS = 3


def _refuse(value: Any) -> HostArray:
    raise TypeError(f"a {type(value).__name__} cannot be sent to a worker")


def _as_numpy(array: HostArray) -> Any:
    return array.to_float32() if isinstance(array, BFloat16) else array


class Conductor:
    def __init__(self, deployment: Deployment, folder: Path, transport: Transport) -> None:
        self._transport, self._handoff_transport = choose_transports(
            transport, deployment.placement, deployment.role is not None
        )
        self._deployment = deployment
        self._folder = folder
        self._ranks = deployment.placement.ranks
        self._loop = asyncio.get_running_loop()
        self._segments = {rank: create_segment() for rank in (CONDUCTOR, *self._ranks)}
        self._mailbox = Mailbox(
            folder, CONDUCTOR, Codec(CONDUCTOR, self._segments, _refuse, _as_numpy)
        )
        self._router = Router()
        self._stats: StatsCollector | None = None
        self._heartbeat: Heartbeat | None = None
        self._trim_timer: asyncio.TimerHandle | None = None
        self._listener: Listener | None = None
        self._numbers = itertools.count()
        self._flush_scheduled = False
        self._closed = False
        self._max_live_calls = deployment.config.max_concurrent_requests
        self._ready: dict[int, wire.Ready] = {}
        self._startup_done = asyncio.Event()
        self._cancel_acks: dict[int, dict[int, wire.CancelAck]] = {}
        self._stats_waiters: dict[int, deque[asyncio.Future[wire.WorkerStats]]] = defaultdict(deque)
        self._mps = Mps(self._on_fatal_error)
        self.supervisor = Supervisor(self._on_fatal_error)
        self.adapters = AdapterRegistry(deployment.config, deployment.placement, self._post)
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
        self._stats = StatsCollector(recorder, deployment, self.admitted, self._post)
        if recorder.settings.measures_all:
            self._mailbox.time_transfers(self._stats.take_transfer, recorder.settings.profiles)

    def subscribe_kv_events(self, listener: Listener) -> None:
        """Forward the KV events of the cache that prompts go into, from now on."""
        self._listener = listener
        node, cache = self._deployment.prompt_cache()
        replicas = self._deployment.placement.replicas
        prefilling = {instance.leader for instance in replicas[node.name, node.prefill.name]}
        for rank in {i.leader for walk in node.walk_names for i in replicas[node.name, walk]}:
            self._post(rank, wire.SubscribeKVEvents(node.name, cache.name, rank in prefilling))

    async def spawn_workers(self, nvtx: bool) -> None:
        variables = await self._mps.start() if self._deployment.config.mps else {}
        self._loop.add_reader(self._mailbox.fileno(), self._receive_messages)
        self._receive_messages()
        checkpoint = self._deployment.model.checkpoint
        for rank in self._ranks:
            spec = WorkerSpec(
                rank=rank,
                config=self._deployment.config,
                checkpoint_folder=str(checkpoint.folder),
                random_weights=checkpoint.random,
                socket_folder=str(self._folder),
                segments=self._segments,
                log_level=log.getEffectiveLevel(),
                transport=self._transport,
                nvtx=nvtx,
                role=self._deployment.role,
                handoff_transport=self._handoff_transport,
            )
            self.supervisor.spawn(spec, len(self._ranks), variables)

    async def wait_until_ready(self) -> None:
        await self._startup_done.wait()
        if self.failure:
            raise StartupError(self.failure)
        model = self._deployment.model
        model.on_cpu = all(ready.device.startswith("CPU") for ready in self._ready.values())
        capacity = model.capacity
        for ready in self._ready.values():
            self._deployment.dtype = ready.dtype
            self.adapters.add_layers(ready.lora_layers)
            for cache, tokens in ready.capacity.items():
                capacity[cache] = min(tokens, capacity.get(cache, tokens))
        if self._deployment.model.client_streams:
            self._limit_live_calls()
        self._heartbeat = Heartbeat(
            self._deployment.config,
            {rank: process.pid for rank, process in self.supervisor.processes.items()},
            lambda rank: self._post(rank, wire.Ping()),
            self._on_fatal_error,
        )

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
        futures = [self._loop.create_future() for _ in self._ranks]
        for rank, future in zip(self._ranks, futures, strict=True):
            self._stats_waiters[rank].append(future)
            self._post(rank, wire.GetStats())
        return dict(zip(self._ranks, await asyncio.gather(*futures), strict=True))

    async def close(self) -> None:
        self._fail_all_requests("the server is shutting down")
        self._closed = True
        self._loop.remove_reader(self._mailbox.fileno())
        await self.supervisor.stop()
        await self._mps.stop()
        self._mailbox.close()
        for descriptor in self._segments.values():
            os.close(descriptor)

    def _limit_live_calls(self) -> None:
        """A live call that found no room for its state would wait with no answer."""
        replicas = self._deployment.placement.replicas.values()
        for rank, ready in self._ready.items():
            copies = min(len(copies) for copies in replicas if any(rank in i.ranks for i in copies))
            if ready.max_sequences and ready.max_sequences * copies < self._max_live_calls:
                self._max_live_calls = ready.max_sequences * copies
                log.info("Worker %d limits the server to %d live calls", rank, self._max_live_calls)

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
            for rank in self._ranks:
                self._post(rank, wire.TrimMemory())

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
                case wire.Ping() if self._heartbeat:
                    self._heartbeat.on_pong(rank)
                case wire.WorkerStats():
                    if not (future := self._stats_waiters[rank].popleft()).done():
                        future.set_result(message)
                case wire.KVEvents() | wire.StepReport() if self._listener:
                    self._listener(rank, message)
                case wire.MetricsReport() if self._stats:
                    self._stats.take_report(rank, message)
                case wire.Transfer() if self._stats:
                    self._stats.take_transfer(message)
                case wire.Progress(text):
                    log.info("Worker %d: %s", rank, text)
                case wire.StartupFailed(reason):
                    self._fail_all_requests(f"worker {rank}: {reason}")
                case wire.Ready(device, capacity):
                    sizes = "".join(
                        f"; {name} holds {n} tokens a sequence" for name, n in capacity.items()
                    )
                    log.info("Worker %d: ready on %s%s", rank, device, sizes)
                    self._ready[rank] = message
                    if len(self._ready) == len(self._ranks):
                        self._startup_done.set()
        # Acknowledges any tensors that were pulled.
        self._flush_messages()

    def _on_fatal_error(self, reason: str) -> None:
        log.error("The engine cannot go on: %s", reason)
        self._fail_all_requests(reason)
        # A frontend may stay up to report it, and should not hold the GPUs meanwhile.
        self.supervisor.kill()

    def _fail_all_requests(self, reason: str) -> None:
        self.failure = self.failure or reason
        self.adapters.fail(self.failure)
        if self._heartbeat:
            self._heartbeat.stop()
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
        self._startup_done.set()
        self.failed.set()
