"""The log's one line for each request. It has no error message, since those may quote input."""

import logging
import re
from typing import Any

from mstar.telemetry.logs import as_pairs, logs_json
from mstar.telemetry.scope import RequestScope
from mstar.telemetry.trace import Trace, outcome_of

log = logging.getLogger("mstar.requests")

_TRACE_ID = re.compile(r"\s*[0-9a-f]{2}-([0-9a-f]{32})-")


def log_request(fields: dict[str, Any], level: int) -> None:
    message = "request" if logs_json() else f"request {as_pairs(fields)}"
    log.log(level, message, extra={"fields": fields})


def summarize(scope: RequestScope, model: str) -> dict[str, Any]:
    """Sizes are summed over the choices, and stage times are those of the slowest."""
    traces, parent = scope.traces, _TRACE_ID.match(scope.trace_context.get("traceparent", ""))
    outcome, status = _result(scope)
    fields: dict[str, Any] = {
        "request_id": scope.id,
        "x_request_id": scope.x_request_id if scope.x_request_id not in ("", scope.id) else None,
        "trace_id": parent and parent[1],
        "route": scope.route,
        "model": model,
        "outcome": outcome,
        "status": status,
    }
    if traces:
        first_outputs = [moment for t in traces for moment in t.first_chunks.values()]
        fields |= {
            "adapter": traces[0].adapter,
            "choices": len(traces) if len(traces) > 1 else None,
            "finish_reason": traces[0].finish_reason,
            "prompt_tokens": sum(t.usage.prompt_tokens for t in traces),
            "completion_tokens": sum(t.usage.completion_tokens for t in traces),
            "input_bytes": sum(volume.size for t in traces for volume in t.inputs.values()),
            "output_bytes": sum(t.output_bytes for t in traces),
            "preprocess_ms": _longest(traces, "preprocess"),
            "queue_ms": _longest(traces, "queue"),
            "first_output_ms": _ms(min(first_outputs) - scope.began) if first_outputs else None,
        }
    fields["total_ms"] = _ms(end_of(scope) - scope.began)
    return {name: value for name, value in fields.items() if value is not None}


def end_of(scope: RequestScope) -> float:
    """A live call under Triton outlasts the request that opened it."""
    return max([scope.closed, *(trace.finished for trace in scope.traces)])


def _result(scope: RequestScope) -> tuple[str, int]:
    if scope.was_refused:
        return "refused", scope.failure
    # One choice's failure aborts the others, so an abort is the last explanation to try.
    failures = [s for s in (*(t.status for t in scope.traces), scope.failure) if s >= 400]
    status = min(failures, key=lambda status: status == 499, default=200)
    is_truncated = any(trace.truncated for trace in scope.traces)
    return "truncated" if is_truncated else outcome_of(status), status


def _longest(traces: list[Trace], stage: str) -> float | None:
    spans = [span for trace in traces if (span := trace.stages().get(stage))]
    return _ms(max(end - start for start, end in spans)) if spans else None


def _ms(seconds: float) -> float:
    return round(seconds * 1e3, 1)
