"""Divides a request between engines at its first token call, with no help from the model.

An engine in the encode role stops there and hands on the embeddings for the prompt. One in the
prefill role runs all but the last token, and hands on the cache and any recurrent state. The engine
that takes over runs the same program: it skips what it was handed, and samples the first token
itself. If a handoff does not arrive or does not fit, it computes everything, so the reply never
depends on one.
"""

import asyncio
import hashlib
import logging
from dataclasses import replace
from typing import Any, Literal

import msgspec
from msgspec import Struct

from mstar.deployment import Deployment
from mstar.errors import BadRequest, RequestError
from mstar.graph import (
    Model,
    PagedCache,
    Prompt,
    RecurrentState,
    Ref,
    Request,
    Segment,
    Sequence,
    TokenNode,
)
from mstar.graph.request import Invocation, literal_tokens
from mstar.transport import messages as wire
from mstar.transport.messages import CONDUCTOR, OUTSIDE

log = logging.getLogger(__name__)

Kind = Literal["cache", "embeddings"]
# Mooncake itself waits a minute for a frozen peer.
_READ_TIMEOUT_SECONDS = 10
_SLOWEST_BYTES_PER_SECOND = 100e6


class Handoff(Struct):
    kind: Kind
    # The node that made the tensors, and the call that they are for.
    source: str
    node: str
    walk: str
    # It is for the first `length` tokens of a prompt with this digest.
    length: int
    digest: str
    descriptors: list[wire.TransferDescriptor]
    # Identifies the weights that made the tensors, and how they were rounded.
    weights: str = ""


class _Stop(BaseException):
    """Ends a program where another engine is to take over."""


class DividedRequest(Request):
    """A request of an engine that has a role."""

    # For the next engine, once `run` has returned. It is empty if there is nothing to hand on.
    outgoing: dict[str, Any] | None = None

    async def run(
        self,
        deployment: Deployment,
        prompt: Prompt | None,
        given: Any,
        adapter: wire.Adapter | None,
    ) -> None:
        self._deployment, self._adapter = deployment, adapter
        self._reached_tokens = False
        # Calls that need not run unless something reads their result, by that result's id.
        self._held: dict[int, tuple[int, wire.Call]] = {}
        self._producers: dict[int, str] = {}
        self._holds_calls = False
        self._exported: tuple[Handoff, list[Ref]] | None = None
        self._received = await self._receive(_parse(given, deployment.model)) if given else None
        try:
            await deployment.model.run(self, prompt)
        except _Stop:
            self.outgoing = await self._export()
        finally:
            self._received = self._exported = None

    async def _receive(self, handoff: Handoff) -> tuple[Handoff, list[Ref]] | None:
        if handoff.weights != self._identify_weights(handoff.kind):
            log.warning(
                "A handoff is from other weights, or another config, dtype, quantization "
                "or adapter, so it is computed again here"
            )
            return None
        rank = self._link.rank_of(handoff.node, handoff.walk)
        values, faults = ([self._new_ref(rank) for _ in handoff.descriptors] for _ in range(2))
        for descriptor, value, fault in zip(handoff.descriptors, values, faults, strict=True):
            self._send(
                rank, wire.Import(value.id, fault.id, descriptor, handoff.source, handoff.node)
            )
            self._route(fault, CONDUCTOR)
        size = sum(descriptor.size for descriptor in handoff.descriptors)
        try:
            async with asyncio.timeout(_READ_TIMEOUT_SECONDS + size / _SLOWEST_BYTES_PER_SECOND):
                reason = next(filter(None, [await fault for fault in faults]), "")
        except TimeoutError:
            reason = "reading it took too long"
        if reason:
            log.warning("A handoff did not arrive, so it is computed again here: %s", reason)
        return None if reason else (handoff, values)

    async def _export(self) -> dict[str, Any]:
        if not self._exported:
            return {}
        handoff, values = self._exported
        # The worker answers for each value with the place where it has left it.
        answers = [self._link.expect_value(self._route(value, OUTSIDE)) for value in values]
        descriptors = [await answer for answer in answers]
        if not all(descriptors):
            return {}
        handoff.descriptors = msgspec.convert(descriptors, list[wire.TransferDescriptor])
        return msgspec.to_builtins(handoff)

    def _enqueue(self, call: Invocation) -> Ref:
        if self._reached_tokens:
            return super()._enqueue(call)
        if not call.tokens:
            self._holds_calls = not (call.state or call.emit or call.repeats)
            result = super()._enqueue(call)
            self._holds_calls, self._producers[result.id] = False, call.node
            return result
        self._reached_tokens, whole, role = True, call, self._deployment.role
        if self._received:
            call = self._skip_received(call, *self._received)
            self._received = None
        if role == "decode":
            return super()._enqueue(call)
        if role == "encode":
            self._export_embeddings(call)
        elif _has_a_movable_cache(whole) and len(call.tokens) > 1:
            self._export_cache(whole, call)
        raise _Stop

    def _skip_received(self, call: Invocation, handoff: Handoff, refs: list[Ref]) -> Invocation:
        fits = handoff.digest == self._digest(handoff.kind, call, handoff.length)
        if fits and handoff.kind == "embeddings" and call.splice:
            return replace(call, splice=replace(call.splice, embeddings=refs))
        sequences = _sequences(call)
        fits &= handoff.length < len(call.tokens) and len(refs) == len(sequences)
        if fits and _has_a_movable_cache(call):
            for sequence, moved in zip(sequences, refs, strict=True):
                self._send(moved.rank, wire.MoveIn(sequence.id, sequence.resource.name, moved.id))
                sequence.rank = moved.rank
            sequences[0].prompt_tokens += literal_tokens(call.tokens[: handoff.length])
            return _part(replace(call, splice=None), handoff.length, len(call.tokens))
        log.warning("A handoff is for another prompt, model or page size, so it is left unused")
        return call

    def _export_embeddings(self, call: Invocation) -> None:
        if call.splice and (embeddings := call.splice.embeddings):
            source = self._producers.get(embeddings[0].id, call.node)
            handoff = self._describe("embeddings", source, call, len(call.tokens))
            self._exported = handoff, embeddings

    def _export_cache(self, whole: Invocation, call: Invocation) -> None:
        silent = replace(call, sampling=None, emit=None)
        rank, values = super()._enqueue(_part(silent, 0, len(call.tokens) - 1)).rank, []
        for sequence in _sequences(call):
            values.append(moved := self._new_ref(rank))
            self._send(rank, wire.MoveOut(sequence.id, sequence.resource.name, moved.id))
        self._exported = self._describe("cache", call.node, whole, len(whole.tokens) - 1), values

    def _describe(self, kind: Kind, source: str, call: Invocation, length: int) -> Handoff:
        digest, weights = self._digest(kind, call, length), self._identify_weights(kind)
        return Handoff(kind, source, call.node, call.walk, length, digest, [], weights)

    def _identify_weights(self, kind: Kind) -> str:
        """Embeddings owe nothing to the token nodes, and may come from a CPU in another dtype."""
        deployment, is_cache = self._deployment, kind == "cache"
        rounded = [
            f"{name}={method}"
            for name, method in sorted(deployment.placement.quantization.items())
            if method and (is_cache or not isinstance(deployment.model.nodes[name], TokenNode))
        ]
        weights = [deployment.fingerprint, *([self._adapter.digest] if self._adapter else [])]
        return " ".join([*weights, *rounded, *[deployment.dtype] * is_cache])

    def _digest(self, kind: Kind, call: Invocation, length: int) -> str:
        """Covers all that must be equal for the tensors to be right and to fit."""
        state, splice, deployment = call.state[0], call.splice, self._deployment
        cache, *others = (sequence.resource for sequence in _sequences(call))
        facts: list[Any] = [deployment.config.model, literal_tokens(call.tokens[:length])]
        facts += [splice.keys, len(splice.embeddings)] if splice else []
        if isinstance(cache, PagedCache):
            facts += [cache.layers, cache.kv_heads, cache.head_dim]
            if kind == "cache":
                settings = deployment.caches[cache.name]
                facts += [settings.page_size, settings.prefix_cache_salt, self._cache_salt]
                facts += [other.shape for other in others if isinstance(other, RecurrentState)]
                if isinstance(state, Segment) and state.offsets is not None:
                    facts.append(state.offsets[:, : length + 1].astype(int).tolist())
        return hashlib.blake2b(msgspec.msgpack.encode(facts), digest_size=16).hexdigest()

    def _new_ref(self, rank: int) -> Ref:
        return Ref(self, next(self._ids), rank)

    def _send(self, rank: int, operation: wire.Operation) -> None:
        if rank == OUTSIDE:
            return
        if isinstance(operation, wire.Call) and self._holds_calls and not operation.refs:
            self._held[operation.result] = rank, operation
        elif isinstance(operation, wire.DropValue) and operation.value in self._held:
            del self._held[operation.value]
        else:
            super()._send(rank, operation)

    def _route(self, ref: Ref, rank: int) -> int:
        if held := self._held.pop(ref.id, None):
            super()._send(*held)
        return super()._route(ref, rank)


