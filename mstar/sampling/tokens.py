"""Samples one token a row. Rows with a grammar, a bias or drafts get a pass after the graph."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mstar.graph import TokenNode
from mstar.layers.module import LogitsProcessor, TokenModule
from mstar.layers.staging import to_host, upload
from mstar.processing.grammar_compiler import GrammarCompiler
from mstar.protocol import TokenLogprobs
from mstar.sampling.base import Collect, SampledRows, StepSampler, non_finite, positions_of
from mstar.sampling.logit_bias import LogitBias
from mstar.sampling.prompt_logprobs import PromptScorer
from mstar.sampling.sampler import Sampler
from mstar.sampling.structured_output import StructuredOutput
from mstar.scheduler.output import NewRequestData, RowOutput, ScheduledRequest


class TokenSampler(StepSampler):
    def __init__(
        self,
        node: TokenNode,
        module: TokenModule,
        sampler: Sampler,
        grammars: GrammarCompiler | None,
        adapters_of: Callable[[list[ScheduledRequest]], AbstractContextManager[None]],
    ) -> None:
        """`adapters_of` applies the rows' LoRA adapters, for the passes that follow `sample`."""
        self.padding, self._adapters_of = [0], adapters_of
        self._module, self._sampler, self._draft_tokens = module, sampler, node.draft_tokens
        rules = module.token_rules(sampler.padding_slot + 1, sampler.device)
        if rules and node.draft_tokens:
            raise ValueError(f"node {node.name!r} cannot have both token rules and draft tokens")
        self._rules = [rules] if rules else []
        self._structured_output = StructuredOutput(grammars, node.vocab_size)
        self._biases = LogitBias(node.vocab_size)
        self._prompts = PromptScorer(module, adapters_of)
        self._speculating: set[int] = set()
        # By task, how many alternatives it reports beside each token.
        self._logprobs: dict[int, int] = {}

    def start(self, row: ScheduledRequest, start: NewRequestData) -> None:
        assert start.sampling
        generated: list[Any] = start.tokens if start.is_loop else []
        for rules in self._rules:
            rules.start(row.slot, start.sampling.mask, generated)
        self._sampler.start(row.slot, start.sampling, start.seed, start.history, generated)
        if start.sampling.grammar:
            self._structured_output.start(row.task, start.sampling.grammar, generated)
        self._biases.start(row.task, start)
        self._prompts.start(row, start)
        if start.sampling.logprobs is not None:
            self._logprobs[row.task] = start.sampling.logprobs
        if start.speculates:
            self._speculating.add(row.task)

    def forget(self, task: int) -> None:
        self._structured_output.pop(task, None)
        self._biases.pop(task, None)
        self._prompts.pop(task, None)
        self._logprobs.pop(task, None)
        self._speculating.discard(task)

    def has_second_pass(self, row: ScheduledRequest) -> bool:
        return self._is_resampled(row) or row.task in self._speculating

    def score_prompts(
        self, rows: list[ScheduledRequest], hidden: Tensor, ends: np.ndarray
    ) -> dict[int, Tensor]:
        return self._prompts.score(rows, hidden, ends) if self._prompts else {}

    def describe(self, rows: list[ScheduledRequest]) -> list[np.ndarray]:
        latest, padding = self._sampler.latest_token_id, self._sampler.padding_slot
        ids = [token for row in rows for token in row.tokens or (latest(row.slot),)]
        slots = [row.slot for row in rows]
        if self._structured_output or self._biases:
            # As padding, a row leaves its state alone for the second pass.
            slots = [padding if self._is_resampled(row) else row.slot for row in rows]
        return [np.array(ids), self._sampler.describe(slots, positions_of(rows))]

    def look_up(self, ids: Tensor) -> Tensor:
        return self._sampler.look_up(ids)

    def sample(self, hidden: Tensor, previous: Tensor, metadata: Tensor) -> Tensor:
        return self._sampler.sample(self._module.logits(hidden), metadata, self._rules)

    def finish(self, step: SampledRows) -> Collect:
        errors = self._second_pass(step) if self._structured_output or self._biases else {}
        on_host = to_host(step.sampled)
        reported, drafting = _places(step, self._logprobs), _places(step, self._speculating)
        logprobs = reported and self._compute_logprobs(step, reported)
        verified = drafting and self._verify_drafts(step, drafting)

        def collect() -> list[RowOutput]:
            results = [
                RowOutput(token, token) if is_finite else non_finite()
                for token, is_finite, _ in zip(*on_host.tolist(), step.rows, strict=False)
            ]
            if logprobs:
                for place, entry in zip(reported, logprobs(), strict=True):
                    results[place].logprobs = entry
            if verified:
                for place, result in zip(drafting, verified(), strict=True):
                    results[place] = result
            for place, error in errors.items():
                results[place].error = error
            return results

        return collect

    def _is_resampled(self, row: ScheduledRequest) -> bool:
        return row.task in self._structured_output or self._biases.applies_to(row)

    def _second_pass(self, step: SampledRows) -> dict[int, Exception]:
        """Overwrite the tokens of the rows with a grammar or a bias. Gives errors, by place."""
        biased = [
            place
            for place, row in enumerate(step.rows)
            if self._biases.applies_to(row) and row.task not in self._structured_output
        ]
        return self._resample(step, biased) | self._resample(
            step, _places(step, self._structured_output)
        )

    def _resample(self, step: SampledRows, places: list[int]) -> dict[int, Exception]:
        """Either all of these rows have a grammar, or none has."""
        if not places:
            return {}
        rows = [step.rows[place] for place in places]
        described = self._sampler.describe([row.slot for row in rows], positions_of(rows))
        targets, last_tokens, metadata = upload(
            [np.array(places), step.last_tokens[places], described], self._sampler.device
        )
        with self._adapters_of(rows):
            logits = self._module.logits(step.hidden.index_select(0, last_tokens))
        processors: list[LogitsProcessor] = [*self._rules]
        errors = {}
        if any(map(self._biases.applies_to, rows)):
            processors.append(self._biases.for_step(rows))
        if rows[0].task in self._structured_output:
            processors.append(mask := self._structured_output.mask_for([row.task for row in rows]))
            errors = mask.errors
        sampled = self._sampler.sample(logits, metadata, processors)
        step.sampled.index_copy_(1, targets.long(), sampled)
        return {places[index]: error for index, error in errors.items()}

    def _compute_logprobs(
        self, step: SampledRows, places: list[int]
    ) -> Callable[[], list[TokenLogprobs]]:
        """Graphs do not keep their logits, so the few steps that need them compute them again."""
        counts = [self._logprobs[step.rows[place].task] for place in places]
        own, last_tokens = upload([np.array(places), step.last_tokens], self._sampler.device)
        with self._adapters_of(step.rows):
            logits = self._module.logits(step.hidden.index_select(0, last_tokens))[own]
        logprobs = logits.float().log_softmax(dim=1)
        top = logprobs.topk(min(max(counts), logits.shape[1]), dim=1)
        chosen = logprobs.gather(1, step.sampled[0, own].long()[:, None])
        copies = [to_host(tensor) for tensor in (chosen, top.indices, top.values)]
        return lambda: [
            TokenLogprobs(sampled, list(zip(ids[:n], values, strict=False)))
            for n, [sampled], ids, values in zip(counts, *map(Tensor.tolist, copies), strict=True)
        ]

    def _verify_drafts(self, step: SampledRows, places: list[int]) -> Collect:
        """Decides on the device how far each row advances. It has read its latest token and drafts.

        A draft is accepted exactly when it is the token that sampling gives at its position. The
        noise depends only on the seed and the position, so drafts do not change a reply.
        """
        rows, width = [step.rows[place] for place in places], 1 + self._draft_tokens
        pasts = np.array([[row.spans[0].past] for row in rows])
        lengths = np.array([[row.spans[0].length] for row in rows])
        # A row with fewer drafts repeats its last position, and no token equals a missing draft.
        offsets = np.minimum(np.arange(width), lengths - 1)
        guesses = np.full((len(rows), width), -1)
        for guess, row in zip(guesses, rows, strict=True):
            guess[: row.spans[0].length - 1] = (row.tokens or [])[1:]
        slots = [row.slot for row in rows for _ in range(width)]
        indices, drafts, metadata = upload(
            [
                (step.last_tokens[places, None] - lengths + 1 + offsets).ravel(),
                guesses,
                self._sampler.describe(slots, (pasts + offsets + 1).ravel().tolist()),
            ],
            self._sampler.device,
        )
        hidden = step.hidden.index_select(0, indices)
        with self._adapters_of([row for row in rows for _ in range(width)]):
            logits = self._module.logits(hidden)
        tokens, is_finite = self._sampler.sample(logits, metadata).view(2, -1, width)
        right = (tokens == drafts).cumprod(1).sum(1)
        own = torch.arange(len(rows), device=self._sampler.device)
        with self._adapters_of(rows):
            proposed = self._module.propose(hidden[own * width + right], tokens[own, right])
        copies = [to_host(tensor) for tensor in (right + 1, tokens, is_finite, proposed)]
        return lambda: [
            RowOutput(accepted=tokens[:n], drafts=drafts) if all(is_finite[:n]) else non_finite()
            for n, tokens, is_finite, drafts in zip(*map(Tensor.tolist, copies), strict=True)
        ]


def _places(step: SampledRows, tasks: Collection[int]) -> list[int]:
    return [place for place, row in enumerate(step.rows) if row.task in tasks] if tasks else []
