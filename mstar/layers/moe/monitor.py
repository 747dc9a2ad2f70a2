"""What a module's mixture-of-experts layers need once per step: padding, and the load log."""

import logging

import torch
from torch import Tensor, nn

from mstar.distributed.parallel import current_parallel
from mstar.layers.attention.base import PagedAttention
from mstar.layers.moe.layer import MixtureOfExperts

log = logging.getLogger(__name__)


class ExpertLayers:
    """Make one at the end of a module's constructor. It finds the layers by itself."""

    def __init__(self, module: nn.Module) -> None:
        self._parallel = current_parallel()
        self._settings = self._parallel.experts
        self._layers = {
            path: part
            for path, part in module.named_modules()
            if isinstance(part, MixtureOfExperts)
        }
        self._steps = 0

    def before_forward(self, attention: PagedAttention) -> None:
        settings = self._settings
        if settings.mask_padding or settings.debug_check_routing or settings.log_expert_load_every:
            real_tokens = attention.sequence.split_tokens(attention.real_tokens)
            for layer in self._layers.values():
                layer.real_tokens = real_tokens

    def after_step(self) -> None:
        """The layers count on the device, since no Python runs while a graph is replayed."""
        every = self._settings.log_expert_load_every
        self._steps += 1
        if not (every and self._layers) or self._steps % every:
            return
        loads = [layer.load for layer in self._layers.values()]
        # A rank counts for all experts, but under sequence parallelism only its own tokens.
        total = self._parallel.sequence.all_reduce(torch.stack(loads))
        for load in loads:
            load.zero_()
        if self._parallel.whole.rank == 0:
            log.info("%s", self._describe(total.cpu(), every))

    def _describe(self, loads: Tensor, steps: int) -> str:
        by_rank = loads.unflatten(1, (self._parallel.tensor.size, -1)).sum(2)
        lines = [f"Expert load in the last {steps} steps: {_spread(by_rank.sum(0))}"]
        for path, ranks, experts in zip(self._layers, by_rank, loads, strict=True):
            busiest = f"busiest expert {int(experts.argmax())} with {int(experts.max())}"
            lines.append(f"  {path}: {_spread(ranks)}, {busiest}")
        return "\n".join(lines)


def _spread(by_rank: Tensor) -> str:
    counts = by_rank.tolist()
    return f"per rank {counts}, max/mean {max(counts) * len(counts) / max(sum(counts), 1):.2f}"
