"""The sampler's instructions for walks that draw inside their own graphs."""

import functools
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from mstar.graph import Sampling
from mstar.sampling import metadata

# Temperature, top-k and top-p.
Draw = tuple[float, int, float]
GREEDY: Draw = (0.0, 0, 1.0)


@functools.lru_cache(maxsize=4096)
def _describe(seed: int, temperature: float, top_k: int, top_p: float) -> np.ndarray:
    return metadata.describe(
        Sampling(temperature=temperature, top_k=top_k, top_p=top_p), 0, seed, 0
    )


def plan_draws(seeds: list[int], steps: list[int], ways: Iterable[Draw], count: int) -> Tensor:
    """[rows, count, words]. A draw's noise is fixed by its seed, its frame and its number."""
    rows = np.array([_describe(seed, *way) for seed, way in zip(seeds, ways, strict=True)])
    plan = rows[:, None].repeat(count, axis=1)
    plan[:, :, metadata.POSITION] = np.array(steps)[:, None] * count + np.arange(count)
    return torch.from_numpy(plan)


def mark_non_finite(codes: Tensor, source: Tensor) -> Tensor:
    """`Step.codes` that fail each row whose part of `source` holds NaN or an infinity."""
    return codes.where(
        source.sum(1, keepdim=True, dtype=torch.float32) * 0 == 0, metadata.NON_FINITE
    )


def apply_repetition_penalty(logits: Tensor, seen: Tensor, penalty: Tensor) -> Tensor:
    """The repetition penalty, for a walk that keeps its own flags in `seen`."""
    damped = torch.where(logits > 0, logits / penalty, logits * penalty)
    return torch.where(seen > 0, damped, logits)
