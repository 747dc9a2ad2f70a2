"""Hands finished requests to the process that turns them into OpenTelemetry spans.

The SDK takes several times as long for a request as the rest of our telemetry. In a thread, it
would hold the GIL against the event loop for all that time.
"""

import contextlib
import logging
import os
import subprocess
import time
from importlib import metadata
from typing import Any

import msgspec

from mstar.processes import Sidecar
from mstar.telemetry.request_log import end_of
from mstar.telemetry.scope import RequestScope
from mstar.telemetry.writer import BackgroundWriter

log = logging.getLogger(__name__)

# How long an unreachable collector may delay a shutdown.
FLUSH_SECONDS = 4
_PACKAGES = {
    "grpc": "opentelemetry-exporter-otlp-proto-grpc",
    "http/protobuf": "opentelemetry-exporter-otlp-proto-http",
    "console": "opentelemetry-sdk",
}


class Stage(msgspec.Struct, array_like=True):
    name: str
    start: float
    end: float
    attributes: dict[str, Any]


class FinishedRequest(msgspec.Struct, array_like=True):
    trace_context: dict[str, str]
    # What its log line says.
    fields: dict[str, Any]
    # The Unix time at which `perf_counter` was 0.
    epoch: float
    start: float
    end: float
    stages: list[Stage]


def chosen_exporter() -> str | None:
    """OTLP's protocol, or another exporter's name. None unless the OTEL_* variables ask for one."""

    def read(name: str) -> str:
        return os.environ.get(f"OTEL_{name}", "").strip().lower()

    def otlp(name: str) -> str:
        return read(f"EXPORTER_OTLP_TRACES_{name}") or read(f"EXPORTER_OTLP_{name}")

    exporter = read("TRACES_EXPORTER") or ("otlp" if otlp("ENDPOINT") else "none")
    if read("SDK_DISABLED") == "true" or exporter == "none":
        return None
    # The standard's default is HTTP, but vLLM's and Dynamo's is gRPC, which has this port.
    usual = "grpc" if otlp("ENDPOINT").rstrip("/").endswith(":4317") else "http/protobuf"
    return (otlp("PROTOCOL") or usual) if exporter == "otlp" else exporter


class SpanSender:
    def __init__(self, exporter: str) -> None:
        self._sidecar = Sidecar("-m", "mstar.telemetry.span_exporter", exporter)
        self._writer = BackgroundWriter(self._sidecar.socket.detach())
        self._has_warned = False

    @classmethod
    def from_environment(cls) -> "SpanSender | None":
        """A platform may set the variables for all its programs, so no value stops the server."""
        if not (exporter := chosen_exporter()):
            return None
        try:
            metadata.version(_PACKAGES[exporter])
        except KeyError:
            log.warning("Tracing is off: %r is not one of %s", exporter, ", ".join(_PACKAGES))
        except metadata.PackageNotFoundError:
            log.warning("Tracing is off: the OTEL_* variables need 'mstar install otel'")
        else:
            log.info("Tracing is on, with the %s exporter", exporter)
            return cls(exporter)
        return None

    def send(self, scope: RequestScope, fields: dict[str, Any]) -> None:
        stages = []
        for index, trace in enumerate(scope.traces):
            choice = {"choice": index} if len(scope.traces) > 1 else {}
            stages += [Stage(name, *span, choice) for name, span in trace.stages().items()]
            for rank, timings in trace.timings_by_rank.items():
                for t in timings:
                    about = {"node": t.node, "walk": t.walk, "rank": rank, "steps": t.steps}
                    stages.append(Stage(f"{t.node}.{t.walk}", t.start, t.end, about | choice))
        epoch = time.time() - time.perf_counter()
        sent = FinishedRequest(
            scope.trace_context, fields, epoch, scope.began, end_of(scope), stages
        )
        is_taken = self._sidecar.is_alive() and self._writer.write(
            msgspec.json.encode(sent) + b"\n"
        )
        if not (is_taken or self._has_warned):
            self._has_warned = True
            log.warning("Spans are being lost: their exporter has exited or cannot keep up")

    def close(self) -> None:
        """Waits until the spans have been exported."""
        self._writer.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._sidecar.process.wait(FLUSH_SECONDS)
        self._sidecar.kill()
