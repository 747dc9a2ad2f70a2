"""What a request program holds in place of tensors.

A handle's value or pages are freed when the program lets go of it and its calls have run.
"""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from mstar.graph.resources import State
from mstar.protocol import TokenLogprobs
from mstar.transport.messages import Feed, Items


class _Owner(Protocol):
    """What a handle needs from its request."""

    async def _fetch(self, ref: Ref) -> Any: ...
    def _fork(self, source: Sequence, name: str) -> Sequence: ...
    def _drop_value(self, ref: Ref) -> None: ...
    def _drop_sequence(self, sequence: Sequence) -> None: ...


@dataclass(eq=False)
class Ref:
    """The result of a call. Pass it to other calls; await it only to branch on its value."""

    _request: _Owner
    id: int
    rank: int
    routed_to: set[int] = field(default_factory=set)

    def __await__(self) -> Generator[Any, None, Any]:
        return self._request._fetch(self).__await__()

    def __del__(self) -> None:
        self._request._drop_value(self)


@dataclass(eq=False)
class Sequence:
    """State in one resource. Calls on it run in order, and it follows them between workers."""

    _request: _Owner
    id: int
    resource: State
    name: str
    rank: int | None = None
    prompt_tokens: list[int] = field(default_factory=list)

    def segment(
        self,
        length: int = 0,
        *,
        causal: bool = True,
        commit: bool = True,
        advance: int | None = None,
        offsets: np.ndarray | None = None,
    ) -> Segment:
        """Describe the tokens that one step adds. A token walk fills in `length` itself.

        A segment with `commit=False` is scratch: it sees the sequence and leaves it unchanged.
        `offsets`, shaped [axes, length], gives each token's position relative to the sequence's,
        which then moves on by `advance`. By default tokens take consecutive positions.
        """
        return Segment(self, length, causal, commit, advance, offsets)

    def fork(self, name: str) -> Sequence:
        """A copy as of the calls so far. Full pages are shared."""
        return self._request._fork(self, name)

    def __del__(self) -> None:
        self._request._drop_sequence(self)


@dataclass(frozen=True, eq=False)
class Segment:
    sequence: Sequence
    length: int
    causal: bool
    commit: bool
    advance: int | None
    offsets: np.ndarray | None


@dataclass(frozen=True)
class Splice:
    """Embeddings that take the place of each `placeholder` token of a prompt, in order.

    `keys` has a digest of the content behind each. Without them the prompt is not cached.
    """

    placeholder: int
    embeddings: list[Ref]
    keys: list[bytes] | None = None

    def __post_init__(self) -> None:
        if self.keys is not None and len(self.keys) != len(self.embeddings):
            raise ValueError("a splice needs one key per embedding")


@dataclass(eq=False)
class Stream:
    """Items in order. Each call adds one; a loop or map adds its own and then ends the stream."""

    id: int
    name: str
    next_index: int = 0
    has_last_producer: bool = False
    producers: set[int] = field(default_factory=set)
    readers: set[int] = field(default_factory=set)
    sealed: bool = False
    routed_producers: set[int] = field(default_factory=set)
    sample_rate: int | None = None

    def window(
        self,
        size: int,
        stride: int | None = None,
        *,
        flush: bool = False,
        first: int | None = None,
        endless: bool = False,
    ) -> Windows:
        """Read `stride` new items at a time, after up to `size - stride` items already seen.

        Items left over at the end make a last, shorter window. With `flush` that window comes even
        when it has nothing new, for nodes that hold output back. With `first`, output starts
        sooner: the first window has that many new items, and the count doubles up to `stride`.
        With `endless`, windows with nothing new follow the last, so the loop must end by itself.
        """
        stride = size if stride is None else stride
        if not 1 <= stride <= size:
            raise ValueError("a window's stride must be between 1 and its size")
        if first is not None and not 1 <= first <= stride:
            raise ValueError("a first window must be between 1 and the stride")
        return Windows(self, Feed(self.id, size, stride, flush, first, endless))


@dataclass(frozen=True)
class Windows:
    stream: Stream
    feed: Feed


@dataclass(frozen=True)
class Window:
    """What one step of a map or a fed loop reads. The last `fresh` items are new."""

    items: list[Any]
    fresh: int
    last: bool


@dataclass
class Collected:
    """What `Request.collect` gives. `finish_reason` is "stop" or "length"."""

    items: list[Any] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    finish_reason: str = ""
    stop_token: int | None = None

    def _add(self, arrived: Items) -> None:
        self.items += arrived.items
        self.logprobs += arrived.logprobs or ()
        if arrived.end:
            self.finish_reason, self.stop_token = arrived.end.reason, arrived.end.stop_token
