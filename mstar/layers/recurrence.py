"""Metadata for recurrent layers' kernels: which tokens of a step go into which slot."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from mstar.kv_cache.pool import Span
from mstar.layers.attention.base import GraphMode
from mstar.layers.staging import upload

BLOCK = 64


class Recurrence:
    """A `RecurrentState`, planned for the current step.

    A graph sees `table` at a fixed address, so its kernels need no split op in any step. It
    is int32 [entries, 4]. The first entry counts the three kinds that follow it, in this order:
    rows of one token, longer rows, and the longer rows' blocks of up to `BLOCK` tokens. Each of
    those is (first token, end, slot, its row's first token). Tokens that pad a step may be in none.
    """

    table: Tensor
    # True where no row can have more than one token.
    only_decodes: bool

    def __init__(self, state: Tensor) -> None:
        # The whole pool, [slots, *shape].
        self.state = state
        self._buffers: dict[int, Tensor] = {}
        self._decoding_slots = b""

    def plan(self, spans: list[Span], lengths: list[int], replay: GraphMode) -> None:
        packed = b"".join([span.pages for span in spans])
        slots = np.frombuffer(packed, np.int32)
        for row in [row for row, span in enumerate(spans) if not span.past]:
            self.state[int(slots[row])].zero_()
        self.only_decodes = replay.whole
        if replay.whole and packed == self._decoding_slots:
            return
        self._decoding_slots = packed if replay.whole else b""
        into = None
        if tokens := len(spans) if replay.whole else replay.padded_tokens:
            if tokens not in self._buffers:
                self._buffers[tokens] = self.state.new_zeros(4 * (tokens + 1), dtype=torch.int32)
            into = self._buffers[tokens]
        [table] = upload([_table(slots, np.array(lengths))], self.state.device, into)
        self.table = table if into is None else into.view(-1, 4)


def rows_of(table: Tensor) -> Iterator[tuple[slice, int]]:
    """Each row's tokens and slot, for code on the host."""
    (singles, longer, _, _), *entries = table.tolist()
    for first, end, slot, _ in entries[: singles + longer]:
        yield slice(first, end), slot


def _table(slots: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    ends = np.cumsum(lengths)
    rows = np.stack([ends - lengths, ends, slots, ends - lengths], axis=1)
    singles, longer = rows[lengths == 1], rows[lengths > 1]
    blocks = [
        (start, min(start + BLOCK, end), slot, first)
        for first, end, slot, _ in longer.tolist()
        for start in range(first, end, BLOCK)
    ]
    counts = (len(singles), len(longer), len(blocks), 0)
    return np.concatenate([[counts], singles, longer, np.array(blocks, int).reshape(-1, 4)])
