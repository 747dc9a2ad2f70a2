"""Nodes and their walks: the three verbs of a request program are call, `loop` and `map`."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

from mstar.graph.handles import Ref, Segment, Sequence, Splice, Stream, Windows
from mstar.graph.request import Invocation, current_request, literal_tokens
from mstar.graph.resources import Resource
from mstar.transport.messages import Sampling


def lazy(name: str, *args: Any, **kwargs: Any) -> Callable[[Any], Any]:
    """A `build` that calls "module:function" with `args`, then the weights, then `kwargs`.

    Only a worker that builds the node imports the module, which keeps torch out of the frontend.
    """
    return lambda weights: pkgutil.resolve_name(name)(*args, weights, **kwargs)


@dataclass(eq=False)
class Node:
    """One component of a model.

    `build` runs in each worker that hosts the node. It gets a `mstar.layers.Weights` and returns
    the module whose methods the walks name. `max_batch` caps the rows of a tensor walk's step on a
    GPU, and `max_cpu_batch` on a CPU, where a large batch only makes everyone wait. An `optional`
    node runs only where a config places it; `Request.is_placed` tells. If a config leaves out a
    node that is `beside` another, each of its walks runs where the other's of that name does.
    `parallel` lists which of "tp", "sp" and "ep" the module is written for.
    """

    name: str
    build: Callable[[Any], Any]
    resources: Collection[Resource] = ()
    _: KW_ONLY
    max_batch: int = 64
    max_cpu_batch: int | None = None
    optional: bool = False
    beside: str | None = None
    parallel: Collection[str] = ()
    walk_names: list[str] = field(default_factory=list, init=False)

    def walk(self, name: str, forward: str | None = None, *, gathers: bool = False) -> Walk:
        """Declare a tensor walk. Configs place it by `name`; it runs the method `forward`.

        One that `gathers` lets its worker's other work go first until it has a full batch. That
        suits a request's last step, where a further row costs little. It does not wait while one of
        its listeners is short of audio.
        """
        self._declare(name)
        return Walk(self.name, name, forward or name, gathers)

    def _declare(self, walk: str) -> None:
        if walk not in self.walk_names:
            self.walk_names.append(walk)


@dataclass(eq=False, kw_only=True)
class AutoregressiveNode(Node):
    """What token and frame nodes share. The engine samples for them, and keeps their history.

    `masks` names sets of banned tokens for `Sampling.mask`. On a GPU, steps with no input but
    tokens and splices run as CUDA graphs, unless `capture` is off. `max_prefill_tokens` lowers the
    config's `max_batch_tokens`, for a node whose running streams must keep a clock.
    """

    vocab_size: int
    masks: Mapping[str, Collection[int]] | None = None
    capture: bool = True
    max_prefill_tokens: int | None = None

    def check_sampling(self, sampling: Sampling | None) -> None:
        for mask in (sampling.mask, sampling.opening_mask) if sampling else ():
            if mask is not None and mask not in (self.masks or ()):
                raise ValueError(f"node {self.name!r} has no mask {mask!r}")


class TokenNode(AutoregressiveNode):
    """A node that reads tokens and samples the next one. Its module is a `layers.TokenModule`.

    With `draft_tokens`, the module proposes that many tokens after each step. The next step checks
    them, and advances by all that are right.
    """

    def __init__(
        self,
        name: str,
        build: Callable[[Any], Any],
        resources: Collection[Resource],
        *,
        prefill: str = "prefill",
        decode: str = "decode",
        draft_tokens: int = 0,
        **options: Any,
    ) -> None:
        super().__init__(name, build, resources, **options)
        self.draft_tokens = draft_tokens
        self.prefill = self.token_walk(prefill)
        self.decode = self.token_walk(decode)

    def token_walk(self, name: str) -> TokenWalk:
        """Declare a further name under which configs can place token calls."""
        self._declare(name)
        return TokenWalk(self, name)


@dataclass(frozen=True)
class Walk:
    """Runs one batched method. Inputs are plain data, arrays, references or lists of references."""

    node: str
    name: str
    forward: str
    gathers: bool = False
    shares_steps: bool = True

    def alone(self) -> Walk:
        """The same walk with a step for each call, for inputs that fill a GPU by themselves."""
        return replace(self, shares_steps=False)

    def __call__(
        self, *state: Sequence | Segment, emit: Stream | None = None, **inputs: Any
    ) -> Ref:
        return self._enqueue(state, inputs, emit=emit)

    def loop(
        self,
        carry: Any,
        *state: Sequence | Segment,
        limit: int | None = None,
        feed: Stream | Windows | None = None,
        emit: Stream | None = None,
        **inputs: Any,
    ) -> Ref:
        """Feed each step's result back as `carry`, and return the last.

        Ends after `limit` steps, when the forward reports the row done, or when `feed` runs out.
        """
        inputs["carry"] = carry
        return self._enqueue(state, inputs, repeats=True, limit=limit, feed=feed, emit=emit)

    def map(self, feed: Stream | Windows, *state: Sequence | Segment, **inputs: Any) -> Stream:
        """Run once per window of `feed`, and stream the results."""
        results = current_request().stream(self.name)
        self._enqueue(state, inputs, repeats=True, feed=feed, emit=results)
        return results

    def _enqueue(
        self, state: tuple[Sequence | Segment, ...], inputs: dict[str, Any], **rest: Any
    ) -> Ref:
        invocation = Invocation(self.node, self.name, self.forward, state, inputs, **rest)
        invocation.gathers, invocation.shares_steps = self.gathers, self.shares_steps
        return current_request()._enqueue(invocation)


@dataclass(frozen=True)
class TokenWalk:
    """Appends tokens to the first sequence given, then samples. A node's token walks batch as one.

    Further sequences are contexts or slots. A stop token is returned but never emitted: it ends
    the stream.
    """

    node: TokenNode
    name: str

    def __call__(
        self,
        tokens: list[int] | list[int | Ref],
        *state: Sequence | Segment,
        sampling: Sampling | None = None,
        splice: Splice | None = None,
        emit: Stream | None = None,
        **inputs: Any,
    ) -> Ref:
        """Without `sampling` the tokens are only cached, and the result is None."""
        return self._enqueue(list(tokens), state, inputs, sampling, splice=splice, emit=emit)

    def loop(
        self,
        first: int | Ref,
        *state: Sequence | Segment,
        sampling: Sampling,
        limit: int | None = None,
        feed: Stream | Windows | None = None,
        emit: Stream | None = None,
        **inputs: Any,
    ) -> Ref:
        """Sample up to `limit` tokens after `first`, and return the last.

        Also ends at a stop token, when the sequence is full, or when `feed` runs out.
        """
        return self._enqueue(
            [first], state, inputs, sampling, repeats=True, limit=limit, feed=feed, emit=emit
        )

    def _enqueue(
        self,
        tokens: list[int | Ref],
        state: tuple[Sequence | Segment, ...],
        inputs: dict[str, Any],
        sampling: Sampling | None,
        **rest: Any,
    ) -> Ref:
        if not tokens or not state:
            raise ValueError("a token walk needs at least one token and a sequence")
        # On a GPU an id outside the embedding table would take the whole worker down.
        literals = literal_tokens(tokens)
        if literals and (min(literals) < 0 or max(literals) >= self.node.vocab_size):
            raise ValueError(f"a token is outside the vocabulary of node {self.node.name!r}")
        self.node.check_sampling(sampling)
        invocation = Invocation(
            self.node.name, self.name, None, state, inputs, tokens, sampling, **rest
        )
        return current_request()._enqueue(invocation)
