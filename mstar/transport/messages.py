"""Everything that the conductor and the workers say to each other.

Requests, values, sequences and streams are named by increasing integers. The last three share one
counter per request.
"""

from typing import Any

from msgspec import Struct, field

from mstar.kv_cache.hashing import Token
from mstar.kv_cache.pool import KVEvent
from mstar.protocol import StepLoad, TokenLogprobs
from mstar.transport.descriptor import TransferDescriptor as TransferDescriptor
from mstar.transport.sampling import Sampling as Sampling

CONDUCTOR = -1
# Stands for another engine, where a value is routed to it or read from it.
OUTSIDE = -2
# In a frame: a code that it lacks, or a condition that an embedding replaces.
NO_TOKEN = -1


class Record(Struct, array_like=True):
    pass


class Tagged(Record, tag=True):
    pass


class SegmentUse(Record):
    sequence: int
    resource: str
    length: int
    causal: bool
    commit: bool
    advance: int
    offsets: list[list[int]] | None


class Feed(Record):
    stream: int
    size: int
    stride: int
    flush: bool
    # The stride of the first window, where that is shorter. It doubles from there.
    first: int | None = None
    # The loop goes on after the stream's end, with windows that have nothing new.
    endless: bool = False


class Loop(Record):
    limit: int | None
    feed: Feed | None
    # For frames: the conditions that follow the feed's. The last is repeated.
    conditions: list[int] = field(default_factory=list)


class Call(Tagged, kw_only=True):
    """Run a node once or, with `loop`, until something ends it."""

    result: int
    node: str
    walk: str = ""
    # The module's method for a tensor walk; None for a token walk.
    forward: str | None
    seed: int
    segments: list[SegmentUse]
    inputs: dict[str, Any]
    refs: dict[str, int | list[int]]
    # A negative entry stands for the value with that id, negated.
    tokens: list[Token] = field(default_factory=list)
    placeholder: int | None = None
    splice_keys: list[bytes] | None = None
    reuses_prefixes: bool = False
    sampling: Sampling | None = None
    # The prompt so far, sent only when a repetition penalty needs it.
    history: list[int] = field(default_factory=list)
    loop: Loop | None = None
    emit: int | None = None
    first_index: int = 0
    gathers: bool = False
    shares_steps: bool = True

    def token_values(self) -> list[int]:
        """The ids of the values that stand among `tokens`."""
        ids: list[Any] = self.tokens if self.tokens and isinstance(self.tokens[0], int) else []
        return [-t for t in ids if t < 0] if min(ids, default=0) < 0 else []


class Fork(Tagged):
    source: int
    target: int
    resource: str


class MoveOut(Tagged):
    """Turn a sequence into a value and free its pages."""

    sequence: int
    resource: str
    value: int


class MoveIn(Tagged):
    sequence: int
    resource: str
    value: int


class FreeSequence(Tagged):
    sequence: int
    resource: str


class RouteValue(Tagged):
    value: int
    rank: int


class RouteStream(Tagged):
    stream: int
    ranks: list[int]
    # Set for audio that a client plays as it arrives.
    sample_rate: int | None


class DropValue(Tagged):
    value: int


class Import(Tagged):
    """Fetch another engine's value. `fault` becomes the reason why that failed, or empty text."""

    value: int
    fault: int
    descriptor: TransferDescriptor
    # The node that made it, and the one that it is for.
    source: str
    node: str


Operation = (
    Call | Fork | MoveOut | MoveIn | FreeSequence | RouteValue | RouteStream | DropValue | Import
)


class Adapter(Struct, array_like=True, frozen=True):
    """A LoRA adapter that the workers hold. Numbers start at 1, and 0 stands for the base."""

    number: int
    name: str
    digest: str
    # The nodes that it changes.
    nodes: frozenset[str]


class LoadAdapter(Tagged):
    number: int
    folder: str
    # The `Ready.lora_layers` of all ranks.
    layers: dict[str, tuple[int, int] | None]


class AdapterLoaded(Tagged):
    number: int
    fault: str = ""
    digest: str = ""
    nodes: list[str] = field(default_factory=list)


class UnloadAdapter(Tagged):
    number: int


class Submit(Tagged):
    request: int
    operations: list[Operation]
    # Whether to record when the request's steps run.
    timeline: bool = False
    adapter: Adapter | None = None
    priority: int = 0
    cache_salt: str | None = None


class Deliver(Tagged):
    request: int
    value: int
    data: Any


