"""What a worker knows about a request. Values are opaque here."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from typing import Any

from mstar.graph.handles import Window
from mstar.kv_cache.hashing import Token, TokenHistory
from mstar.kv_cache.manager import CacheManager, PageTable
from mstar.transport import messages as wire
from mstar.transport.streams import StreamReceiver, StreamSender


class Reload:
    """Bring a preempted sequence back from the host."""


SequenceOperation = wire.Fork | wire.MoveOut | wire.MoveIn | wire.FreeSequence


@dataclass(eq=False, slots=True)
class FutureValue:
    """A value, or the promise of one."""

    data: Any = None
    resolved: bool = False
    dropped: bool = False
    waiters: list[Task] = field(default_factory=list)
    ranks: list[int] = field(default_factory=list)


class SequenceState(PageTable):
    __slots__ = ("queue",)

    def __init__(self, manager: CacheManager) -> None:
        super().__init__(manager)
        # Only the task at the head may run.
        self.queue: deque[Task] = deque()

    def queued_tokens(self) -> int:
        """The most that the calls now queued add here. Loops with no limit do not count."""
        total = 0
        for task in self.queue:
            if isinstance(task, CallTask):
                use, loop = task.call.segments[task.sequences.index(self)], task.call.loop
                total += use.commit * use.length * ((loop.limit or 0) if loop else 1)
            elif isinstance(task, SequenceTask) and isinstance(task.operation, wire.MoveOut):
                break
        return total


class WindowReader:
    """Cuts a stream into one task's windows. The cuts never depend on when items arrive."""

    def __init__(self, feed: wire.Feed) -> None:
        self._feed = feed
        self._stride = feed.first or feed.stride
        self._seen: deque[Any] = deque(maxlen=feed.size - feed.stride)
        self._fresh: deque[Any] = deque()
        self._gave_last = False
        self.taken = 0
        self.end: wire.End | None = None

    def push(self, items: wire.Items) -> None:
        self._fresh.extend(items.items)
        self.end = items.end

    @property
    def exhausted(self) -> bool:
        owes_flush = self._feed.flush and not self._gave_last
        return bool(self.end) and not (self._fresh or owes_flush or self._feed.endless)

    @property
    def is_empty(self) -> bool:
        """Whether the stream has ended without a single item."""
        return bool(self.end) and not (self.taken or self._fresh)

    @property
    def has_window(self) -> bool:
        return len(self._fresh) >= self._stride or bool(self.end and not self.exhausted)

    def take(self) -> Window:
        last = len(self._fresh) < self._stride and not self._gave_last
        fresh = [self._fresh.popleft() for _ in range(min(self._stride, len(self._fresh)))]
        window = Window([*self._seen, *fresh], len(fresh), last)
        self._seen.extend(fresh)
        self.taken += len(fresh)
        self._stride = min(2 * self._stride, self._feed.stride)
        self._gave_last |= last
        return window


@dataclass(eq=False, slots=True)
class StreamState:
    sender: StreamSender
    receiver: StreamReceiver = field(default_factory=StreamReceiver)
    readers: list[CallTask] = field(default_factory=list)
    # Items that came from a peer before the conductor named their readers.
    unread: list[wire.Items] = field(default_factory=list)
    sample_rate: int | None = None


@dataclass(eq=False, slots=True)
class RequestState:
    id: int
    values: dict[int, FutureValue] = field(default_factory=dict)
    sequences: dict[int, SequenceState] = field(default_factory=dict)
    streams: dict[int, StreamState] = field(default_factory=dict)
    tasks: set[Task] = field(default_factory=set)
    cancelled: bool = False
    adapter: wire.Adapter | None = None
    # When a listener runs out of the audio sent so far. None when nobody listens.
    plays_until: float | None = None
    cache_salt: str | None = None
    # Lower is more urgent. Ageing lowers it.
    priority: float = 0
    steps_overtaken: int = 0

    @property
    def precedence(self) -> tuple[float, int]:
        """The lower one gets pages first, and is preempted last."""
        return self.priority, self.id

    def holds(self, pool: CacheManager) -> bool:
        return any(table.manager is pool and table.pages for table in self.sequences.values())


@dataclass(eq=False, slots=True, kw_only=True)
class Task:
    """An operation that runs once its values exist and it heads all its sequences."""

    id: int
    request: RequestState
    sequences: list[SequenceState]
    values: dict[int, FutureValue] = field(default_factory=dict)
    blockers: int = 0
    retired: bool = False


@dataclass(eq=False, slots=True, kw_only=True)
class SequenceTask(Task):
    operation: SequenceOperation | Reload


@dataclass(eq=False, slots=True, kw_only=True)
class CallTask(Task):
    call: wire.Call
    reader: WindowReader | None = None
    emits: StreamState | None = None
    next_index: int = 0
    # Keeps its compiled grammar in the cache.
    grammar: object = None
    # Where its steps are added up, if they are timed.
    timing: wire.Timing | None = None
    # The rest is the scheduler's.
    admitted: bool = False
    adapter: int = 0
    inputs: dict[str, Any] = field(default_factory=dict)
    tokens: list[Token] = field(default_factory=list)
    # The cache indices of the tokens that a splice replaces.
    places: list[int] = field(default_factory=list)
    # Its sequence's history once the call is done, and the keys of the pages in that.
    history: TokenHistory | None = None
    block_hashes: list[bytes] = field(default_factory=list)
    recomputes: bool = False
    started: bool = False
    # How many of its tokens the prefix cache supplied, and how many are cached or scheduled.
    cached_tokens: int = 0
    cursor: int = 0
    slot: int = -1
    limit: float = 1
    # The steps after which a loop outgrows its cache's `short_context`.
    outgrows_at: int = -1
    launched: int = 0
    collected: int = 0
    latest: Any = None
    stateful_loop: bool = False
    speculates: bool = False
    drafts: list[int] = field(default_factory=list)

    @property
    def scores_prompt(self) -> bool:
        sampling = self.call.sampling
        return not self.call.loop and sampling is not None and sampling.prompt_logprobs is not None
