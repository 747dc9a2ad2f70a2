"""CUDA graphs of an autoregressive node's steps, in buckets that a step is padded up to."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from mstar.layers.attention.base import GraphMode
from mstar.layers.batch import Batch, Spliced
from mstar.layers.piecewise import GraphMemory, PiecewiseGraph
from mstar.layers.staging import upload
from mstar.sampling.base import StepSampler
from mstar.scheduler.output import ScheduledRequest
from mstar.worker.cuda_graph.sizes import fit
from mstar.worker.runner.adapters import StepAdapters
from mstar.worker.runner.input_builder import InputBuilder

# From a batch and its token ids to each token's hidden state.
Forward = Callable[[Batch, Tensor], Tensor]


class DecodeGraphs:
    """Steps of one token per row, each captured whole: attention and sampling included."""

    def __init__(
        self,
        input_builder: InputBuilder,
        sampling: StepSampler,
        forward: Forward,
        padding: ScheduledRequest,
        adapters: StepAdapters,
        sizes: list[int],
        feed_width: int,
    ) -> None:
        self._input_builder, self._sampling, self._padding = input_builder, sampling, padding
        self._sizes, self._adapters, device = sizes, adapters, input_builder.device
        words = sum(array.size for array in sampling.describe([padding] * (sizes[-1] + 4)))
        self._inputs = torch.zeros(words, dtype=torch.int32, device=device)
        self._fed = torch.zeros(sizes[-1], feed_width, dtype=torch.float32, device=device)
        self._places = torch.arange(sizes[-1], device=device)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}
        pool = torch.cuda.graph_pool_handle()
        for size in reversed(sizes):
            rows = [padding] * size
            batch = input_builder.build(rows, [{}] * size, [0] * size, True, GraphMode(whole=True))
            batch._spliced = (self._places[:size], self._fed[:size]) if feed_width else None
            ids, metadata = upload(sampling.describe(rows), device, self._inputs)
            with adapters.of_tokens(rows, size):
                # A warm-up run compiles kernels, which a capture cannot.
                sampling.sample(forward(batch, ids), batch.tokens, metadata)
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, pool=pool):
                    hidden = forward(batch, ids)
                    sampled = sampling.sample(hidden, batch.tokens, metadata)
            self._graphs[size] = graph, hidden, sampled

    def replay(
        self, rows: list[ScheduledRequest], fed: Tensor | None
    ) -> tuple[Tensor, Tensor] | None:
        """Hidden states and samples, valid until the next replay. None if no bucket fits."""
        size = fit(self._sizes, len(rows))
        if size is None:
            return None
        padded = rows + [self._padding] * (size - len(rows))
        self._input_builder.plan_attention(padded, True, GraphMode(whole=True))
        upload(self._sampling.describe(padded), self._input_builder.device, self._inputs)
        if fed is not None:
            self._fed[: len(fed)] = fed
        graph, hidden, sampled = self._graphs[size]
        with self._adapters.of_tokens(rows, size):
            graph.replay()
        return hidden, sampled


class PrefillGraphs:
    """Steps with prompts in them, captured in pieces around attention."""

    def __init__(
        self,
        input_builder: InputBuilder,
        sampling: StepSampler,
        forward: Forward,
        padding: ScheduledRequest,
        adapters: StepAdapters,
        sizes: list[int],
    ) -> None:
        self._input_builder = input_builder
        self._sizes, self._adapters = sizes, adapters
        [self._ids] = upload(sampling.describe([padding] * sizes[-1])[:1], input_builder.device)
        self._captures: dict[int, tuple[PiecewiseGraph, Batch]] = {}
        memory = GraphMemory()
        for size in reversed(self._sizes):
            batch = input_builder.build([padding], [{}], [0], True, GraphMode(padded_tokens=size))
            run = functools.partial(forward, batch, self._ids[:size])
            with adapters.of_tokens([padding], size):
                self._captures[size] = PiecewiseGraph(run, memory), batch

    def replay(
        self, rows: list[ScheduledRequest], causal: bool, ids: Tensor, spliced: Spliced | None
    ) -> Tensor | None:
        """Hidden states, valid until the next replay. None if no bucket fits."""
        size = fit(self._sizes, len(ids))
        if size is None:
            return None
        self._input_builder.plan_attention(rows, causal, GraphMode(padded_tokens=size))
        self._ids[: len(ids)] = ids
        piecewise, batch = self._captures[size]
        batch._spliced = spliced
        with self._adapters.of_tokens(rows, size):
            return piecewise.replay(len(ids))
