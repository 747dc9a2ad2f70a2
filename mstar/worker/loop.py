"""The worker's one thread."""

from time import perf_counter

from torch import OutOfMemoryError, Tensor

from mstar.distributed.kv_connector import KVConnector
from mstar.heap import return_freed_memory
from mstar.scheduler.dataflow import Dataflow
from mstar.scheduler.scheduler import Scheduler
from mstar.transport import messages as wire
from mstar.transport.mailbox import Mailbox
from mstar.transport.messages import CONDUCTOR
from mstar.worker.kv_events import KVEventPublisher
from mstar.worker.loader import Loaded
from mstar.worker.step_metrics import StepMetrics, TimedStep


class Worker:
    def __init__(
        self, rank: int, mailbox: Mailbox, loaded: Loaded, connector: KVConnector | None
    ) -> None:
        self._connector = connector
        self._mailbox = mailbox
        self._executor = loaded.runner
        self._pools = loaded.pools
        self._tp_group = loaded.tp_group
        self._adapters, self._wake = loaded.adapters, mailbox.waker()
        post = (connector or mailbox).post
        self._dataflow = Dataflow(rank, loaded.pools, post, loaded.grammars, self._wake)
        self._dataflow.start_import = connector.start_import if connector else None
        self._scheduler = Scheduler(
            self._dataflow, loaded.limits, loaded.max_batch_tokens, Tensor.cpu
        )
        self._metrics = StepMetrics(self._scheduler, self._dataflow, loaded.caches)
        self._last_end = 0.0
        self._kv_events: KVEventPublisher | None = None
        self._releases: list[wire.Release] = []

    def serve(self, runs_ahead: bool) -> None:
        """Schedule and launch step N+1 while the device runs step N, then collect N."""
        running = None
        while True:
            self._receive_messages()
            launched = self._launch_step() if runs_ahead or not running else None
            if running:
                self._finish_step(running)
            if self._kv_events:
                self._kv_events.publish_events()
            if self._send_messages() and not (running or launched):
                self._mailbox.wait()
            running = launched

    def _launch_step(self) -> TimedStep | None:
        scheduling = perf_counter()
        if not (scheduled := self._scheduler.schedule()):
            return None
        start = perf_counter()
        if message := self._tp_group.share(scheduled):
            for rank in self._tp_group.followers:
                self._mailbox.post(rank, message)
            self._send_messages()
        launched, batch = self._executor.launch(scheduled), self._scheduler.latest_batch
        step = TimedStep(launched, batch, start, start - scheduling, perf_counter() - start)
        if self._kv_events:
            self._kv_events.after_launch(scheduled, step)
        return step

    def _finish_step(self, step: TimedStep) -> None:
        result, collected = self._executor.collect(step.launched), perf_counter()
        self._scheduler.update_from_output(result)
        step.finish(collected, end := perf_counter(), self._last_end)
        self._last_end = end
        self._metrics.record(step)
        if self._kv_events:
            self._kv_events.after_step(step)

    def _receive_messages(self) -> None:
        for _, message in self._mailbox.receive():
            match message:
                case wire.Submit(request, timeline=True):
                    self._metrics.timelines.add(request)
                    self._dataflow.handle(message)
                case wire.Submit() | wire.Deliver() | wire.Items():
                    self._dataflow.handle(message)
                case wire.ExecuteStep():
                    self._executor.launch(self._tp_group.adopt(message))
                case wire.Failed(request, status, reason):
                    self._dataflow.fail(request, status, reason)
                case wire.Cancel(request):
                    self._dataflow.cache_unfinished(request)
                    self._dataflow.cancel(request)
                    timings = self._metrics.take_timings(request)
                    self._post_to_conductor(
                        wire.CancelAck(request, self._mailbox.last_frames(), timings)
                    )
                case wire.Release():
                    self._releases.append(message)
                case wire.Ping():
                    self._post_to_conductor(message)
                    # A follower whose steps keep coming never leaves this loop.
                    self._send_messages()
                case wire.PeersLost():
                    self._forget_peers(message)
                case wire.LoadAdapter():
                    self._adapters.start_loading(message, self._wake)
                case wire.UnloadAdapter(number):
                    self._adapters.unload(number)
                    for rank in self._tp_group.followers:
                        self._mailbox.post(rank, message)
                case wire.TrimMemory():
                    return_freed_memory()
                case wire.GetStats():
                    self._release_drained()
                    self._post_to_conductor(self._stats())
                case wire.EnableMetrics():
                    self._metrics.enabled = message
                    if message.metrics or message.profiles:
                        self._mailbox.time_transfers(self._post_to_conductor, message.profiles)
                case wire.GetMetrics():
                    self._post_to_conductor(self._metrics.report())
                case wire.SubscribeKVEvents():
                    pool = self._pools[message.resource]
                    self._kv_events = KVEventPublisher(
                        message, pool, self._scheduler, self._post_to_conductor
                    )
        if self._connector:
            self._connector.finish_imports(self._dataflow)
        for loaded in self._adapters.finish_loading():
            self._post_to_conductor(loaded)
        self._dataflow.unblock_compiled()
        self._release_drained()

    def _post_to_conductor(self, message: wire.Message) -> None:
        self._mailbox.post(CONDUCTOR, message)

    def _forget_peers(self, lost: wire.PeersLost) -> None:
        self._mailbox.forget(lost)
        for release in self._releases:
            for rank in lost.ranks:
                release.after_frames.pop(rank, None)
        self._post_to_conductor(lost)

    def _release_drained(self) -> None:
        received = self._mailbox.frames_received
        releases, self._releases = self._releases, []
        for release in releases:
            if all(received[peer] >= frame for peer, frame in release.after_frames.items()):
                self._dataflow.release(release.request)
            else:
                self._releases.append(release)

    def _send_messages(self) -> bool:
        """False when a request had to be failed, which leaves more to do."""
        refused = self._mailbox.flush()
        for message, error in refused:
            if not isinstance(message, wire.Deliver | wire.Items):
                raise error
            status = 503 if isinstance(error.__cause__, OutOfMemoryError) else 500
            self._dataflow.fail(message.request, status, f"a node's result cannot be sent: {error}")
        return not refused

    def _stats(self) -> wire.WorkerStats:
        return wire.WorkerStats(
            requests=len(self._dataflow.requests),
            pages_used={name: pool.used for name, pool in self._pools.items()},
            pages_total={name: pool.total for name, pool in self._pools.items()},
            arena_bytes=self._mailbox.arena_bytes,
            steps=self._executor.steps,
            captured_steps=self._executor.captured_steps,
            largest_batch=dict(self._executor.largest_batch),
            pages_cached={name: pool.cached for name, pool in self._pools.items()},
            host_pages_used={
                name: pool.host.used for name, pool in self._pools.items() if pool.host.total
            },
            counters=dict(self._scheduler.counters),
        )
