"""The conductor's side of telemetry: it asks the workers for theirs, and files what they send."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from time import perf_counter

from mstar.deployment import Deployment
from mstar.engine.run import Run
from mstar.graph.model import resources_of
from mstar.telemetry.recorder import Recorder
from mstar.telemetry.trace import Trace
from mstar.telemetry.transfer_labels import TransferLabels
from mstar.transport import messages as wire
from mstar.transport.transfer_timer import NO_REQUEST

_REPORT_SECONDS = 1


@dataclass
class EngineStats:
    waiting: int
    running: int
    draining: int
    workers: dict[int, wire.WorkerStats]


class StatsCollector:
    def __init__(
        self,
        recorder: Recorder,
        deployment: Deployment,
        runs: Mapping[int, Run],
        post: Callable[[int, wire.Message], None],
    ) -> None:
        self._recorder = recorder
        self._deployment = deployment
        self._runs = runs
        self._post = post

    def enable(self, ranks: Iterable[int]) -> None:
        settings, has_spans = self._recorder.settings, self._recorder.spans is not None
        for rank in ranks if settings.measures_all or has_spans else ():
            self._post(rank, wire.EnableMetrics(settings.metrics, settings.profiles, has_spans))
            if self._recorder.metrics:
                self._post(rank, wire.GetMetrics())

    def on_lost(self, ranks: tuple[int, ...]) -> None:
        if metrics := self._recorder.metrics:
            metrics._note_loss(ranks)

    def on_back(self, ranks: tuple[int, ...]) -> None:
        self.enable(ranks)
        if metrics := self._recorder.metrics:
            for rank in ranks:
                metrics._take_report(rank, wire.MetricsReport([], [], {}))

    def follow(self, run: Run, trace: Trace) -> None:
        run.trace, trace.ingested = trace, perf_counter()
        if self._recorder.settings.measures_all:
            run.edges = TransferLabels(self._holder)
        run.on_end.append(self._note_end)

    def on_released(self, run: Run, acks: Mapping[int, wire.CancelAck]) -> None:
        if run.trace:
            for rank, ack in acks.items():
                run.trace.timings_by_rank[rank] = ack.timings
            self._recorder.left_workers(run.trace)

    def take_report(self, rank: int, report: wire.MetricsReport) -> None:
        assert self._recorder.metrics
        self._recorder.metrics._take_report(rank, report)
        # Asking only after an answer keeps questions from piling up at a busy worker.
        asyncio.get_running_loop().call_later(_REPORT_SECONDS, self._post, rank, wire.GetMetrics())

    def take_transfer(self, transfer: wire.Transfer) -> None:
        if transfer.request == NO_REQUEST:
            hosted = self._deployment.placement.hosted[transfer.reader]
            node = transfer.name or next(name for name in hosted if len(hosted[name].ranks) > 1)
            self._recorder.moved(None, transfer, node, node, "")
        elif (run := self._runs.get(transfer.request)) and run.edges:
            self._recorder.moved(run.trace, transfer, *run.edges.describe(transfer))

    def _note_end(self, run: Run) -> None:
        assert run.trace
        run.trace.done = perf_counter()
        if run.error:
            self._recorder.finished(run.trace, run.error)

    def _holder(self, resource: str, rank: int) -> str:
        nodes = self._deployment.model.nodes
        return next(
            node
            for node in self._deployment.placement.hosted[rank]
            if any(held.name == resource for held in resources_of(nodes[node]))
        )
