"""CUDA graphs of a token node's steps, in buckets that a step is padded up to."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from mstar.distributed.parallel import enter_failure_barrier
from mstar.layers.attention.base import GraphMode
from mstar.layers.batch import Batch, Spliced
from mstar.layers.piecewise import GraphMemory, PiecewiseGraph
from mstar.layers.staging import upload
from mstar.sampling import metadata
from mstar.scheduler.output import ScheduledRequest
from mstar.worker.cuda_graph.sizes import fit
from mstar.worker.runner.input_builder import InputBuilder

# From a batch and its token ids to each token's hidden state.
Forward = Callable[[Batch, Tensor], Tensor]


class DecodeGraphs:
    """Steps of one token per row, each captured whole: attention and sampling included."""

    def __init__(
        self,
        input_builder: InputBuilder,
        padding: ScheduledRequest,
        sizes: list[int],
        describe: Callable[[list[ScheduledRequest]], list[np.ndarray]],
        forward: Forward,
        sample: Callable[[Tensor, Tensor], Tensor],
    ) -> None:
        self._input_builder, self._padding, self._describe = input_builder, padding, describe
        self._sizes = sizes
        words = (self._sizes[-1] + 4) * (metadata.WIDTH + 1)
        self._inputs = torch.zeros(words, dtype=torch.int32, device=input_builder.device)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}
        pool = torch.cuda.graph_pool_handle()
        for size in reversed(self._sizes):
            rows = [padding] * size
            batch = input_builder.build(rows, [{}] * size, [0] * size, True, GraphMode(whole=True))
            ids, draw_rows = upload(describe(rows), input_builder.device, self._inputs)
            # A rehearsal compiles kernels, which a capture cannot.
            sample(forward(batch, ids), draw_rows)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=pool):
                hidden = forward(batch, ids)
                self._graphs[size] = graph, hidden, sample(hidden, draw_rows)

    def replay(self, rows: list[ScheduledRequest]) -> tuple[Tensor, Tensor] | None:
        """Hidden states and tokens, valid until the next replay. None if no bucket fits."""
        size = fit(self._sizes, len(rows))
        if size is None:
            return None
        padded = rows + [self._padding] * (size - len(rows))
        self._input_builder.plan_attention(padded, True, GraphMode(whole=True))
        upload(self._describe(padded), self._input_builder.device, self._inputs)
        graph, hidden, tokens = self._graphs[size]
        enter_failure_barrier()
        graph.replay()
        return hidden, tokens


class PrefillGraphs:
    """Steps with prompts in them, captured in pieces around attention."""

    def __init__(
        self,
        input_builder: InputBuilder,
        padding: ScheduledRequest,
        sizes: list[int],
        forward: Forward,
    ) -> None:
        self._input_builder = input_builder
        self._sizes = sizes
        self._ids = torch.zeros(self._sizes[-1], dtype=torch.int32, device=input_builder.device)
        self._captures: dict[int, tuple[PiecewiseGraph, Batch]] = {}
        memory = GraphMemory()
        for size in reversed(self._sizes):
            batch = input_builder.build([padding], [{}], [0], True, GraphMode(padded_tokens=size))
            piecewise = PiecewiseGraph(functools.partial(forward, batch, self._ids[:size]), memory)
            self._captures[size] = piecewise, batch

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
        return piecewise.replay(len(ids))
