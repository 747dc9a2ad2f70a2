"""Captures a forward as a piecewise CUDA graph, with split ops that run eagerly in between.

The pieces depend only on the number of tokens. What depends on how those divide into rows, such as
attention, is a split op, so one capture serves any mix of prompts and running streams.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

# Reads its first argument and fills its second, which has the same shape.
SplitOp = Callable[[Tensor, Tensor], object]

_capturing: ContextVar["PiecewiseGraph | None"] = ContextVar("capturing", default=None)


def run_split_op(op: SplitOp, x: Tensor) -> Tensor:
    """Run `op` on [tokens, ...], outside the graphs if this forward is being captured."""
    if piecewise := _capturing.get():
        return piecewise.split_at(op, x)
    out = x.new_empty(x.shape)
    op(x, out)
    return out


def is_capturing() -> bool:
    return _capturing.get() is not None


class GraphMemory:
    """What the captures of one node share. Capture the largest size first."""

    def __init__(self) -> None:
        self.pool = torch.cuda.graph_pool_handle()
        self.stream = torch.cuda.Stream()
        self._buffers: dict[Any, tuple[Tensor, Tensor]] = {}

    def buffers_like(self, x: Tensor) -> tuple[Tensor, Tensor]:
        key = (x.shape[1:], x.dtype)
        if key not in self._buffers:
            self._buffers[key] = x.new_zeros(x.shape), x.new_zeros(x.shape)
        source, target = self._buffers[key]
        return source[: len(x)], target[: len(x)]


class PiecewiseGraph:
    """`forward` must read its inputs from fixed addresses, and return [tokens, ...]."""

    def __init__(self, forward: Callable[[], Tensor], memory: GraphMemory) -> None:
        self._memory = memory
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._split_ops: list[tuple[SplitOp, Tensor, Tensor]] = []
        memory.stream.wait_stream(torch.cuda.current_stream())
        restore = _capturing.set(self)
        try:
            with torch.cuda.stream(memory.stream):
                # A warm-up run compiles kernels and allocates buffers, which a capture cannot.
                self._output, _ = memory.buffers_like(forward())
                self._begin()
                try:
                    self._output.copy_(forward())
                finally:
                    # A stream that is left capturing would fail all later work.
                    self._graphs[-1].capture_end()
        finally:
            _capturing.reset(restore)
        torch.cuda.current_stream().wait_stream(memory.stream)

    def split_at(self, op: SplitOp, x: Tensor) -> Tensor:
        source, target = self._memory.buffers_like(x)
        source.copy_(x)
        if self._graphs:
            self._graphs[-1].capture_end()
            self._split_ops.append((op, source, target))
            self._begin()
        # The next split op reuses the buffer.
        return target.clone()

    def replay(self, tokens: int) -> Tensor:
        """Split ops see only the first `tokens`. The result lasts until the node's next step."""
        for graph, (op, source, target) in zip(self._graphs, self._split_ops, strict=False):
            graph.replay()
            op(source[:tokens], target[:tokens])
        self._graphs[-1].replay()
        return self._output

    def _begin(self) -> None:
        self._graphs.append(torch.cuda.CUDAGraph())
        self._graphs[-1].capture_begin(self._memory.pool)
