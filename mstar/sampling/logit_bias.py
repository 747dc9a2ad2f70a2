"""`logit_bias` and `min_tokens`, which both add to the logits of a few tokens."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mstar.layers.staging import upload
from mstar.scheduler.output import NewRequestData, ScheduledRequest

# Finite, so that a grammar which allows nothing but an end token can still end the reply.
_BAN = -1e9


@dataclass
class _Call:
    # Two rows of int32: the tokens, and the bits of their float32 biases.
    biases: np.ndarray
    # The same with the stop tokens banned, for the call's first `banned_steps`.
    opening: np.ndarray
    banned_steps: int

    def at(self, step: int) -> np.ndarray:
        return self.opening if step < self.banned_steps else self.biases


@dataclass
class StepBias:
    """The logits processor of one step. It has an entry per row, which may be empty."""

    entries: list[np.ndarray]

    def restrict(self, logits: Tensor, slots: Tensor) -> Tensor:
        rows = np.repeat(np.arange(len(self.entries)), [entry.shape[1] for entry in self.entries])
        places, tokens, bits = upload([rows, *np.hstack(self.entries)], logits.device)
        # In bfloat16 a large bias would round away the differences between the logits.
        biased, index = logits.to(torch.float32, copy=True), (places.long(), tokens.long())
        biased[index] = biased[index] + bits.view(torch.float32)
        return biased

    def advance(self, slots: Tensor, tokens: Tensor) -> None:
        pass


class LogitBias(dict[int, _Call]):
    """The calls that have a bias or a ban, by task."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size

    def start(self, task: int, start: NewRequestData) -> None:
        sampling = start.sampling
        if sampling and sampling.is_biased:
            biases = dict(sampling.logit_bias)
            bans = {token: _BAN for token in sampling.stop_tokens if token < self._vocab_size}
            # A loop begins with a token that has been generated already.
            steps = sampling.min_tokens - start.is_loop
            self[task] = _Call(_packed(biases), _packed(biases | bans), steps)

    def applies_to(self, row: ScheduledRequest) -> bool:
        return row.task in self and bool(self[row.task].at(row.step).size)

    def for_step(self, rows: list[ScheduledRequest]) -> StepBias:
        return StepBias([self[r.task].at(r.step) if r.task in self else _packed({}) for r in rows])


def _packed(biases: dict[int, float]) -> np.ndarray:
    bits = np.array([*biases.values()], np.float32).view(np.int32)
    return np.stack([np.array([*biases], np.int32), bits])