class End(Record):
    reason: str
    stop_token: int | None = None
    # How many items the stream's producer read from its feed, such as the codes behind audio.
    fed_items: int = 0
    stop_logprobs: TokenLogprobs | None = None


class Items(Tagged):
    """Consecutive items of a stream, from position `index`, and perhaps its end."""

    request: int
    stream: int
    index: int
    items: list[Any]
    logprobs: list[TokenLogprobs] | None = None
    end: End | None = None


class Failed(Tagged):
    request: int
    status: int
    reason: str


class Cancel(Tagged):
    request: int


class Timing(Record):
    """The host's seconds on one request's steps of one walk, which ran from `start` to `end`."""

    node: str
    walk: str
    steps: int = 0
    pre: float = 0.0
    forward: float = 0.0
    post: float = 0.0
    start: float = 0.0
    end: float = 0.0
    # Only for a timeline: the steps' time on the device, and when it began and ended.
    seconds: float = 0.0
    spans: list[tuple[float, float]] = field(default_factory=list)


class CancelAck(Tagged):
    request: int
    # Per peer, the number of the last frame that may hold data of this request.
    last_frames: dict[int, int]
    timings: list[Timing] = field(default_factory=list)


class Release(Tagged):
    request: int
    # Per peer, the frame to wait for, so that late data cannot revive the request.
    after_frames: dict[int, int]


class ExecuteStep(Tagged):
    """A leader's next `SchedulerOutput`, for the other ranks of its TP group."""

    number: int
    scheduled: Any


class Progress(Tagged):
    text: str


class Ready(Tagged):
    device: str
    # Per cache, the most tokens that one sequence can hold.
    capacity: dict[str, int]
    # How many sequences of full length its smallest pool holds, if it has a pool.
    max_sequences: int | None
    dtype: str
    # With LoRA: the matrices that it loaded, and the shapes of those that take adapters.
    lora_layers: dict[str, tuple[int, int] | None] = field(default_factory=dict)


class StartupFailed(Tagged):
    reason: str


class Ping(Tagged):
    """The heartbeat. A worker sends it back."""


class PeersLost(Tagged):
    """These ranks' workers from before `epoch` are dead. A worker sends it back."""

    ranks: tuple[int, ...]
    epoch: int


class TrimMemory(Tagged):
    """The engine has been idle for a while, so freed memory may go back to the system."""


class GetStats(Tagged):
    pass


class WorkerStats(Tagged):
    requests: int
    pages_used: dict[str, int]
    pages_total: dict[str, int]
    arena_bytes: int
    steps: int
    captured_steps: int
    largest_batch: dict[str, int]
    # Pages that only the prefix cache holds. They do not count as used.
    pages_cached: dict[str, int]
    host_pages_used: dict[str, int]
    # "prefix_query_tokens", "prefix_hit_tokens", "offloads" and "recomputes".
    counters: dict[str, int]


class EnableMetrics(Tagged):
    metrics: bool
    profiles: bool
    spans: bool = False


class Series(Record):
    family: str
    labels: tuple[str, ...]
    values: list[float]


class GetMetrics(Tagged):
    pass


class MetricsReport(Tagged):
    # Of counters and histograms, since the last report.
    increases: list[Series]
    gauges: list[Series]
    # Per node, the requests that have an unfinished call on it.
    in_flight: dict[str, set[int]]


class Transfer(Tagged):
    """The tensors of one message, as their reader or their sender timed them."""

    request: int
    # A value or a stream. With `name`, the result of the call that has them as that input.
    edge: int
    name: str
    sender: int
    reader: int
    by_reader: bool
    transport: str
    tensors: int
    size: int
    seconds: float


class SubscribeKVEvents(Tagged):
    """Start sending `StepReport` for a token node, and `KVEvents` for its cache."""

    node: str
    resource: str
    # False leaves the events out, where no prompt would be served from these pages.
    pages: bool


class KVEvents(Tagged):
    # Pages that requests hold.
    used: int
    events: list[KVEvent]


class StepReport(Tagged):
    load: StepLoad


Message = (
    Submit
    | Deliver
    | Items
    | Failed
    | Cancel
    | CancelAck
    | Release
    | ExecuteStep
    | Progress
    | Ready
    | StartupFailed
    | Ping
    | PeersLost
    | TrimMemory
    | GetStats
    | WorkerStats
    | EnableMetrics
    | GetMetrics
    | MetricsReport
    | Transfer
    | SubscribeKVEvents
    | KVEvents
    | StepReport
    | LoadAdapter
    | AdapterLoaded
    | UnloadAdapter
)
