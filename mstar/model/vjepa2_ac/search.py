"""The cross-entropy method: sample action sequences, keep the cheapest, and resample near them."""

from collections.abc import Awaitable, Callable
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct

from mstar.model.vjepa2_ac.config import POSE_WIDTH

MAX_CANDIDATES = 2048
DEFAULT_HORIZON = 2

# Gives the cost of each of [candidates, steps, 7].
Score = Callable[[np.ndarray], Awaitable[np.ndarray]]

# The columns of an action that are searched: x, y, z and the gripper. The hand never turns.
_SEARCHED = [0, 1, 2, 6]
_GRIPPER_LIMIT, _GRIPPER_DEAD_ZONE = 0.75, 0.25


class Search(Struct, kw_only=True, forbid_unknown_fields=True):
    """The defaults are the makers'."""

    samples: Annotated[int, Meta(ge=2, le=MAX_CANDIDATES)] = 400
    elites: Annotated[int, Meta(ge=2)] = 10
    rounds: Annotated[int, Meta(ge=1, le=32)] = 10
    # The longest move along an axis in one step, in metres.
    max_move: Annotated[float, Meta(gt=0, le=1)] = 0.05
    # The share of the mean and the deviation that a round leaves as it was.
    momentum: Annotated[float, Meta(ge=0, lt=1)] = 0.15

    def __post_init__(self) -> None:
        if self.elites > self.samples:
            raise ValueError(f"{self.elites} elites are more than the {self.samples} samples")

    async def run(self, score: Score, horizon: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """The plan [horizon, 7], and the lowest cost of each round."""
        random = np.random.default_rng(seed % 2**64)
        limits = np.array([self.max_move] * 3 + [_GRIPPER_LIMIT])
        mean, deviation = np.zeros((horizon, 4)), np.array([self.max_move] * 3 + [1.0])
        lowest = []
        for _ in range(self.rounds):
            noise = random.standard_normal((self.samples, horizon, 4))
            sampled = (mean + noise * deviation).clip(-limits, limits)
            costs = await score(_as_actions(sampled))
            best = sampled[np.argsort(costs, kind="stable")[: self.elites]]
            mean = self._blend(mean, best.mean(0))
            deviation = self._blend(deviation, best.std(0, ddof=1))
            lowest.append(costs.min())
        mean[abs(mean[:, 3]) < _GRIPPER_DEAD_ZONE, 3] = 0
        return _as_actions(mean), np.array(lowest)

    def _blend(self, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        return self.momentum * old + (1 - self.momentum) * new


def _as_actions(searched: np.ndarray) -> np.ndarray:
    actions = np.zeros((*searched.shape[:-1], POSE_WIDTH))
    actions[..., _SEARCHED] = searched
    return actions
