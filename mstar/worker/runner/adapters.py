"""Tells a node's layers which LoRA adapter each part of a step uses."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from mstar.layers.lora.mapping import using_mapping
from mstar.layers.lora.marks import is_mixing
from mstar.layers.lora.slots import AdapterSlots
from mstar.scheduler.output import ScheduledRequest

Rows = Sequence[ScheduledRequest]
Applying = AbstractContextManager[None]

_NOTHING = nullcontext()


class StepAdapters:
    """Each method gives a context in which to run, capture or replay a part of a step.

    `size` is that of its graph, if it has one. `splits_tokens` is for sequence parallelism, under
    which a layer sees only some of the tokens.
    """

    def __init__(
        self, module: object = None, slots: AdapterSlots | None = None, splits_tokens: bool = False
    ) -> None:
        self._slots, self._splits_tokens = slots, splits_tokens
        methods = dir(type(module)) if slots and not splits_tokens else []
        # The methods whose steps may have several adapters. The others get one at a time.
        self.mixing = frozenset(name for name in methods if is_mixing(getattr(type(module), name)))

    @property
    def variants(self) -> dict[bool, "StepAdapters"]:
        """What to capture, by `any_in` a step. Idle LoRA kernels would slow the base's steps."""
        return {True: self, False: NO_ADAPTERS} if self._slots else {False: self}

    def any_in(self, rows: Rows) -> bool:
        return bool(self._slots) and any(row.adapter for row in rows)

    def of_tokens(self, rows: Rows, size: int | None = None) -> Applying:
        """For an autoregressive forward pass."""
        if not self._slots:
            return _NOTHING
        return self._map(rows, "forward" in self.mixing, [r.spans[0].length for r in rows], size)

    def of_samples(self, rows: Rows) -> Applying:
        """For the methods that sample, which get one hidden state a row."""
        return self._map(rows, "forward" in self.mixing, 1, None)

    def of_walk(self, rows: Rows, function: object, size: int | None = None) -> Applying:
        """For a tensor walk's method, or for a function that it replays on `size` padded rows."""
        return self._map(rows, is_mixing(function) and not self._splits_tokens, None, size)

    def can_replay(self, rows: Rows, function: object, inputs: int) -> bool:
        """Whether a captured function with this many rows of input can tell their adapters."""
        if not self._slots or len({row.adapter for row in rows}) == 1:
            return True
        return is_mixing(function) and inputs == len(rows)

    def _map(
        self, rows: Rows, mixes: bool, lengths: list[int] | int | None, size: int | None
    ) -> Applying:
        if not self._slots:
            return _NOTHING
        adapters = [row.adapter for row in rows]
        if not mixes or (size is None and len(set(adapters)) == 1):
            adapters, lengths, size = adapters[:1], None, size and 1
        elif size and lengths is None and len(set(adapters)) == 1:
            adapters = adapters[:1] * size
        return using_mapping(self._slots.map(adapters, lengths, size))


NO_ADAPTERS = StepAdapters()
