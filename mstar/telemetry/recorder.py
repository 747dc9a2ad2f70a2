"""Follows each request through the engine, and turns what happens into the telemetry that is on."""

import contextlib
import importlib.util
import logging
from collections.abc import Callable, Iterator, Mapping
from time import perf_counter
from typing import TYPE_CHECKING

from mstar.errors import RequestError, StartupError, status_of
from mstar.protocol import Chunk, GenerateRequest, Media
from mstar.telemetry import request_log
from mstar.telemetry.profile import ProfileLog
from mstar.telemetry.scope import RequestScope, current_scope
from mstar.telemetry.settings import Telemetry
from mstar.telemetry.spans import SpanSender
from mstar.telemetry.store import MetricStore
from mstar.telemetry.timeline import Timeline
from mstar.telemetry.trace import Trace, outcome_of
from mstar.transport import messages as wire

if TYPE_CHECKING:
    from mstar.telemetry.metrics import Metrics

_OUTCOMES = ("success", "error", "abort", "timeout", "truncated")


class Recorder:
    """It is made before the weights load, so that a bad setting shows early."""

    def __init__(self, settings: Telemetry) -> None:
        if settings.metrics and not importlib.util.find_spec("prometheus_client"):
            raise StartupError("metrics need prometheus-client: run 'mstar install metrics'")
        self.settings = settings
        self.metrics: Metrics | None = None
        self._store = MetricStore()
        self._open: set[Trace] = set()
        self._output: dict[str, list[list[float]]] = {}
        self._profiles = ProfileLog(settings.log_stats_file) if settings.profiles else None
        self.spans = SpanSender.from_environment()
        self._served_name = ""

    def start(
        self,
        model_name: str,
        ranks: list[int],
        output: str,
        states: Callable[[], Mapping[str, int]],
    ) -> None:
        """`output` is the model's usual modality, and `states` counts the conductor's requests."""
        self._served_name = self.settings.served_model_name or model_name
        if not self.settings.metrics:
            return
        from mstar.telemetry.metrics import Metrics

        def live_gauges(gauges: MetricStore) -> None:
            traces = self._open.copy()
            gauges.add("requests_in_flight", len(traces))
            gauges.add("data_worker_queue_depth", sum(not trace.taken_up for trace in traces))
            for state, count in states().items():
                gauges.add("conductor_requests", count, state)

        self.metrics = Metrics(model_name, self._served_name, ranks, self._store, live_gauges)
        # A series that appears with its first event would hide that event from rate().
        for outcome in _OUTCOMES:
            self._store.add("requests_total", 0, output, outcome)
        self._store.add("output_audio_seconds_total", 0)

    def close(self) -> None:
        if self._profiles:
            self._profiles.close()
            self._profiles = None
        if spans := self.spans:
            self.spans = None
            spans.close()

    def publish(self, scope: RequestScope) -> None:
        """What needed no model and went well, such as a list of models, is only for debugging."""
        level = logging.INFO if scope.traces or scope.failure else logging.DEBUG
        spans = self.spans if level == logging.INFO else None
        if spans or request_log.log.isEnabledFor(level):
            fields = request_log.summarize(scope, self._served_name)
            request_log.log_request(fields, level)
            if spans:
                spans.send(scope, fields)

    def submitted(self, request: GenerateRequest, outputs: list[str]) -> Trace:
        scope = current_scope()
        assert scope
        trace = Trace(scope.name_next(request.request_id), request, outputs)
        scope.add(trace)
        self._open.add(trace)
        if timeline := Timeline.current():
            timeline.add(trace)
        return trace

    def received(self, trace: Trace, part: str | Media) -> None:
        if isinstance(part, str):
            trace.inputs["text"].add(1, len(part.encode(errors="replace")))
        else:
            trace.inputs[part.modality].add(1, len(part.data))
            self._store.observe("upload_size_bytes", len(part.data), part.modality)

    @contextlib.contextmanager
    def preparing(self, trace: Trace) -> Iterator[None]:
        try:
            yield
        except RequestError:
            self._store.add("data_worker_preprocess_failures_total", 1, trace.input_modalities)
            raise
        trace.prepared = perf_counter()
        seconds = trace.prepared - trace.taken_up
        self._store.observe("data_worker_preprocess_seconds", seconds, trace.input_modalities)

    def delivered(self, trace: Trace, chunk: Chunk) -> None:
        """Unless all is measured, it needs only a reply's first output and its last chunk."""
        if chunk.finish_reason:
            trace.finish_reason = chunk.finish_reason
            trace.truncated = "truncated" in chunk.metadata
        if not (chunk.data or chunk.token_ids):
            return
        modality, size = chunk.modality, len(chunk.data)
        trace.last_chunk = perf_counter()
        if modality not in trace.first_chunks:
            trace.first_chunks[modality] = trace.last_chunk
            families = ("output_chunks_total", "output_bytes_total")
            self._output[modality] = [self._store.values_of(name, modality) for name in families]
        chunks, sizes = self._output[modality]
        chunks[0] += 1
        sizes[0] += size
        if self._profiles:
            trace.outputs[modality].add(1, size)
        if modality == "audio":
            self._store.add("output_audio_seconds_total", size / 2 / chunk.metadata["sample_rate"])

    def moved(
        self, trace: Trace | None, transfer: wire.Transfer, source: str, target: str, name: str
    ) -> None:
        amounts = transfer.tensors, transfer.size, transfer.seconds
        if not transfer.by_reader:
            if trace:
                trace.sent[transfer.sender, name].add(*amounts)
            return
        if trace:
            trace.received[transfer.sender, transfer.reader, name].add(*amounts)
        labels = source, target, transfer.transport
        self._store.add("transfers_total", transfer.tensors, *labels)
        self._store.add("transfer_bytes_total", transfer.size, *labels)
        self._store.observe("transfer_seconds", transfer.seconds, *labels)

    def finished(self, trace: Trace, error: BaseException | None = None) -> None:
        """Only a request's first outcome counts."""
        if trace.outcome:
            return
        trace.finished = perf_counter()
        trace.status = status_of(error) if error else 200
        trace.outcome = "truncated" if trace.truncated else outcome_of(trace.status)
        self._open.remove(trace)
        self._store.add("requests_total", 1, trace.output_modalities, trace.outcome)
        if self.metrics and trace.outcome == "success":
            self._observe_success(trace)
        self._publish_if_complete(trace)

    def left_workers(self, trace: Trace) -> None:
        if trace.on_workers:
            trace.on_workers = False
            self._publish_if_complete(trace)

    def _publish_if_complete(self, trace: Trace) -> None:
        if trace.outcome and not trace.on_workers:
            if self._profiles:
                self._profiles.write(trace)
            if trace.complete:
                trace.complete.set()
            if on_complete := trace.on_complete:
                trace.on_complete = None
                on_complete()

    def _observe_success(self, trace: Trace) -> None:
        first_output = min(trace.first_chunks.values(), default=trace.finished)
        for family, seconds in {
            "e2e_request_latency_seconds": trace.finished - trace.submitted,
            "time_to_first_output_seconds": first_output - trace.submitted,
            "request_preprocess_seconds": trace.prepared - trace.submitted,
            "request_queue_seconds": trace.dispatched - trace.ingested,
            "request_engine_seconds": trace.done - trace.dispatched,
            "request_delivery_seconds": trace.finished - trace.done,
        }.items():
            self._store.observe(family, seconds, trace.output_modalities)
        for modality, moment in trace.first_chunks.items():
            self._store.observe("time_to_first_chunk_seconds", moment - trace.submitted, modality)
