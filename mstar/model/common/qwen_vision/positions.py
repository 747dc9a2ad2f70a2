"""Tokens and their positions in time, row and column.

A video's times are fractions, and the engine's positions are whole. Those take six axes:
the three whole parts, and then each of those again plus its fraction, counted in 1 / `UNIT`. The
engine gives a plain token one number on all six, which is a fraction of zero.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from mstar.graph import PagedCache, Segment, Sequence

AXES, UNIT = 3, 1 << 16


def grid(rows: int, columns: int, times: Iterable[float] = (0,)) -> np.ndarray:
    """[3, tokens] for a view at each of `times`. Positions are whole, so those are rounded."""
    axes = np.rint([*times]).astype(int), np.arange(rows), np.arange(columns)
    return np.stack(np.meshgrid(*axes, indexing="ij")).reshape(AXES, -1)


@dataclass(frozen=True)
class Timeline:
    """Positions are relative, so that any choice of its tokens is a timeline too."""

    ids: np.ndarray
    # [3, tokens]: how far each token lies beyond the running position, in 1 / UNIT.
    offsets: np.ndarray
    # How far the running position moves after each.
    steps: np.ndarray

    @classmethod
    def of_line(cls, ids: Iterable[int]) -> Self:
        """Text or sound."""
        tokens = np.fromiter(ids, np.int64)
        return cls(tokens, np.zeros((3, len(tokens)), np.int64), np.full(len(tokens), UNIT))

    @classmethod
    def of_block(cls, ids: np.ndarray, offsets: np.ndarray) -> Self:
        """What follows goes on from the highest position in the last run of equal ids."""
        [others] = np.nonzero(ids != ids[-1])
        steps = np.zeros(len(ids), np.int64)
        steps[-1] = offsets[:, others.max(initial=-1) + 1 :].max() + UNIT
        return cls(ids, offsets, steps)

    @classmethod
    def join(cls, pieces: Iterable[list[int] | Self]) -> Self:
        parts = [cls.of_line(piece) if isinstance(piece, list) else piece for piece in pieces]
        columns = zip(*((part.ids, part.offsets, part.steps) for part in parts), strict=True)
        return cls(*(np.concatenate(column, axis=-1) for column in columns))

    def __len__(self) -> int:
        return len(self.ids)

    def select(self, chosen: np.ndarray) -> "Timeline":
        return Timeline(self.ids[chosen], self.offsets[:, chosen], self.steps[chosen])

    def place(self) -> "Placed":
        """Attention sees only distances, so all move until the next token's position is whole."""
        total = int(self.steps.sum())
        shift = -total % UNIT
        whole, fraction = np.divmod(self.offsets + self.steps.cumsum() - self.steps + shift, UNIT)
        return Placed(np.concatenate([whole, whole + fraction]), (total + shift) // UNIT)


@dataclass(frozen=True)
class Placed:
    # [2 * AXES, tokens]
    positions: np.ndarray
    next: int

    def segment(self, sequence: Sequence) -> Segment:
        total = self.positions.shape[1]
        if self.next == total and (self.positions == np.arange(total)).all():
            return sequence.segment(total)
        assert isinstance(sequence.resource, PagedCache)
        offsets = self.positions[: sequence.resource.position_axes]
        return sequence.segment(total, offsets=offsets, advance=self.next)
