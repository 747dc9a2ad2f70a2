"""RoPE whose frequencies depend on the longest position that it is given.

In a batch, that would let one request change another's result, so it is looked up in a table.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from mstar.graph import StartupError


class RotaryTable(nn.Module):
    """A short sequence's positions come first, and then a long one's. See `short_context`."""

    def __init__(self, rotary: nn.Module, lengths: list[int]) -> None:
        super().__init__()
        like = torch.empty(0)
        parts = [rotary(like, torch.arange(length)[None]) for length in lengths]
        self._tables = tree_map(lambda *tables: torch.cat(tables, dim=1)[0], *parts)

    def forward(self, x: Tensor, position_ids: Tensor) -> Any:
        return tree_map(lambda table: table[position_ids], self._tables)


def tabulate_rotaries(model: Any, max_seq_len: int) -> int | None:
    """Gives the length after which LongRoPE switches, if it does."""
    short_context = None
    for path, module in list(model.named_modules()):
        kind = getattr(module, "rope_type", "")
        # Phi-MoE switches its gain by the length, whatever kind of scaling it has.
        if kind and kind != "default" and "long_mscale" in module.config.rope_parameters:
            kind = "longrope"
        if "longrope" not in str(kind) and "dynamic" not in str(kind):
            continue
        if not isinstance(kind, str):
            raise StartupError(f"its layers mix kinds of RoPE that depend on the length: {kind}")
        # Dynamic scaling begins only past the longest sequence.
        lengths = [max_seq_len]
        if kind == "longrope":
            trained = module.config.rope_parameters["original_max_position_embeddings"]
            if trained < max_seq_len:
                short_context, lengths = trained, [trained, max_seq_len]
        model.set_submodule(path, RotaryTable(module, lengths))
    return short_context
