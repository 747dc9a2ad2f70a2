"""Runs the steps of a node's token walks: forward, then sample."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mstar.graph.nodes import TokenNode
from mstar.graph.request import SPLICE_INPUT
from mstar.layers import draws
from mstar.layers.batch import Batch
from mstar.layers.sampler import Sampler, finish_logprobs, start_logprobs
from mstar.layers.staging import to_host, upload
from mstar.worker.assembler import Assembler
from mstar.worker.graphs import Graphs, Outputs, bucket_sizes
from mstar.worker.plan import Row, RowResult, Start
from mstar.worker.tensor_steps import Collect


@dataclass(slots=True)
class _Task:
    start: Start
    # One token per step, sampled, with no other input: what a graph can run.
    plain: bool
    logprobs: int | None
    # The cache indices of the placeholder tokens, and an embedding for each.
    spliced: tuple[np.ndarray, Tensor] | None


class TokenSteps:
    def __init__(self, node: TokenNode, module: Any, assembler: Assembler, slots: int) -> None:
        self._module = module
        self._assembler = assembler
        self._device = assembler.device
        self._slots = slots
        self._sampler = Sampler(node.vocab_size, slots, node.masks, self._device)
        self._tasks: dict[int, _Task] = {}
        self._padding = Row(-1, slots, 0, assembler.padding_spans(), [0], gives_result=True)
        self._graphs = Graphs()
        self._graph_inputs = torch.zeros(
            (slots + 4) * (draws.WIDTH + 1), dtype=torch.int32, device=self._device
        )
        self.capturable = node.capture and assembler.capturable and self._device.type == "cuda"
        self.captured_steps = 0

    def capture(self) -> None:
        for size in reversed(bucket_sizes(self._slots)):
            rows = [self._padding] * size
            batch = self._assembler.build_for_capture(rows)
            ids, draw_rows = self._upload_for_graph(rows)
            self._graphs.capture(size, functools.partial(self._step, batch, ids, draw_rows))

    def warm_up(self) -> None:
        """Run one eager step, so that no request waits for its kernels to compile."""
        rows = [self._padding]
        batch = self._assembler.build(rows, [{}], [0], causal=True)
        self._step(batch, *upload([self._ids(rows), self._draws(rows)], self._device))

    def forget(self, task: int) -> None:
        self._tasks.pop(task, None)

    def launch(self, rows: list[Row], causal: bool) -> Collect:
        for row in rows:
            if row.start:
                self._start(row, row.start)
        tasks = [self._tasks[row.task] for row in rows]
        size = self._graphs.size_for(len(rows))
        if size and all(task.plain for task in tasks):
            sampled = list(range(len(rows)))
            hidden, tokens = self._replay(rows, size)
        else:
            sampled = [
                i for i, row in enumerate(rows) if row.gives_result and tasks[i].start.sampling
            ]
            hidden, tokens = self._run_eagerly(rows, tasks, sampled, causal)
        return self._start_collecting(tasks, sampled, hidden, tokens)

    def _start(self, row: Row, start: Start) -> None:
        if start.sampling:
            generated = start.tokens if start.is_loop else []
            self._sampler.start(row.slot, start.sampling, start.seed, start.history, generated)
        spliced = None
        if embeddings := start.inputs.get(SPLICE_INPUT):
            places = np.flatnonzero(np.array(start.tokens) == start.placeholder) + row.spans[0].past
            spliced = places, torch.cat([piece.flatten(0, -2) for piece in embeddings])
            if len(places) != len(spliced[1]):
                raise ValueError(f"{len(places)} placeholders, but {len(spliced[1])} embeddings")
        plain = (
            len(start.tokens) == 1
            and len(row.spans) == len(self._padding.spans)
            and start.sampling is not None
            and not (start.inputs or row.window)
        )
        logprobs = start.sampling.logprobs if start.sampling else None
        self._tasks[row.task] = _Task(start, plain, logprobs, spliced)

    def _step(
        self, batch: Batch, ids: Tensor, draw_rows: Tensor, sampled_tokens: Tensor | None = None
    ) -> Outputs:
        batch.tokens = self._sampler.look_up(ids)
        hidden = self._module(batch)
        if sampled_tokens is not None:
            hidden = hidden.index_select(0, sampled_tokens)
        if not len(draw_rows):
            return hidden, ids[:0]
        return hidden, self._sampler.sample(self._module.logits(hidden), draw_rows)

    def _replay(self, rows: list[Row], size: int) -> Outputs:
        padded = rows + [self._padding] * (size - len(rows))
        self._assembler.plan_attention(padded, causal=True, captured=True)
        self._upload_for_graph(padded)
        self.captured_steps += 1
        return self._graphs.replay(size)

    def _upload_for_graph(self, rows: list[Row]) -> list[Tensor]:
        return upload([self._ids(rows), self._draws(rows)], self._device, self._graph_inputs)

    def _run_eagerly(
        self, rows: list[Row], tasks: list[_Task], sampled: list[int], causal: bool
    ) -> Outputs:
        batch = self._assembler.build(
            rows, [task.start.inputs for task in tasks], [task.start.seed for task in tasks], causal
        )
        ends = np.cumsum([row.spans[0].length for row in rows])
        places, embeddings = [], []
        for row, task, end in zip(rows, tasks, ends, strict=True):
            if task.spliced:
                indices, supplied = task.spliced
                past, length = row.spans[0].past, row.spans[0].length
                first, last = np.searchsorted(indices, [past, past + length])
                places += list(indices[first:last] - past + end - length)
                embeddings.append(supplied[first:last])
        arrays = [self._ids(rows), self._draws([rows[i] for i in sampled]), ends[sampled] - 1]
        ids, draw_rows, sampled_tokens, splice_places = upload(
            [*arrays, np.array(places, int)], self._device
        )
        if places:
            batch._spliced = splice_places, torch.cat(embeddings)
        return self._step(batch, ids, draw_rows, sampled_tokens)

    def _ids(self, rows: list[Row]) -> np.ndarray:
        latest = self._sampler.latest_token_id
        return np.array([token for row in rows for token in row.tokens or (latest(row.slot),)])

    def _draws(self, rows: list[Row]) -> np.ndarray:
        positions = [row.spans[0].past + row.spans[0].length for row in rows]
        return self._sampler.describe([row.slot for row in rows], positions)

    def _start_collecting(
        self, tasks: list[_Task], sampled: list[int], hidden: Tensor, tokens: Tensor
    ) -> Collect:
        host_tokens = to_host(tokens)
        counts = {
            place: count
            for place, index in enumerate(sampled)
            if (count := tasks[index].logprobs) is not None
        }
        host_logprobs = []
        if counts:
            # Graphs do not keep their logits, so the few steps that need them compute them again.
            [places] = upload([np.array(list(counts))], self._device)
            logits = self._module.logits(hidden)[places]
            host_logprobs = list(
                map(to_host, start_logprobs(logits, tokens[places], max(counts.values())))
            )

        def collect() -> list[RowResult]:
            results = [RowResult() for _ in tasks]
            for index, token in zip(sampled, host_tokens.tolist(), strict=False):
                results[index].value = results[index].item = token
            if counts:
                logprobs = finish_logprobs(host_logprobs, list(counts.values()))
                for place, entry in zip(counts, logprobs, strict=True):
                    results[sampled[place]].logprobs = entry
            return results

        return collect
