"""The positions of a prompt's tokens on three axes: time, row and column."""

from collections.abc import Sequence as Values

import numpy as np

from mstar.graph import Segment, Sequence

AXES = 3


def line(count: int) -> np.ndarray:
    """[3, count] for text or sound, which counts up on every axis."""
    return np.tile(np.arange(count), (AXES, 1))


def grid(rows: int, columns: int, times: Values[float] = (0,)) -> np.ndarray:
    """[3, tokens] for a view at each of `times`. Positions are whole, so those are rounded."""
    axes = np.rint(times).astype(int), np.arange(rows), np.arange(columns)
    return np.stack(np.meshgrid(*axes, indexing="ij")).reshape(AXES, -1)


class Positions:
    """Built from blocks, each of which starts after the highest position of the one before."""

    def __init__(self) -> None:
        self._blocks: list[np.ndarray] = []
        self.next = 0

    def add(self, block: np.ndarray) -> None:
        if block.size:
            self._blocks.append(block + self.next)
            self.next += int(block.max()) + 1

    @property
    def offsets(self) -> np.ndarray:
        return np.concatenate(self._blocks, axis=1)

    def segment(self, cache: Sequence) -> Sequence | Segment:
        """What to give the prefill in place of `cache`. Later calls go on from `next`."""
        offsets = self.offsets
        if np.array_equal(offsets, line(offsets.shape[1])):
            return cache
        return cache.segment(offsets=offsets, advance=self.next)
