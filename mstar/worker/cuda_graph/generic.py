"""CUDA graphs of the functions that a module lists in `captures`, for its tensor walks."""

import contextlib
import logging
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mstar.kv_cache.pool import PADDING_PAGE
from mstar.layers.attention.base import EAGER, GraphMode
from mstar.layers.batch import Batch, Capture, Outputs
from mstar.layers.module import NodeModule
from mstar.layers.piecewise import GraphMemory, PiecewiseGraph
from mstar.layers.staging import to_device
from mstar.scheduler.output import ScheduledRequest
from mstar.worker.cuda_graph.sizes import fit
from mstar.worker.runner.adapters import StepAdapters
from mstar.worker.runner.input_builder import InputBuilder, spans_by_resource

log = logging.getLogger(__name__)


class _PerStep(Sequence[Any]):
    """Stands for host data that changes with each step, which a graph would freeze."""

    def __init__(self, length: int) -> None:
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        raise RuntimeError("it reads the batch's inputs, steps or seeds; pass them in as tensors")


@contextlib.contextmanager
def _refusing_syncs() -> Iterator[None]:
    """A sync then raises in the warm-up. In the capture itself it would be a CUDA error."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


class CapturedFunction:
    """One `Capture` in its buckets. They read the same buffers, each from the start."""

    def __init__(
        self, capture: Capture, input_builder: InputBuilder, adapters: StepAdapters
    ) -> None:
        self.capture, self._input_builder, self._adapters = capture, input_builder, adapters
        self.name = getattr(capture.function, "__name__", type(capture.function).__name__)
        self._padding = input_builder.padding_row(capture.state, capture.tokens)
        self._slot_names = [name for name in capture.state if name in input_builder.slots]
        if capture.packed and self._slot_names:
            raise ValueError(f"the capture of {self.name} is packed, and so cannot use slots")
        # Otherwise attention runs eagerly, between the pieces of the graph.
        self.is_whole = (
            capture.tokens == 1 and not capture.packed and input_builder.can_capture(capture.state)
        )
        # One row of each input, and then of each index into slots.
        padding_slot = torch.tensor(PADDING_PAGE, dtype=torch.int32)
        fillers = [*capture.example, *(padding_slot for _ in self._slot_names)]
        self._fillers = [filler.to(input_builder.device) for filler in fillers]
        self._buffers: list[Tensor] = []
        self._graphs: dict[int, tuple[PiecewiseGraph, Outputs]] = {}
        self._sizes: list[int] = []

    def warm_up(self, size: int) -> None:
        """Run eagerly on padding, which compiles its kernels."""
        inputs = self._filled(size)[: len(self.capture.example)]
        with self._adapters.of_walk([self._padding], self.capture.function, size):
            self.capture.function(self._batch(size, EAGER), *inputs)

    def record(self, size: int, memory: GraphMemory) -> None:
        """The largest size must come first."""
        self._buffers = self._buffers or self._filled(size)
        buffers, count = [buffer[:size] for buffer in self._buffers], len(self.capture.example)
        batch = self._batch(size, self._mode(size))
        slots = {
            name: (batch._slots[name][0], index)
            for name, index in zip(self._slot_names, buffers[count:], strict=True)
        }
        hidden: Any = _PerStep(size)
        batch = replace(
            batch,
            steps=hidden,
            sequence_counts=hidden,
            seeds=hidden,
            _inputs=hidden,
            _slots=slots,
            _ragged=self._input_builder.capturable_ragged(),
        )
        outputs: Outputs = None
        nothing = torch.empty(0, device=self._input_builder.device)

        def forward() -> Tensor:
            nonlocal outputs
            with _refusing_syncs():
                for storage, _ in slots.values():
                    storage.tensor[PADDING_PAGE].zero_()
                outputs = self.capture.function(batch, *buffers[:count])
            return nothing

        with self._adapters.of_walk([self._padding], self.capture.function, size):
            piecewise = PiecewiseGraph(forward, memory)
        _map(outputs, lambda output: _require_rows(output, size))
        self._graphs[size] = piecewise, outputs
        self._sizes = sorted(self._graphs)

    def discard(self) -> None:
        self._buffers, self._graphs, self._sizes = [], {}, []

    def bucket_for(self, rows: list[ScheduledRequest], count: int) -> int | None:
        """None if there is none, or if the rows' state is not laid out as the graph expects."""
        if not self._adapters.can_replay(rows, self.capture.function, count):
            return None
        spans, tokens = spans_by_resource(rows), count * self.capture.tokens
        for padding in self._padding.spans:
            lengths = [span.length for span in spans.get(padding.resource, ())]
            if self.is_whole or padding.resource in self._slot_names:
                fits = lengths == [padding.length] * count
            else:
                fits = bool(lengths) and sum(lengths) == (tokens if padding.length else 0)
            if not fits:
                return None
        return fit(self._sizes, count)

    def replay(
        self,
        size: int,
        batch: Batch,
        rows: list[ScheduledRequest],
        causal: bool,
        inputs: Sequence[Tensor],
    ) -> Outputs:
        count, device = len(inputs[0]), self._input_builder.device
        given = [*inputs, *(batch._slots[name][1] for name in self._slot_names)]
        for buffer, filler, tensor in zip(self._buffers, self._fillers, given, strict=True):
            buffer[:count] = to_device(tensor, device) if tensor.is_cpu else tensor
            if count < size:
                buffer[count:size] = filler
        padded = rows + [self._padding] * (size - count) if self.is_whole else rows
        self._input_builder.plan_attention(padded, causal, self._mode(size), self.capture.state)
        piecewise, outputs = self._graphs[size]
        with self._adapters.of_walk(rows, self.capture.function, size):
            piecewise.replay(count * self.capture.tokens)
        # The node's next replay overwrites the outputs, and starts before these are read.
        return _map(outputs, lambda output: output[:count].clone())

    def _mode(self, size: int) -> GraphMode:
        tokens = size * self.capture.tokens
        return GraphMode(whole=True) if self.is_whole else GraphMode(padded_tokens=tokens)

    def _batch(self, size: int, replay: GraphMode) -> Batch:
        return self._input_builder.build(
            [self._padding] * size, [{}] * size, [0] * size, True, replay
        )

    def _filled(self, size: int) -> list[Tensor]:
        return [filler.repeat(size, *[1] * filler.ndim) for filler in self._fillers]


