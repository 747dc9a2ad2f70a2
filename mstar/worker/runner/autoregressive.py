"""Runs the steps of a node's token walks: forward, then sample."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mstar.distributed.parallel import enter_failure_barrier
from mstar.graph import Model, TextModel
from mstar.graph.nodes import TokenNode
from mstar.graph.request import SPLICE_INPUT
from mstar.layers.batch import Batch
from mstar.layers.rules import TokenRules
from mstar.layers.staging import to_host, upload
from mstar.sampling import metadata
from mstar.sampling.sampler import Sampler, finish_logprobs, start_logprobs
from mstar.sampling.structured_output import StructuredOutput
from mstar.scheduler.output import NewRequestData, RowOutput, ScheduledRequest
from mstar.worker.cuda_graph.autoregressive import DecodeGraphs, PrefillGraphs
from mstar.worker.runner.generic import NON_FINITE_LOGITS, Collect
from mstar.worker.runner.input_builder import InputBuilder


@dataclass(slots=True)
class _Task:
    start: NewRequestData
    # It has every cache of the node, and no input that a graph would not see.
    capturable: bool
    # It is also one token per step, sampled.
    decodes: bool
    logprobs: int | None
    # The cache indices of the placeholder tokens, and an embedding for each.
    spliced: tuple[np.ndarray, Tensor] | None


class AutoregressiveRunner:
    def __init__(
        self,
        node: TokenNode,
        module: Any,
        input_builder: InputBuilder,
        slots: int,
        model: Model | None = None,
    ) -> None:
        self._module = module
        self._input_builder = input_builder
        self._device = input_builder.device
        self._slots = slots
        self._sampler = Sampler(node.vocab_size, slots, node.masks, self._device)
        self._tasks: dict[int, _Task] = {}
        # The tasks whose recurrent state or latest token a failed step may have changed.
        self._spoilt: dict[int, Exception] = {}
        self._has_drawn = False
        grammars = model.grammars if isinstance(model, TextModel) else None
        self._structured_output = StructuredOutput(grammars, node.vocab_size)
        self._rules: TokenRules | None = None
        if hasattr(module, "token_rules"):
            self._rules = module.token_rules(slots + 1, self._device)
        self._padding = ScheduledRequest(
            -1, slots, 0, input_builder.padding_spans(), [0], gives_result=True
        )
        self._decode_graphs: DecodeGraphs | None = None
        self._prefill_graphs: PrefillGraphs | None = None
        self.capturable = node.capture and input_builder.capturable and self._device.type == "cuda"
        self.captured_steps = 0

    def warm_up(self, tokens: int = 1, sampled: int = 1) -> None:
        """Run one eager step of padding, so that no request waits for its kernels to compile."""
        rows = [self._padding] * tokens
        ids, draw_rows = upload(self._describe(rows), self._device)
        batch = self._input_builder.build(rows, [{}] * tokens, [0] * tokens, True)
        self._sample(self._forward(batch, ids)[:sampled], draw_rows[:sampled])

    def capture(self, decode_sizes: list[int], prefill_sizes: list[int]) -> None:
        input_builder, padding = self._input_builder, self._padding
        if decode_sizes:
            self._decode_graphs = DecodeGraphs(
                input_builder, padding, decode_sizes, self._describe, self._forward, self._sample
            )
        if prefill_sizes:
            self._prefill_graphs = PrefillGraphs(
                input_builder, padding, prefill_sizes, self._forward
            )

    def forget(self, task: int) -> None:
        self._tasks.pop(task, None)
        self._spoilt.pop(task, None)
        self._structured_output.forget(task)

    def launch(self, rows: list[ScheduledRequest], causal: bool) -> Collect:
        for row in rows:
            if row.start:
                self._start(row, row.start)
        for row in rows if self._spoilt else ():
            if error := self._spoilt.get(row.task):
                raise error
        self._has_drawn = False
        try:
            collect = self._launch(rows, causal)
        except Exception as error:
            # A step that has changed state in place cannot be tried again.
            if self._has_drawn or self._input_builder.recurrences:
                self._spoilt |= {row.task: error for row in rows}
            raise
        if after_step := getattr(self._module, "after_step", None):
            # It may count steps, and ranks in lockstep must agree on the count.
            enter_failure_barrier()
            after_step()
        return collect

    def _launch(self, rows: list[ScheduledRequest], causal: bool) -> Collect:
        tasks = [self._tasks[row.task] for row in rows]
        decoding = all(task.decodes for task in tasks)
        if decoding and self._decode_graphs and (replayed := self._decode_graphs.replay(rows)):
            self.captured_steps += 1
            sampled, (hidden, tokens) = list(range(len(rows))), replayed
        else:
            sampled = [i for i, r in enumerate(rows) if r.gives_result and tasks[i].start.sampling]
            hidden, tokens = self._run_mixed(rows, tasks, sampled, causal)
        self._has_drawn = True
        errors = self._constrain(rows, sampled, hidden, tokens) if self._structured_output else {}
        return self._start_collecting(tasks, sampled, hidden, tokens, errors)

    def _start(self, row: ScheduledRequest, start: NewRequestData) -> None:
        if start.sampling:
            generated = start.tokens if start.is_loop else []
            if self._rules:
                self._rules.start(row.slot, start.sampling.mask, generated)
            self._sampler.start(row.slot, start.sampling, start.seed, start.history, generated)
            if start.sampling.grammar:
                self._structured_output.start(row.task, start.sampling.grammar, generated)
        spliced = None
        if embeddings := start.inputs.get(SPLICE_INPUT):
            spliced = (
                np.array(start.places),
                torch.cat([piece.flatten(0, -2) for piece in embeddings]),
            )
        capturable = (
            len(row.spans) == len(self._padding.spans)
            and start.inputs.keys() <= {SPLICE_INPUT}
            and row.window is None
        )
        decodes = capturable and len(start.tokens) == 1 and bool(start.sampling) and not spliced
        logprobs = start.sampling.logprobs if start.sampling else None
        self._tasks[row.task] = _Task(start, capturable, decodes, logprobs, spliced)

    def _forward(self, batch: Batch, ids: Tensor) -> Tensor:
        batch.tokens = self._sampler.look_up(ids)
        return self._module(batch)

    def _sample(self, hidden: Tensor, draw_rows: Tensor) -> Tensor:
        logits = self._module.logits(hidden)
        if self._rules is None:
            return self._sampler.sample(logits, draw_rows)
        slots = draw_rows[:, metadata.SLOT].long()
        tokens = self._sampler.sample(self._rules.restrict(logits, slots), draw_rows)
        self._rules.advance(slots, tokens.clamp(min=0))
        return tokens

    def _describe(self, rows: list[ScheduledRequest]) -> list[np.ndarray]:
        """The rows' input token ids, and how each row draws its next."""
        latest = self._sampler.latest_token_id
        ids = [token for row in rows for token in row.tokens or (latest(row.slot),)]
        positions = [row.spans[0].past + row.spans[0].length for row in rows]
        return [np.array(ids), self._sampler.describe([row.slot for row in rows], positions)]

    def _run_mixed(
        self, rows: list[ScheduledRequest], tasks: list[_Task], sampled: list[int], causal: bool
    ) -> tuple[Tensor, Tensor]:
        """The hidden state and the next token of each row in `sampled`."""
        ends = np.cumsum([row.spans[0].length for row in rows])
        places, embeddings = _spliced_in_step(rows, tasks, ends)
        host_ids, host_draws = self._describe(rows)
        ids, draw_rows, last_tokens, splice_places = upload(
            [host_ids, host_draws[sampled], ends[sampled] - 1, np.array(places, int)], self._device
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
            hidden = self._forward(batch, ids)
        hidden = hidden.index_select(0, last_tokens)
        if all(rows[index].task in self._structured_output for index in sampled):
            return hidden, torch.empty_like(last_tokens)
        return hidden, self._sample(hidden, draw_rows)

    def _constrain(
        self, rows: list[ScheduledRequest], sampled: list[int], hidden: Tensor, tokens: Tensor
    ) -> dict[int, Exception]:
        """Overwrite the tokens of the rows that have a grammar. Gives the errors of those, by row.

        It follows the usual draw rather than changing it, so the graphs know nothing of grammars.
        """
        bound = {
            p: rows[i] for p, i in enumerate(sampled) if rows[i].task in self._structured_output
        }
        if not bound:
            return {}
        [places] = upload([np.array(list(bound))], self._device)
        logits = self._module.logits(hidden.index_select(0, places))
        ids = [row.task for row in bound.values()]
        allowed, errors = self._structured_output.allowed(ids)
        slots = [row.slot for row in bound.values()]
        positions = [row.spans[0].past + row.spans[0].length for row in bound.values()]
        drawn = self._sampler.sample_among(logits, allowed, slots, positions)
        self._structured_output.record(ids, drawn)
        tokens.index_copy_(0, places.long(), drawn)
        return {
            sampled[place]: errors[row.task] for place, row in bound.items() if row.task in errors
        }

    def _start_collecting(
        self,
        tasks: list[_Task],
        sampled: list[int],
        hidden: Tensor,
        tokens: Tensor,
        errors: dict[int, Exception],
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
            on_device = start_logprobs(logits, tokens[places], max(counts.values()))
            host_logprobs = [to_host(tensor) for tensor in on_device]

        def collect() -> list[RowOutput]:
            results = [RowOutput() for _ in tasks]
            for index, token in zip(sampled, host_tokens.tolist(), strict=False):
                results[index].value = results[index].item = token
                if token < 0:
                    results[index].error = FloatingPointError(NON_FINITE_LOGITS)
            if counts:
                logprobs = finish_logprobs(host_logprobs, list(counts.values()))
                for place, entry in zip(counts, logprobs, strict=True):
                    results[sampled[place]].logprobs = entry
            for index, error in errors.items():
                results[index].error = error
            return results

        return collect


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
