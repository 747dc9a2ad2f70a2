"""The worker's one thread."""

from torch import OutOfMemoryError, Tensor

from mstar.distributed.kv_connector import Courier
from mstar.heap import return_freed_memory
from mstar.scheduler.dataflow import Dataflow
from mstar.scheduler.grammar_wait import GrammarWait
from mstar.scheduler.output import Plan
from mstar.scheduler.scheduler import Scheduler
from mstar.transport import messages as wire
from mstar.transport.mailbox import Mailbox
from mstar.transport.messages import CONDUCTOR
from mstar.worker.kv_events import Announcer
from mstar.worker.loader import Loaded
from mstar.worker.runner.executor import Launched
from mstar.worker.step_metrics import Observer


class Worker:
    def __init__(
        self, rank: int, mailbox: Mailbox, loaded: Loaded, courier: Courier | None
    ) -> None:
        self._courier = courier
        self._mailbox = mailbox
        self._runner = loaded.runner
        self._pools = loaded.pools
        self._team = loaded.team
        self._dataflow = Dataflow(rank, loaded.pools, (courier or mailbox).post)
        self._dataflow.start_import = courier.start_import if courier else None
        self._grammar_wait = GrammarWait(loaded.grammars, mailbox.waker())
        self._dataflow.awaits_grammar = self._grammar_wait.begin
        self._scheduler = Scheduler(
            self._dataflow, loaded.limits, loaded.max_batch_tokens, Tensor.cpu
        )
        self._caches = loaded.caches
        self._runs_ahead = loaded.runs_ahead
        self._observer: Observer | None = None
        self._announcer: Announcer | None = None
        self._releases: list[wire.Release] = []

    def serve(self) -> None:
        """Plan and launch step N+1 while the device runs step N, then collect N."""
        running = None
        while True:
            self._read_mail()
            launched = self._start_step() if self._runs_ahead or not running else None
            if running:
                self._finish_step(running)
            if self._announcer:
                self._announcer.tell_pages()
            if self._send_mail() and not (running or launched):
                self._mailbox.wait()
            running = launched

    def _start_step(self) -> Launched | None:
        if observer := self._observer:
            return observer.start_step(self._launch)
        plan = self._scheduler.plan()
        return self._launch(plan) if plan else None

    def _finish_step(self, launched: Launched) -> None:
        result = self._runner.collect(launched)
        if observer := self._observer:
            observer.finish_step(launched, result)
        else:
            self._scheduler.complete(result)
        if self._announcer:
            self._announcer.after_step(launched)

    def _launch(self, plan: Plan) -> Launched:
        if message := self._team.share(plan):
            for rank in self._team.followers:
                self._mailbox.post(rank, message)
            self._send_mail()
        if self._announcer:
            return self._announcer.launch(self._runner, plan)
        return self._runner.launch(plan)

    def _read_mail(self) -> None:
        for _, message in self._mailbox.receive():
            match message:
                case wire.Submit() | wire.Deliver() | wire.Items():
                    self._dataflow.handle(message)
                case wire.Follow():
                    self._runner.launch(self._team.adopt(message))
                case wire.Failed(request, status, reason):
                    self._dataflow.fail(request, status, reason)
                case wire.Cancel(request):
                    self._dataflow.cache_unfinished(request)
                    self._dataflow.cancel(request)
                    timings = self._observer.take_timings(request) if self._observer else []
                    self._tell(wire.Quiesced(request, self._mailbox.last_frames(), timings))
                    if self._observer and not self._observer.is_needed:
                        self._observer = None
                case wire.Chart(request):
                    self._observer = self._observer or Observer(
                        wire.Observe(False, False), self._scheduler, self._dataflow, self._caches
                    )
                    self._observer.chart(request)
                case wire.Release():
                    self._releases.append(message)
                case wire.Ping():
                    self._tell(message)
                    # A follower whose plans keep coming never leaves this loop.
                    self._send_mail()
                case wire.Rest():
                    return_freed_memory()
                case wire.AskStats():
                    self._release_drained()
                    self._tell(self._stats())
                case wire.Observe():
                    self._observer = Observer(
                        message, self._scheduler, self._dataflow, self._caches
                    )
                    self._mailbox.meter(self._tell, message.profiles)
                case wire.AskReport() if self._observer:
                    self._tell(self._observer.report())
                case wire.Announce():
                    pool = self._pools[message.resource]
                    self._announcer = Announcer(message, pool, self._scheduler, self._tell)
        if self._courier:
            self._courier.finish_imports(self._dataflow)
        self._grammar_wait.finish(self._dataflow)
        self._release_drained()

    def _tell(self, message: wire.Message) -> None:
        self._mailbox.post(CONDUCTOR, message)

    def _release_drained(self) -> None:
        received = self._mailbox.frames_received
        releases, self._releases = self._releases, []
        for release in releases:
            if all(received[peer] >= frame for peer, frame in release.after_frames.items()):
                self._dataflow.release(release.request)
            else:
                self._releases.append(release)

    def _send_mail(self) -> bool:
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
            steps=self._runner.steps,
            captured_steps=self._runner.captured_steps,
            largest_batch=dict(self._runner.largest_batch),
            pages_cached={name: pool.cached for name, pool in self._pools.items()},
            host_pages_used={
                name: pool.host.used for name, pool in self._pools.items() if pool.host
            },
            counters=dict(self._scheduler.counters),
        )
