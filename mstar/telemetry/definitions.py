"""Every metric family. Each also has the label `model_name`, and the prefix `mstar_`."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class MetricDefinition:
    kind: Literal["counter", "gauge", "histogram"]
    labels: tuple[str, ...]
    description: str
    buckets: tuple[float, ...] = ()


def _decades(first: int, last: int) -> tuple[float, ...]:
    return tuple(float(f"{n}e{power}") for power in range(first, last + 1) for n in (1, 2.5, 5))


_REQUEST_SECONDS = (*_decades(-3, 2), 1000.0)
_STEP_SECONDS = (*sorted((*_decades(-4, 0), 0.0035, 0.0075, 0.015)), 10.0, 30.0)
_TRANSFER_SECONDS = (*_decades(-5, -1), 1.0)
_ROWS = tuple(float(2**power) for power in range(11))
_BYTES = tuple(float(4**power) for power in range(5, 16))


def _counter(labels: str, description: str) -> MetricDefinition:
    return MetricDefinition("counter", tuple(labels.split()), description)


def _gauge(labels: str, description: str) -> MetricDefinition:
    return MetricDefinition("gauge", tuple(labels.split()), description)


def _histogram(
    labels: str, description: str, buckets: tuple[float, ...] = _REQUEST_SECONDS
) -> MetricDefinition:
    return MetricDefinition("histogram", tuple(labels.split()), description, buckets)


_OUT, _IN = "output_modalities", "input_modalities"
_CACHE, _STEP, _EDGE = "component resource", "component graph_walk", "src dst transport"

DEFINITIONS = {
    "requests_total": _counter(f"{_OUT} outcome", "Requests that ended, by how they ended."),
    "requests_in_flight": _gauge("", "Requests that were submitted and have not ended."),
    "http_refusals_total": _counter("route status", "HTTP requests turned away unsubmitted."),
    "e2e_request_latency_seconds": _histogram(_OUT, "Submission to the end of a good reply."),
    "time_to_first_output_seconds": _histogram(_OUT, "Submission to the first chunk."),
    "time_to_first_chunk_seconds": _histogram("modality", "Submission to each modality's start."),
    "request_preprocess_seconds": _histogram(_OUT, "Submission to the end of preprocessing."),
    "request_queue_seconds": _histogram(_OUT, "The wait for a place among running requests."),
    "request_engine_seconds": _histogram(_OUT, "Dispatch to the workers' last output."),
    "request_delivery_seconds": _histogram(_OUT, "The workers' last output to the reply's end."),
    "output_chunks_total": _counter("modality", "Chunks handed to the frontend."),
    "output_bytes_total": _counter("modality", "Bytes in those chunks."),
    "output_audio_seconds_total": _counter("", "Seconds of audio in those chunks."),
    "data_worker_queue_depth": _gauge("", "Requests that wait for a preprocessing thread."),
    "data_worker_preprocess_seconds": _histogram(_IN, "Preprocessing, without the wait for it."),
    "data_worker_preprocess_failures_total": _counter(_IN, "Requests that failed preprocessing."),
    "upload_size_bytes": _histogram("modality", "The size of each submitted file.", _BYTES),
    "conductor_requests": _gauge("state", "Requests that are waiting, running or draining."),
    "conductor_status_age_seconds": _gauge("", "The age of the oldest worker's latest report."),
    "component_in_flight": _gauge("component", "Requests with an unfinished call on the node."),
    "component_pending_steps": _gauge("component", "Requests that could step, and wait to."),
    "step_seconds": _histogram(_STEP, "The time that a step kept its worker.", _STEP_SECONDS),
    "batch_size": _histogram(_STEP, "Rows in a step.", _ROWS),
    "kv_pages_total": _gauge(_CACHE, "Pages in the cache."),
    "kv_pages_used": _gauge(_CACHE, "Pages that requests or the prefix cache hold."),
    "kv_pages_cached": _gauge(_CACHE, "Pages that the prefix cache can find."),
    "prefix_cache_query_tokens_total": _counter("component", "Prompt tokens looked up."),
    "prefix_cache_hit_tokens_total": _counter("component", "Prompt tokens found."),
    "transfers_total": _counter(_EDGE, "Tensors read from another process."),
    "transfer_bytes_total": _counter(_EDGE, "Bytes in those tensors."),
    "transfer_seconds": _histogram(_EDGE, "The reader's time per message.", _TRANSFER_SECONDS),
}
