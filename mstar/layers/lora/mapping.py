"""Which adapter each token of a step uses, as tables that a CUDA graph can read."""

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

# Adapters are stored in chunks of this many ranks, so that a small one costs little in a big slot.
CHUNK_RANK = 16
# A table's entry is an adapter's first chunk times this, plus its number of chunks.
MOST_CHUNKS = 256
BASE, NO_TOKENS = 0, -1


class LayerSlots(NamedTuple):
    """One layer's share of all slots. Each projection of a fused layer is a part."""

    # [chunks, parts, CHUNK_RANK, inputs] and [chunks, CHUNK_RANK, outputs]. B has the scale in it.
    a: Tensor
    b: Tensor
    chunks_per_slot: int
    # Where each part's outputs start, and the last one's end.
    bounds: tuple[int, ...]
    # The same on the device, in multiples of `alignment`.
    bounds_table: Tensor
    alignment: int


class LoRAMapping(NamedTuple):
    """With `members`, an entry is for a block of tokens. Without, it is for a whole row."""

    layers: Mapping[nn.Module, LayerSlots]
    entries: Tensor
    # [blocks, block size]: indices among `tokens`, and -1 in unused places.
    members: Tensor | None = None
    tokens: int = 0

    def run_length(self, total: int) -> int:
        """A layer's `total` inputs are one run for each row, or several runs of all tokens."""
        unit = len(self.entries) if self.members is None else self.tokens
        if total % unit:
            raise ValueError(f"a layer has {total} inputs, which breaks mixes_adapters' promise")
        return total // unit if self.members is None else unit


_current: ContextVar[LoRAMapping | None] = ContextVar("lora", default=None)
current_mapping = _current.get


@contextlib.contextmanager
def using_mapping(mapping: LoRAMapping | None) -> Iterator[None]:
    restore = _current.set(mapping)
    try:
        yield
    finally:
        _current.reset(restore)


def block_size(tokens: int) -> int:
    return 16 if tokens <= 256 else 64


def group_tokens(entries: np.ndarray, most_kinds: int) -> list[np.ndarray]:
    """From an entry per token to one per block, and the blocks' members.

    A block's tokens share an adapter, so a kernel reads its weights once for all of them. The
    shapes depend only on the number of tokens and on `most_kinds`.
    """
    count, size = len(entries), block_size(len(entries))
    kinds, totals = np.unique(entries, return_counts=True)
    blocks = -(-totals // size)
    unused = blocks * size - totals
    places = np.arange(count) + (unused.cumsum() - unused).repeat(totals)
    table = np.full(min(count, count // size + most_kinds), NO_TOKENS)
    table[: blocks.sum()] = kinds.repeat(blocks)
    members = np.full((len(table), size), -1)
    members.flat[places] = entries.argsort(kind="stable")
    return [table, members]
