"""CUDA graphs of a token node's steps, in buckets that a step is padded up to."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from mstar.distributed.parallel import answer_roll_call
from mstar.layers.attention.base import Replay
from mstar.layers.batch import Batch, Spliced
from mstar.layers.piecewise import Pieces, SharedMemory
from mstar.layers.staging import upload
from mstar.sampling import metadata
from mstar.scheduler.output import Row
from mstar.worker.cuda_graph.sizes import fit
from mstar.worker.runner.input_builder import Assembler

# From a batch and its token ids to each token's hidden state.
Forward = Callable[[Batch, Tensor], Tensor]


class DecodeGraphs:
    """Steps of one token per row, each captured whole: attention and sampling included."""

    def __init__(
        self,
        assembler: Assembler,
        padding: Row,
        sizes: list[int],
        describe: Callable[[list[Row]], list[np.ndarray]],
        forward: Forward,
        sample: Callable[[Tensor, Tensor], Tensor],
    ) -> None:
        self._assembler, self._padding, self._describe = assembler, padding, describe
        self._sizes = sizes
        words = (self._sizes[-1] + 4) * (metadata.WIDTH + 1)
        self._inputs = torch.zeros(words, dtype=torch.int32, device=assembler.device)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}
        pool = torch.cuda.graph_pool_handle()
        for size in reversed(self._sizes):
            rows = [padding] * size
            batch = assembler.build(rows, [{}] * size, [0] * size, True, Replay(whole=True))
            ids, draw_rows = upload(describe(rows), assembler.device, self._inputs)
            # A rehearsal compiles kernels, which a capture cannot.
            sample(forward(batch, ids), draw_rows)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=pool):
                hidden = forward(batch, ids)
                self._graphs[size] = graph, hidden, sample(hidden, draw_rows)

    def replay(self, rows: list[Row]) -> tuple[Tensor, Tensor] | None:
        """Hidden states and tokens, valid until the next replay. None if no bucket fits."""
        size = fit(self._sizes, len(rows))
        if size is None:
            return None
        padded = rows + [self._padding] * (size - len(rows))
        self._assembler.plan_attention(padded, True, Replay(whole=True))
        upload(self._describe(padded), self._assembler.device, self._inputs)
        graph, hidden, tokens = self._graphs[size]
        answer_roll_call()
        graph.replay()
        return hidden, tokens


class PrefillGraphs:
    """Steps with prompts in them, captured in pieces around attention."""

    def __init__(
        self, assembler: Assembler, padding: Row, sizes: list[int], forward: Forward
    ) -> None:
        self._assembler = assembler
        self._sizes = sizes
        self._ids = torch.zeros(self._sizes[-1], dtype=torch.int32, device=assembler.device)
        self._captures: dict[int, tuple[Pieces, Batch]] = {}
        memory = SharedMemory()
        for size in reversed(self._sizes):
            batch = assembler.build([padding], [{}], [0], True, Replay(padded_tokens=size))
            pieces = Pieces(functools.partial(forward, batch, self._ids[:size]), memory)
            self._captures[size] = pieces, batch

    def replay(
        self, rows: list[Row], causal: bool, ids: Tensor, spliced: Spliced | None
    ) -> Tensor | None:
        """Hidden states, valid until the next replay. None if no bucket fits."""
        size = fit(self._sizes, len(ids))
        if size is None:
            return None
        self._assembler.plan_attention(rows, causal, Replay(padded_tokens=size))
        self._ids[: len(ids)] = ids
        pieces, batch = self._captures[size]
        batch._spliced = spliced
        return pieces.replay(len(ids))
