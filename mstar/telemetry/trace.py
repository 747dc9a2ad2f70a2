"""What is recorded of one request. Times are those of `time.perf_counter`."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter

from mstar.protocol import GenerateRequest, Usage
from mstar.transport.messages import Timing


@dataclass
class Volume:
    count: int = 0
    size: int = 0
    seconds: float = 0.0

    def add(self, count: int, size: int, seconds: float = 0.0) -> None:
        self.count += count
        self.size += size
        self.seconds += seconds


class Trace:
    def __init__(self, request_id: str, request: GenerateRequest, outputs: list[str]) -> None:
        self.request_id = request_id
        self.inputs: defaultdict[str, Volume] = defaultdict(Volume)
        self.x_request_id = ""
        if size := _text_bytes(request):
            self.inputs["text"].add(1, size)
        modalities = {*self.inputs, *(media.modality for media in request.media)}
        self.input_modalities = ",".join(sorted(modalities))
        self.output_modalities = ",".join(sorted(set(outputs)))
        self.outputs: defaultdict[str, Volume] = defaultdict(Volume)
        self.submitted = perf_counter()
        # Each of these stays 0 until the request gets that far.
        self.taken_up = self.prepared = self.ingested = self.dispatched = 0.0
        self.last_chunk = self.done = self.finished = 0.0
        self.first_chunks: dict[str, float] = {}
        self.outcome, self.status = "", 200
        self.adapter: str | None = None
        self.finish_reason: str | None = None
        # The reply's own, which is up to date even if the request fails.
        self.usage = Usage()
        self.output_bytes = 0
        self.on_complete: Callable[[], None] | None = None
        # Whether the engine cut speech at a limit that the request did not set.
        self.truncated = False
        # True while some worker has yet to send its timings.
        self.on_workers = False
        self.timings_by_rank: dict[int, list[Timing]] = {}
        # Only if a client asked for its timeline. Set once nothing more will be recorded.
        self.complete: asyncio.Event | None = None
        # By the two processes and the tensor's name, and by the sender and that name.
        self.received: defaultdict[tuple[int, int, str], Volume] = defaultdict(Volume)
        self.sent: defaultdict[tuple[int, str], Volume] = defaultdict(Volume)

    def stages(self) -> dict[str, tuple[float, float]]:
        """The start and end of those before the first step that a finished request has reached."""
        stages = {"preprocess": (self.submitted, self.prepared or self.finished)}
        if self.ingested:
            stages["queue"] = self.ingested, self.dispatched or self.finished
        return stages


def outcome_of(status: int) -> str:
    return "success" if status < 400 else {499: "abort", 504: "timeout"}.get(status, "error")


def _text_bytes(request: GenerateRequest) -> int:
    if isinstance(raw := request.raw_prompt, list) and raw:
        # A prompt of token ids has no text to measure, and counts as four bytes a token.
        return 4 * len(raw)
    parts = [raw] if raw else [part for turn in request.messages for part in turn.parts]
    texts = [part for part in parts if isinstance(part, str)]
    return sum(len(t) if t.isascii() else len(t.encode(errors="replace")) for t in texts)