def _sequences(call: Invocation) -> list[Sequence]:
    return [state if isinstance(state, Sequence) else state.sequence for state in call.state]


def _part(call: Invocation, start: int, end: int) -> Invocation:
    """The call for some of its tokens. The sequence is left at the next token's first position."""
    first, *others = call.state
    if isinstance(first, Segment) and (offsets := first.offsets) is not None:
        origin, whole = int(offsets[0, start]) if start else 0, first.advance or len(call.tokens)
        following = int(offsets[0, end]) if end < len(call.tokens) else whole
        first = replace(first, offsets=offsets[:, start:end] - origin, advance=following - origin)
    return replace(call, tokens=call.tokens[start:end], state=(first, *others))


def _has_a_movable_cache(call: Invocation) -> bool:
    """Causal tokens into one new sequence, the last of which needs no embedding."""
    first, (sequence, *others) = call.state[0], _sequences(call)
    if isinstance(first, Segment) and not (first.causal and first.commit):
        return False
    return (
        (isinstance(first, Sequence) or first.offsets is not None)
        and all(isinstance(other.resource, RecurrentState) for other in others)
        and isinstance(sequence.resource, PagedCache)
        # The engine that answers needs the logits of every token.
        and (call.sampling is None or call.sampling.prompt_logprobs is None)
        and not (sequence.prompt_tokens or call.inputs or call.repeats)
        and len(literal_tokens(call.tokens)) == len(call.tokens)
        and not (call.splice and call.tokens[-1] == call.splice.placeholder)
    )


def _parse(given: Any, model: Model) -> Handoff:
    try:
        handoff = msgspec.convert(given, Handoff)
    except msgspec.ValidationError as error:
        raise BadRequest(f"the handoff is malformed: {error}") from None
    node = model.nodes.get(handoff.node)
    if not (node and handoff.walk in node.walk_names):
        raise RequestError(f"the handoff is for another model, with a node {handoff.node!r}")
    return handoff
