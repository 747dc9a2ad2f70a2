"""CUDA graphs of a node's decode step, one per batch size."""

import bisect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 80, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512)

Outputs = tuple[Tensor, Tensor]


def bucket_sizes(max_rows: int) -> list[int]:
    largest = min(max_rows, _BUCKETS[-1])
    return [size for size in _BUCKETS if size < largest] + [largest]


class Graphs:
    def __init__(self) -> None:
        self._sizes: list[int] = []
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Outputs]] = {}
        self._pool: Any = None

    def capture(self, size: int, step: Callable[[], Outputs]) -> None:
        """`step` must read its inputs from fixed addresses. Capture the largest size first."""
        # Compilation and library set-up cannot happen during a capture.
        step()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool):
            outputs = step()
        self._pool = graph.pool()
        self._graphs[size] = graph, outputs
        bisect.insort(self._sizes, size)

    def size_for(self, rows: int) -> int | None:
        index = bisect.bisect_left(self._sizes, rows)
        return self._sizes[index] if index < len(self._sizes) else None

    def replay(self, size: int) -> Outputs:
        """The outputs last until the next replay of any size, as all share their memory."""
        graph, outputs = self._graphs[size]
        graph.replay()
        return outputs
