"""The log-probabilities of a prompt's own tokens, computed chunk by chunk as it is prefilled."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mstar.layers.module import TokenModule
from mstar.layers.staging import to_host, upload
from mstar.scheduler.output import NewRequestData, ScheduledRequest

# The positions that have logits at one time. Those of a whole chunk could take gigabytes.
_SLICE = 128
# JSON has no infinity. This is what OpenAI and vLLM report in its place.
_LEAST_LOGPROB = -9999.0


@dataclass
class _Prompt:
    # The token that follows each position, of which the first has the cache index `start`.
    targets: np.ndarray
    start: int
    alternatives: int


class PromptScorer(dict[int, _Prompt]):
    """The calls that report `prompt_logprobs`, by task."""

    def __init__(
        self,
        module: TokenModule,
        adapters_of: Callable[[list[ScheduledRequest]], AbstractContextManager[None]],
    ) -> None:
        self._module, self._adapters_of = module, adapters_of

    def start(self, row: ScheduledRequest, start: NewRequestData) -> None:
        count = start.sampling.prompt_logprobs if start.sampling else None
        if count is not None and not start.is_loop:
            self[row.task] = _Prompt(np.array(start.tokens[1:], int), row.spans[0].past, count)

    def score(
        self, rows: list[ScheduledRequest], hidden: Tensor, ends: np.ndarray
    ) -> dict[int, Tensor]:
        """By the index of a row, its `PROMPT_SCORES` table on the way to the host."""
        tables = {}
        for index, (row, end) in enumerate(zip(rows, ends.tolist(), strict=True)):
            if not (prompt := self.get(row.task)):
                continue
            span = row.spans[0]
            if not len(own := prompt.targets[span.past - prompt.start :][: span.length]):
                continue
            [targets] = upload([own], hidden.device)
            states = hidden[end - span.length :][: len(own)]
            slices = zip(states.split(_SLICE), targets.split(_SLICE), strict=True)
            parts = [self._score(row, *both, prompt.alternatives) for both in slices]
            tables[index] = to_host(torch.cat(parts))
        return tables

    def _score(self, row: ScheduledRequest, hidden: Tensor, targets: Tensor, count: int) -> Tensor:
        with self._adapters_of([row] * len(hidden)):
            logprobs = self._module.logits(hidden).log_softmax(1, dtype=torch.float32)
        size = logprobs.shape[1]
        # A placeholder may lie outside the vocabulary.
        chosen = logprobs.gather(1, targets.long().clamp(0, size - 1)[:, None])
        ranks = (logprobs >= chosen).sum(1, keepdim=True, dtype=torch.int32)
        top = logprobs.topk(count, dim=1)
        values = torch.cat([chosen, top.values], dim=1).clamp(min=_LEAST_LOGPROB)
        return torch.cat([ranks, top.indices.int(), values.view(torch.int32)], dim=1)
