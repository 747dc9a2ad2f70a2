"""Turns the calls of a request program into operations for the workers."""

from __future__ import annotations

import hashlib
import itertools
import secrets
from collections import Counter, defaultdict, deque
from collections.abc import AsyncIterator, Awaitable, Iterable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from mstar.graph.handles import Collected, Ref, Segment, Sequence, Splice, Stream, Windows
from mstar.graph.options import Options
from mstar.graph.resources import State
from mstar.transport import messages as wire
from mstar.transport.messages import CONDUCTOR

T = TypeVar("T")
CURRENT: ContextVar[Request] = ContextVar("request")
SPLICE_INPUT = "__splice__"


def current_request() -> Request:
    try:
        return CURRENT.get()
    except LookupError:
        raise RuntimeError("walks can only be called inside Model.run") from None


def literal_tokens(tokens: list[Any]) -> list[int]:
    """Those that are not references. Long prompts have none, and skip the Python loop."""
    if Ref not in set(map(type, tokens)):
        return tokens
    return [token for token in tokens if not isinstance(token, Ref)]


@dataclass
class Invocation:
    """The arguments of one call, loop or map."""

    node: str
    walk: str
    forward: str | None
    state: tuple[Sequence | Segment, ...]
    inputs: dict[str, Any]
    tokens: list[Any] = field(default_factory=list)
    sampling: wire.Sampling | None = None
    splice: Splice | None = None
    repeats: bool = False
    limit: int | None = None
    feed: Stream | Windows | None = None
    conditions: list[int] = field(default_factory=list)
    emit: Stream | None = None
    gathers: bool = False
    shares_steps: bool = True


class Link(Protocol):
    """What a request needs from the conductor."""

    def rank_of(self, node: str, walk: str) -> int: ...
    def is_placed(self, node: str) -> bool: ...
    def flush_soon(self) -> None: ...
    def expect_items(self, stream: int) -> Awaitable[Collected]: ...
    def expect_value(self, value: int) -> Awaitable[Any]: ...
    def add_output(self, modality: str, source: Any, metadata: dict[str, Any]) -> None: ...
    def end_streams(self, streams: list[Stream]) -> None: ...
    def outputs_so_far(self) -> Awaitable[object]: ...
    def spare_turns(self) -> int: ...