class GenericGraphs:
    """All the captured functions of one node. They share one pool of memory."""

    def __init__(
        self, module: NodeModule, input_builder: InputBuilder, adapters: StepAdapters
    ) -> None:
        self._node, self._adapters = input_builder.node, adapters
        self._by_signature = {
            (_signature(capture.function, capture.example, 0), adapted): CapturedFunction(
                capture, input_builder, variant
            )
            for capture in module.captures()
            for adapted, variant in adapters.variants.items()
        }
        self.functions = list(self._by_signature.values())
        self.replays = 0

    def record(self, sizes: Mapping[CapturedFunction, Sequence[int]]) -> set[CapturedFunction]:
        """Capture each function in its sizes, and return those that failed."""
        failed: set[CapturedFunction] = set()
        buckets = [(function, size) for function in sizes for size in sizes[function]]
        buckets.sort(key=lambda bucket: bucket[1] * bucket[0].capture.tokens, reverse=True)
        memory = GraphMemory()
        for function, size in buckets:
            try:
                if function not in failed:
                    function.record(size, memory)
            except Exception as error:
                self.give_up(function, error)
                failed.add(function)
                # PyTorch cannot capture into a pool whose last graph is gone.
                memory = GraphMemory()
        return failed

    def give_up(self, function: CapturedFunction, error: Exception) -> None:
        function.discard()
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        log.warning(
            "%s of %r runs eagerly, as its capture failed: %s", function.name, self._node, cause
        )

    def find(
        self,
        rows: list[ScheduledRequest],
        causal: bool,
        batch: Batch,
        function: Callable[..., Outputs],
        inputs: Sequence[Tensor],
    ) -> Callable[[], Outputs] | None:
        """What replays this call, if any graph can."""
        captured = self._by_signature.get(
            (_signature(function, inputs, 1), self._adapters.any_in(rows))
        )
        if captured is None or (size := captured.bucket_for(rows, len(inputs[0]))) is None:
            return None
        self.replays += 1
        return lambda: captured.replay(size, batch, rows, causal, inputs)


def _signature(function: Callable[..., Outputs], tensors: Sequence[Tensor], skip: int) -> Hashable:
    return function, *((tensor.shape[skip:], tensor.dtype) for tensor in tensors)


def _map(outputs: Outputs, change: Callable[[Tensor], Tensor]) -> Outputs:
    if isinstance(outputs, Tensor):
        return change(outputs)
    return None if outputs is None else tuple(map(change, outputs))


def _require_rows(output: Tensor, size: int) -> Tensor:
    if not isinstance(output, Tensor) or output.shape[:1] != (size,):
        raise ValueError("each of its outputs must be a tensor with the rows first")
    return output
