"""Runs the steps of a token node or a frame node: the forward pass, and then sampling."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from mstar.graph.frames import FrameNode
from mstar.graph.nodes import AutoregressiveNode, TokenNode
from mstar.graph.request import SPLICE_INPUT
from mstar.layers.batch import Batch
from mstar.layers.module import FrameModule, NodeModule, TokenModule, with_base
from mstar.layers.staging import upload
from mstar.processing.grammar_compiler import GrammarCompiler
from mstar.sampling.base import Collect, SampledRows, StepSampler
from mstar.sampling.frames import FrameSampler
from mstar.sampling.sampler import Sampler
from mstar.sampling.tokens import TokenSampler
from mstar.scheduler.output import NewRequestData, RowOutput, ScheduledRequest
from mstar.worker.cuda_graph.autoregressive import DecodeGraphs, PrefillGraphs
from mstar.worker.runner.adapters import NO_ADAPTERS, StepAdapters
from mstar.worker.runner.input_builder import InputBuilder


@dataclass(slots=True)
class _Task:
    start: NewRequestData
    # It has every cache of the node, and no input that a graph would not see.
    capturable: bool
    # It is also one token per step, sampled.
    decodes: bool
    # The cache indices of the placeholder tokens, and an embedding for each.
    spliced: tuple[np.ndarray, Tensor] | None


class AutoregressiveRunner:
    def __init__(
        self,
        node: AutoregressiveNode,
        module: nn.Module,
        input_builder: InputBuilder,
        slots: int,
        grammars: GrammarCompiler | None = None,
        adapters: StepAdapters = NO_ADAPTERS,
    ) -> None:
        self._adapters = adapters
        self._input_builder, self._device = input_builder, input_builder.device
        sampler = Sampler(node.vocab_size, slots, node.masks or {}, self._device)
        self._sampling: StepSampler
        if isinstance(node, FrameNode):
            self._sampling = FrameSampler(node, with_base(module, FrameModule), sampler)
        else:
            assert isinstance(node, TokenNode)
            module = with_base(module, TokenModule)
            self._sampling = TokenSampler(node, module, sampler, grammars, adapters.of_samples)
        self._module = with_base(module, NodeModule)
        self._feed_width = node.feed_width if isinstance(node, FrameNode) else 0
        self._tasks: dict[int, _Task] = {}
        # False once the latest launch may have changed a recurrent state or a latest token.
        self.can_repeat = True
        spans, tokens = input_builder.padding_spans(), self._sampling.padding
        self._padding = ScheduledRequest(-1, slots, 0, spans, tokens, gives_result=True)
        self._decode_graphs: dict[bool, DecodeGraphs] = {}
        self.decode_variants = len(adapters.variants)
        self._prefill_graphs: PrefillGraphs | None = None
        self.capturable = node.capture and input_builder.capturable
        self.captured_steps = 0

    def warm_up(self, tokens: int = 1, sampled: int = 1) -> None:
        """Run one eager step of padding, so that no request waits for its kernels to compile."""
        rows = [self._padding] * tokens
        ids, metadata = upload(self._sampling.describe(rows), self._device)
        batch = self._input_builder.build(rows, [{}] * tokens, [0] * tokens, True)
        with self._adapters.of_tokens(rows, tokens):
            hidden = self._forward(batch, ids)
        with self._adapters.of_tokens(rows[:sampled], sampled):
            self._sampling.sample(hidden[:sampled], batch.tokens[:sampled], metadata[:sampled])

    def capture(self, decode_sizes: list[int], prefill_sizes: list[int]) -> None:
        shared = self._input_builder, self._sampling, self._forward, self._padding
        for adapted, adapters in self._adapters.variants.items() if decode_sizes else ():
            graphs = DecodeGraphs(*shared, adapters, decode_sizes, self._feed_width)
            self._decode_graphs[adapted] = graphs
        if prefill_sizes:
            self._prefill_graphs = PrefillGraphs(*shared, self._adapters, prefill_sizes)

    def forget(self, task: int) -> None:
        self._tasks.pop(task, None)
        self._sampling.forget(task)

    def launch(self, rows: list[ScheduledRequest], causal: bool) -> Collect:
        self.can_repeat = True
        for row in rows:
            if row.start:
                self._start(row, row.start)
        self.can_repeat = not self._input_builder.recurrences
        collect = self._launch(rows, causal)
        self._module.after_step()
        return collect

    def _start(self, row: ScheduledRequest, start: NewRequestData) -> None:
        if start.sampling:
            self._sampling.start(row, start)
        spliced = None
        if pieces := start.inputs.get(SPLICE_INPUT):
            embeddings = torch.cat([piece.reshape(-1, piece.shape[-1]) for piece in pieces])
            spliced = np.array(start.places), embeddings
        # A frame's feed is among its inputs, but a token walk's is for the module to read.
        reads_feed = row.window is not None and isinstance(start.tokens[0], int)
        capturable = (
            len(row.spans) == len(self._padding.spans)
            and start.inputs.keys() <= {SPLICE_INPUT}
            and not reads_feed
        )
        is_one_token = len(start.tokens) == 1 and not (spliced or start.speculates)
        decodes = capturable and is_one_token and bool(start.sampling)
        self._tasks[row.task] = _Task(start, capturable, decodes, spliced)

    def _launch(self, rows: list[ScheduledRequest], causal: bool) -> Collect:
        tasks = [self._tasks[row.task] for row in rows]
        decodes = all(task.decodes for task in tasks)
        graphs = self._decode_graphs.get(self._adapters.any_in(rows)) if decodes else None
        if graphs and (replayed := graphs.replay(rows, self._fed_embeddings(rows))):
            self.captured_steps += 1
            self.can_repeat, (hidden, sampled) = False, replayed
            return self._sampling.finish(SampledRows(rows, hidden, np.arange(len(rows)), sampled))
        chosen = [i for i, row in enumerate(rows) if row.gives_result and tasks[i].start.sampling]
        step, scores = self._run_mixed(rows, tasks, chosen, causal)
        self.can_repeat = False
        finished = self._sampling.finish(step) if chosen else list

        def collect() -> list[RowOutput]:
            results = dict(zip(chosen, finished(), strict=True))
            outputs = [results.get(index) or RowOutput() for index in range(len(rows))]
            for index, table in scores.items():
                outputs[index].prompt_scores = table.numpy().tobytes()
            return outputs

        return collect

    def _forward(self, batch: Batch, ids: Tensor) -> Tensor:
        batch.tokens = self._sampling.look_up(ids)
        return self._module(batch)

    def _fed_embeddings(self, rows: list[ScheduledRequest]) -> Tensor | None:
        fed = [row.window.items[0] for row in rows if row.window] if self._feed_width else []
        return torch.stack(fed) if fed else None

    def _run_mixed(
        self, rows: list[ScheduledRequest], tasks: list[_Task], chosen: list[int], causal: bool
    ) -> tuple[SampledRows, dict[int, Tensor]]:
        """A step with any number of tokens a row. It samples the rows at the indices `chosen`.

        It also gives the result of `score_prompts`.
        """
        ends = np.cumsum([row.spans[0].length for row in rows])
        places, embeddings = _spliced_in_step(rows, tasks, ends)
        if (fed := self._fed_embeddings(rows)) is not None:
            places, embeddings = list(range(len(rows))), [fed]
        host_ids, host_metadata = self._sampling.describe(rows)
        ids, metadata, last_tokens, splice_places = upload(
            [host_ids, host_metadata[chosen], ends[chosen] - 1, np.array(places, int)], self._device
        )
        spliced = (splice_places, torch.cat(embeddings)) if places else None
        hidden = None
        if self._prefill_graphs and all(task.capturable for task in tasks):
            hidden = self._prefill_graphs.replay(rows, causal, ids, spliced)
            self.captured_steps += hidden is not None
        if hidden is None:
            inputs, seeds = [t.start.inputs for t in tasks], [t.start.seed for t in tasks]
            batch = self._input_builder.build(rows, inputs, seeds, causal)
            batch._spliced = spliced
            with self._adapters.of_tokens(rows):
                hidden = self._forward(batch, ids)
        scores = self._sampling.score_prompts(rows, hidden, ends)
        sampling = [rows[index] for index in chosen]
        if all(map(self._sampling.has_second_pass, sampling)):
            sampled = ids.new_ones(2, len(chosen))
        else:
            previous = self._sampling.look_up(ids.index_select(0, last_tokens))
            last = hidden.index_select(0, last_tokens)
            with self._adapters.of_samples(sampling):
                sampled = self._sampling.sample(last, previous, metadata)
        return SampledRows(sampling, hidden, ends[chosen] - 1, sampled), scores


def _spliced_in_step(
    rows: list[ScheduledRequest], tasks: list[_Task], ends: np.ndarray
) -> tuple[list[int], list[Tensor]]:
    """Which of the step's tokens are placeholders, and their embeddings."""
    places, embeddings = [], []
    for row, task, end in zip(rows, tasks, ends, strict=True):
        if task.spliced:
            indices, supplied = task.spliced
            past, length = row.spans[0].past, row.spans[0].length
            first, last = np.searchsorted(indices, [past, past + length])
            places += list(indices[first:last] - past + end - length)
            embeddings.append(supplied[first:last])
    return places, embeddings