class Request:
    """The first argument of `Model.run`. Its underscored methods are for the engine."""

    def __init__(
        self,
        link: Link,
        options: Options,
        output_modalities: list[str],
        states: Mapping[str, State],
        client_streams: tuple[str, ...],
    ) -> None:
        self.seed = secrets.randbits(63) if options.seed is None else options.seed
        self._reuses_prefixes, self._cache_salt = options.prefix_cache, options.cache_salt
        self.output_modalities = output_modalities
        self._link = link
        self._states = states
        self._ids = itertools.count(1)
        self._calls_per_node: Counter[str] = Counter()
        self._operations: defaultdict[int, list[wire.Operation]] = defaultdict(list)
        self._open_streams: list[Stream] = []
        self._client_streams = {name: self.stream(name) for name in client_streams}
        for stream in self._client_streams.values():
            stream.producers.add(CONDUCTOR)
            stream.has_last_producer = True

    def sequence(self, resource: str, name: str = "main") -> Sequence:
        """A new, empty sequence in the named cache or slots."""
        return Sequence(self, next(self._ids), self._states[resource], name)

    def stream(self, name: str) -> Stream:
        """A new stream. Give it all its readers with no `await` between them."""
        stream = Stream(next(self._ids), name)
        self._open_streams.append(stream)
        return stream

    def client_stream(self, name: str) -> Stream:
        """One of the model's `client_streams`, which the client of a live call feeds."""
        return self._client_streams[name]

    def collect(self, stream: Stream) -> Awaitable[Collected]:
        """All of a stream once it has ended, for the program rather than the client."""
        self._read(stream, CONDUCTOR)
        return self._link.expect_items(stream.id)

    def is_placed(self, node: str) -> bool:
        """Whether the config runs the named node. Only an optional node can be left out."""
        return self._link.is_placed(node)

    def output(self, modality: str, source: Any, *, sample_rate: int | None = None) -> None:
        """Send a stream, a reference or a plain value to the client.

        Text is token ids or strings, audio is float samples at `sample_rate`, an image is a uint8
        array [height, width, 3], and any other modality is a float array. Outputs of one modality
        reach the client one after another, in the order of these calls.
        """
        if (modality == "audio") != (sample_rate is not None):
            raise ValueError("audio output needs a sample_rate, and other output takes none")
        if isinstance(source, Stream):
            self._read(source, CONDUCTOR)
            source.sample_rate = sample_rate
        elif isinstance(source, Ref):
            self._route(source, CONDUCTOR)
        self._link.add_output(modality, source, {"sample_rate": sample_rate} if sample_rate else {})

    async def pace(self, pieces: Iterable[T], ahead: int = 3) -> AsyncIterator[tuple[int, T]]:
        """Like `enumerate`, for a loop whose every turn outputs one piece of a long reply.

        Up to `ahead` turns run beside the oldest whose output is unfinished, and fewer on a busy
        server. A stream that is made in a turn takes no items after it.
        """
        turns: deque[Awaitable[object]] = deque()
        for numbered in enumerate(pieces):
            while len(turns) > min(ahead, self._link.spare_turns()):
                await turns.popleft()
            first_id = next(self._ids)
            yield numbered
            self._link.end_streams(self._unended_streams(first_id))
            turns.append(self._link.outputs_so_far())

    def _enqueue(self, call: Invocation) -> Ref:
        rank = self._link.rank_of(call.node, call.walk)
        segments = [s.segment() if isinstance(s, Sequence) else s for s in call.state]
        if len({segment.sequence for segment in segments}) < len(segments):
            raise ValueError("a call can use each sequence only once")
        if call.tokens and any(segment.length for segment in segments[1:]):
            raise ValueError("a token walk adds tokens to its first sequence only")
        inputs, refs = self._split_inputs(call, rank)
        result = Ref(self, next(self._ids), rank)
        literals = literal_tokens(call.tokens)
        tokens: list[Any] = literals
        if len(literals) < len(call.tokens):
            tokens = [-self._route(t, rank) if isinstance(t, Ref) else t for t in call.tokens]
        operation = wire.Call(
            result=result.id,
            node=call.node,
            walk=call.walk,
            forward=call.forward,
            seed=self._seed_for(call, segments),
            segments=[
                self._use(segment, rank, len(call.tokens) if index == 0 else 0)
                for index, segment in enumerate(segments)
            ],
            inputs=inputs,
            refs=refs,
            tokens=tokens,
            placeholder=call.splice.placeholder if call.splice else None,
            splice_keys=call.splice.keys if call.splice else None,
            sampling=call.sampling,
            reuses_prefixes=self._reuses_prefixes,
            gathers=call.gathers,
            shares_steps=call.shares_steps,
        )
        if call.tokens and not isinstance(call.tokens[0], tuple):
            prompt = segments[0].sequence.prompt_tokens
            prompt += literals
            if call.sampling and call.sampling.repetition_penalty != 1:
                operation.history = list(prompt)
        if call.repeats:
            operation.loop = wire.Loop(call.limit, self._feed(call.feed, rank), call.conditions)
        if call.emit:
            self._produce(call.emit, operation, rank)
        self._send(rank, operation)
        return result

    def _split_inputs(
        self, call: Invocation, rank: int
    ) -> tuple[dict[str, Any], dict[str, int | list[int]]]:
        inputs: dict[str, Any] = {}
        refs: dict[str, int | list[int]] = {}
        spliced = {SPLICE_INPUT: call.splice.embeddings} if call.splice else {}
        for name, value in (call.inputs | spliced).items():
            if isinstance(value, Ref):
                refs[name] = self._route(value, rank)
            elif isinstance(value, list) and value and isinstance(value[0], Ref):
                refs[name] = [self._route(ref, rank) for ref in value]
            else:
                inputs[name] = value
        return inputs, refs

    def _seed_for(self, call: Invocation, segments: list[Segment]) -> int:
        """A key for the call's sampling that neither placement nor batching can change.

        A token's sample also depends on its place in the sequence, and on nothing else, so a reply
        resumed from its own prefix continues as it would have.
        """
        if call.tokens:
            scope: object = segments[0].sequence.name
        else:
            self._calls_per_node[call.node] += 1
            scope = self._calls_per_node[call.node]
        digest = hashlib.blake2b(f"{self.seed}/{call.node}/{scope}".encode(), digest_size=8)
        return int.from_bytes(digest.digest(), "little") >> 1

    def _use(self, segment: Segment, rank: int, token_count: int) -> wire.SegmentUse:
        sequence, length = segment.sequence, token_count or segment.length
        resource = sequence.resource.name
        if sequence.rank is not None and sequence.rank != rank:
            moved = Ref(self, next(self._ids), sequence.rank)
            self._send(sequence.rank, wire.MoveOut(sequence.id, resource, moved.id))
            self._send(rank, wire.MoveIn(sequence.id, resource, self._route(moved, rank)))
        sequence.rank = rank
        offsets = None
        if segment.offsets is not None:
            shape = (getattr(sequence.resource, "position_axes", 0), length)
            if segment.offsets.shape != shape:
                raise ValueError(f"the offsets of this segment must have the shape {shape}")
            offsets = segment.offsets.astype(int).tolist()
        advance = length if segment.advance is None else segment.advance
        return wire.SegmentUse(
            sequence.id, resource, length, segment.causal, segment.commit, advance, offsets
        )

    def _feed(self, source: Stream | Windows | None, rank: int) -> wire.Feed | None:
        if source is None:
            return None
        windows = source.window(1) if isinstance(source, Stream) else source
        self._read(windows.stream, rank)
        return windows.feed

    def _read(self, stream: Stream, rank: int) -> None:
        if stream.sealed:
            raise ValueError(f"stream {stream.name!r} must get all its readers at once")
        stream.readers.add(rank)
        self._link.flush_soon()

    def _produce(self, stream: Stream, operation: wire.Call, rank: int) -> None:
        if stream.has_last_producer:
            raise ValueError(f"stream {stream.name!r} already has a producer that ends it")
        operation.emit, operation.first_index = stream.id, stream.next_index
        stream.next_index += 1
        stream.has_last_producer = operation.loop is not None
        stream.producers.add(rank)

    def _route(self, ref: Ref, rank: int) -> int:
        if rank != ref.rank and rank not in ref.routed_to:
            ref.routed_to.add(rank)
            self._send(ref.rank, wire.RouteValue(ref.id, rank))
        return ref.id

    async def _fetch(self, ref: Ref) -> Any:
        self._route(ref, CONDUCTOR)
        return await self._link.expect_value(ref.id)

    def _fork(self, source: Sequence, name: str) -> Sequence:
        fork = Sequence(self, next(self._ids), source.resource, name, source.rank)
        fork.prompt_tokens += source.prompt_tokens
        if source.rank is not None:
            self._send(source.rank, wire.Fork(source.id, fork.id, source.resource.name))
        return fork

    def _drop_value(self, ref: Ref) -> None:
        for rank in (ref.rank, *ref.routed_to):
            self._send(rank, wire.DropValue(ref.id))

    def _drop_sequence(self, sequence: Sequence) -> None:
        if sequence.rank is not None:
            self._send(sequence.rank, wire.FreeSequence(sequence.id, sequence.resource.name))

    def _send(self, rank: int, operation: wire.Operation) -> None:
        self._operations[rank].append(operation)
        self._link.flush_soon()

    def _unended_streams(self, first_id: int = 0) -> list[Stream]:
        """Once the program or a turn is over: the streams that the conductor must end itself."""
        streams = [s for s in self._open_streams if s.id >= first_id and not s.has_last_producer]
        for stream in streams:
            stream.producers.add(CONDUCTOR)
            stream.has_last_producer = True
        return streams

    def _take_operations(self) -> dict[int, list[wire.Operation]]:
        """What was enqueued since the last time, per rank."""
        by_rank, self._operations = self._operations, defaultdict(list)
        for stream in self._open_streams:
            stream.sealed = bool(stream.readers)
            for rank in stream.producers - stream.routed_producers if stream.sealed else ():
                stream.routed_producers.add(rank)
                route = wire.RouteStream(stream.id, sorted(stream.readers), stream.sample_rate)
                by_rank[rank].append(route)
        self._open_streams = [
            s for s in self._open_streams if not (s.has_last_producer and s.readers)
        ]
        return by_rank
