"""The report that --log-stats prints for each request."""

import itertools
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from mstar.errors import StartupError
from mstar.telemetry.trace import Trace, Volume
from mstar.telemetry.transfer_labels import FRONTEND
from mstar.transport.messages import CONDUCTOR, OUTSIDE

_WIDTH = 60


class ProfileLog:
    """Writes from a thread of its own, so that a slow disk or a full pipe stalls no stream."""

    def __init__(self, path: Path | None) -> None:
        try:
            self._file = path.open("a", encoding="utf-8") if path else sys.stdout
        except OSError as error:
            raise StartupError(f"cannot write profiles to {path}: {error.strerror}") from None
        self._writer = ThreadPoolExecutor(1, "mstar-profiles")
        self._owns_file = path is not None

    def write(self, trace: Trace) -> None:
        self._writer.submit(print, render(trace), file=self._file, flush=True)

    def close(self) -> None:
        self._writer.shutdown()
        if self._owns_file:
            self._file.close()


def render(trace: Trace) -> str:
    parts = (_contents(trace), _timeline(trace), _graph_timings(trace), _transfers(trace))
    sections = ["\n".join(lines) for part in parts if (lines := list(part))]
    outcome = "" if trace.outcome == "success" else f" ({trace.outcome})"
    title, rule = f" Request profile: {trace.request_id}{outcome}", "=" * _WIDTH
    if trace.x_request_id not in ("", trace.request_id):
        title += f"\n X-Request-Id: {trace.x_request_id}"
    return "\n".join([rule, title, rule, f"\n{'-' * _WIDTH}\n".join(sections), rule])


def _contents(trace: Trace) -> Iterator[str]:
    for heading, volumes in ((" Inputs:", trace.inputs), (" Outputs:", trace.outputs)):
        if volumes:
            yield heading
        for modality, volume in volumes.items():
            yield f"   {modality:<12} x{volume.count:<6} {describe_bytes(volume.size):>10}"


def _timeline(trace: Trace) -> Iterator[str]:
    moments = {
        "recv": trace.submitted,
        "preprocess done": trace.prepared,
        "conductor ingest": trace.ingested,
        "first chunk": min(trace.first_chunks.values(), default=0.0),
        "last chunk": trace.last_chunk,
        "conductor done": trace.done,
        "finish": trace.finished,
    }
    reached = sorted((name for name in moments if moments[name]), key=moments.__getitem__)
    spans = {f"{a} → {b}": moments[b] - moments[a] for a, b in itertools.pairwise(reached)}
    spans["total"] = moments[reached[-1]] - trace.submitted
    yield " Timeline:"
    for name, seconds in spans.items():
        yield f"   {name:<38} {seconds * 1e3:>10.1f} ms"


def _graph_timings(trace: Trace) -> Iterator[str]:
    timings = [timing for own in trace.timings_by_rank.values() for timing in own]
    if not timings:
        return
    yield " Graph timings (CPU, ms), as total (mean per step):"
    yield " " * 28 + "".join(f"{column:>20}" for column in ("all", "fwd", "pre", "post*"))
    for node in sorted({timing.node for timing in timings}):
        yield f"   {node}"
        for walk in sorted({timing.walk for timing in timings if timing.node == node}):
            ranks = [t for t in timings if (t.node, t.walk) == (node, walk)]
            parts = [(t.steps, t.forward, t.pre, t.post) for t in ranks]
            steps, *spans = map(sum, zip(*parts, strict=True))
            cells = (f"{s * 1e3:.2f} ({s * 1e3 / steps:7.2f})" for s in (sum(spans), *spans))
            yield f"     {walk:<15} n={steps:<5}" + "".join(f"{cell:>20}" for cell in cells)
    yield "   * On a GPU, post runs while the next step does."


def _transfers(trace: Trace) -> Iterator[str]:
    if trace.received or trace.sent:
        yield " Tensor transfer, as size, time and count:"
    yield from _grouped(
        "rx, by source → dest",
        {
            (f"{_process(sender)} → {_process(reader)}", name): volume
            for (sender, reader, name), volume in trace.received.items()
        },
    )
    yield from _grouped(
        "tx, by source",
        {(_process(sender), name): volume for (sender, name), volume in trace.sent.items()},
    )


def _grouped(heading: str, volumes: Mapping[tuple[str, str], Volume]) -> Iterator[str]:
    if volumes:
        yield f"   {heading}:"
    for group, keys in itertools.groupby(sorted(volumes), lambda key: key[0]):
        yield f"     {group}"
        for key in keys:
            moved = volumes[key]
            size = describe_bytes(moved.size)
            cost = f"{size:>10} {moved.seconds * 1e3:>9.2f} ms  (x{moved.count})"
            yield f"       {key[1]:<20} {cost}"


def _process(rank: int) -> str:
    return {CONDUCTOR: FRONTEND, OUTSIDE: "another engine"}.get(rank, f"worker_{rank}")


def describe_bytes(size: int) -> str:
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size} B"
