"""What the engine calls on a node's module. A plain `nn.Module` may define the same methods."""

from typing import Protocol, TypeVar

import torch
from torch import Tensor, nn

from mstar.layers.batch import Capture


class LogitsProcessor(Protocol):
    """Restricts what each row may sample, by what it has sampled so far."""

    def restrict(self, logits: Tensor, slots: Tensor) -> Tensor:
        """The logits to sample from."""

    def advance(self, slots: Tensor, tokens: Tensor) -> None:
        """Take note of the sampled tokens."""


class TokenRules(LogitsProcessor, Protocol):
    """A module's own logits processor, which keeps each running call's state by slot.

    `restrict` and `advance` are part of the captured step, so they must not read a tensor's values
    on the host.
    """

    def start(self, slot: int, mask: str | None, generated: list[int]) -> None:
        """A call takes the slot. `generated` has a loop's first token, and is otherwise empty."""


class CodeSampler(Protocol):
    """The engine's sampler, for one step of a frame loop."""

    def __call__(self, logits: Tensor, unpenalised: Tensor | None = None) -> Tensor:
        """One int32 code a row. The first call follows `Sampling`, and later ones its `residual`.

        The penalties leave out the first codes that `unpenalised` lists.
        """

    def noise(self, size: int) -> Tensor:
        """Standard normal float32 [rows, size], fixed by each row's seed and position."""


class NodeModule(nn.Module):
    """Each tensor walk of the node is a further method, which takes a `Batch`."""

    def captures(self) -> list[Capture]:
        """The functions to run as CUDA graphs."""
        return []

    def after_step(self) -> None:
        """Follows the launch of each autoregressive step, also where a graph has replayed."""


class TokenModule(NodeModule):
    """For a `TokenNode`. `forward(batch)` gives the hidden state of each of `batch.tokens`."""

    def logits(self, hidden: Tensor) -> Tensor:
        raise NotImplementedError

    def token_rules(self, slots: int, device: torch.device) -> TokenRules | None:
        return None

    def propose(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        """[rows, draft_tokens]: guesses at what follows `tokens`, which `hidden` gave."""
        raise NotImplementedError


class FrameModule(NodeModule):
    """For a `FrameNode`. `batch.tokens` is [tokens, codes + 1], with the condition last."""

    def sample_frame(self, hidden: Tensor, previous: Tensor, sample: CodeSampler) -> Tensor:
        """The next codes, as int32 [rows, codes]. `previous` is what each row has just read."""
        raise NotImplementedError


Base = TypeVar("Base", bound=NodeModule)


def with_base(module: nn.Module, base: type[Base]) -> Base:
    """Gives a plain module the defaults of `base` for the methods that it does not define."""
    if not isinstance(module, base):
        module.__class__ = type(type(module).__name__, (type(module), base), {})
    assert isinstance(module, base)
    return module
