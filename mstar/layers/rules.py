"""Bans that depend on what a row has sampled so far."""

from typing import Protocol

from torch import Tensor


class TokenRules(Protocol):
    """What a token node's module may return from `token_rules(slots, device)`.

    It keeps each running call's state on the device, by slot. `restrict` and `advance` are part of
    the captured step, so they must not read a tensor's values on the host.
    """

    def start(self, slot: int, mask: str | None, generated: list[int]) -> None:
        """A call takes the slot. `generated` has a loop's first token, and is otherwise empty."""

    def restrict(self, logits: Tensor, slots: Tensor) -> Tensor:
        """The logits to sample from."""

    def advance(self, slots: Tensor, tokens: Tensor) -> None:
        """Take note of the sampled tokens."""
