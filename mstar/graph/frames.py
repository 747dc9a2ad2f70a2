"""Nodes that generate frames of several codes, such as the talker of a speech model."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

from mstar.graph.handles import Ref, Segment, Sequence, Splice, Stream
from mstar.graph.nodes import AutoregressiveNode
from mstar.graph.request import Invocation, current_request
from mstar.graph.resources import Resource
from mstar.transport.messages import NO_TOKEN, Sampling


class FrameNode(AutoregressiveNode):
    """A node that samples `codes` codes at each step. Its module is a `layers.FrameModule`.

    Each position reads the codes of the step before and then one condition, such as a token of the
    text to speak. `vocab_size`, the masks, the penalties and the stop tokens apply to the first
    code. With `feed_width`, a loop's feed carries embeddings of that width in place of conditions.
    """

    def __init__(
        self,
        name: str,
        build: Callable[[Any], Any],
        resources: Collection[Resource],
        *,
        codes: int,
        prefill: str = "prefill",
        decode: str = "decode",
        feed_width: int = 0,
        **options: Any,
    ) -> None:
        super().__init__(name, build, resources, **options)
        self.codes, self.feed_width = codes, feed_width
        self._prefill, self._decode = prefill, decode
        self._declare(prefill)
        self._declare(decode)

    def prefill(
        self,
        prompt: Iterable[tuple[int, ...] | list[int]],
        *state: Sequence | Segment,
        splice: Splice | None = None,
    ) -> Ref:
        """Cache a prompt. A position lists its leading codes, if any, and then its condition.

        A splice replaces the conditions that equal its placeholder.
        """
        missing = (NO_TOKEN,) * self.codes
        frames = [(*given[:-1], *missing[len(given) - 1 :], given[-1]) for given in prompt]
        call = Invocation(self.name, self._prefill, None, state, {}, frames, splice=splice)
        return current_request()._enqueue(call)

    def decode(
        self,
        first: list[int],
        *state: Sequence | Segment,
        sampling: Sampling,
        limit: int | None = None,
        feed: Stream | None = None,
        conditions: Iterable[int] = (),
        emit: Stream | None = None,
    ) -> Ref:
        """Sample up to `limit` frames after the codes `first`, and emit each as a list.

        The conditions are the items of `feed`, of a frame its first code, and then `conditions`,
        the last of which is repeated. With none of those, the loop ends with its feed. An empty
        feed gives no frames.
        """
        self.check_sampling(sampling)
        for given in (sampling, sampling.residual or sampling):
            if given.logprobs is not None or given.grammar:
                raise ValueError(
                    f"node {self.name!r} samples frames, so it takes no logprobs or grammar"
                )
        codes = (*first, *[NO_TOKEN] * (self.codes - len(first)))
        call = Invocation(self.name, self._decode, None, state, {}, [codes], sampling)
        call.repeats, call.limit, call.emit, call.conditions = True, limit, emit, list(conditions)
        call.feed = feed and feed.window(1, endless=bool(call.conditions))
        if not (call.feed or call.conditions):
            raise ValueError("a frame loop needs a feed or conditions")
        if self.feed_width and call.conditions:
            raise ValueError(f"node {self.name!r} is fed embeddings, so it takes no conditions")
        return current_request()._enqueue(call)
