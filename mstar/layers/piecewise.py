"""Captures a forward as CUDA graphs with eager gaps between them.

The pieces depend only on the number of tokens. What depends on how those divide into rows, such as
attention, runs in the gaps, so one capture serves any mix of prompts and running streams.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from mstar.distributed.parallel import answer_roll_call

# Reads its first argument and fills its second, which has the same shape.
Gap = Callable[[Tensor, Tensor], object]

_recording: ContextVar["Pieces | None"] = ContextVar("recording", default=None)


def run_in_gap(gap: Gap, x: Tensor) -> Tensor:
    """Run `gap` on [tokens, ...], outside the graphs if this forward is being captured."""
    if pieces := _recording.get():
        return pieces.leave_gap(gap, x)
    out = x.new_empty(x.shape)
    gap(x, out)
    return out


def is_recording() -> bool:
    return _recording.get() is not None


class SharedMemory:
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


class Pieces:
    """`forward` must read its inputs from fixed addresses, and return [tokens, ...]."""

    def __init__(self, forward: Callable[[], Tensor], memory: SharedMemory) -> None:
        self._memory = memory
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._gaps: list[tuple[Gap, Tensor, Tensor]] = []
        memory.stream.wait_stream(torch.cuda.current_stream())
        restore = _recording.set(self)
        try:
            with torch.cuda.stream(memory.stream):
                # A rehearsal compiles kernels and allocates buffers, which a capture cannot.
                self._output, _ = memory.buffers_like(forward())
                self._begin()
                try:
                    self._output.copy_(forward())
                finally:
                    # A stream that is left capturing would fail all later work.
                    self._graphs[-1].capture_end()
        finally:
            _recording.reset(restore)
        torch.cuda.current_stream().wait_stream(memory.stream)

    def leave_gap(self, gap: Gap, x: Tensor) -> Tensor:
        source, target = self._memory.buffers_like(x)
        source.copy_(x)
        if self._graphs:
            self._graphs[-1].capture_end()
            self._gaps.append((gap, source, target))
            self._begin()
        # The next gap reuses the buffer.
        return target.clone()

    def replay(self, tokens: int) -> Tensor:
        """The gaps see only the first `tokens`. The result lasts until the node's next step."""
        for graph, (gap, source, target) in zip(self._graphs, self._gaps, strict=False):
            answer_roll_call()
            graph.replay()
            gap(source[:tokens], target[:tokens])
        answer_roll_call()
        self._graphs[-1].replay()
        return self._output

    def _begin(self) -> None:
        self._graphs.append(torch.cuda.CUDAGraph())
        self._graphs[-1].capture_begin(self._memory.pool)
