"""What the autoregressive runner needs to know of tokens or of frames."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from mstar.kv_cache.hashing import Token
from mstar.scheduler.output import NewRequestData, RowOutput, ScheduledRequest

# Reads a launched step's results, once the device has finished it.
Collect = Callable[[], list[RowOutput]]


class SampledRows(NamedTuple):
    """The rows of a step that sample, with what the step has computed for them."""

    rows: list[ScheduledRequest]
    # The hidden state of every token of the step, and the index of each row's last token in it.
    hidden: Tensor
    last_tokens: np.ndarray
    # What `StepSampler.sample` gave.
    sampled: Tensor


class StepSampler(ABC):
    """`look_up` and `sample` run inside CUDA graphs. The other methods run at every step."""

    # The input of a row that only pads a graph.
    padding: list[Token]

    @abstractmethod
    def start(self, row: ScheduledRequest, start: NewRequestData) -> None:
        """A call that samples takes the row's slot."""

    def forget(self, task: int) -> None:  # noqa: B027
        """The call has ended."""

    def has_second_pass(self, row: ScheduledRequest) -> bool:
        """Whether `finish` samples the row, so that `sample` need not."""
        return False

    def score_prompts(
        self, rows: list[ScheduledRequest], hidden: Tensor, ends: np.ndarray
    ) -> dict[int, Tensor]:
        """By a row's index, its `prompt_scores`. `ends` says where each row ends in `hidden`."""
        return {}

    @abstractmethod
    def describe(self, rows: list[ScheduledRequest]) -> list[np.ndarray]:
        """The `ids` of the rows' tokens, and each row's sampling `metadata`."""

    @abstractmethod
    def look_up(self, ids: Tensor) -> Tensor:
        """The step's tokens, of which the host may not know the latest yet."""

    @abstractmethod
    def sample(self, hidden: Tensor, previous: Tensor, metadata: Tensor) -> Tensor:
        """Int32 [codes + 1, rows]. The last entry of a row says whether its logits were finite."""

    @abstractmethod
    def finish(self, step: SampledRows) -> Collect:
        """Start to copy the results to the host. They come in the order of `step.rows`."""


def positions_of(rows: list[ScheduledRequest]) -> list[int]:
    """Of the tokens that the rows sample next."""
    return [row.spans[0].past + row.spans[0].length for row in rows]


def non_finite() -> RowOutput:
    reason = "its logits are NaN or infinite; under float16, try 'dtype: bfloat16'"
    return RowOutput(error=FloatingPointError(reason))
