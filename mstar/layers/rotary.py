"""Rotary position embedding, on one axis or several."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mstar.errors import StartupError


class Rotation(NamedTuple):
    """Float32 [tokens, head_dim / 2]. Channel i pairs with channel i + head_dim / 2."""

    cos: Tensor
    sin: Tensor


class Rotary:
    """`parameters` is a checkpoint's `rope_parameters`.

    With positions on several axes, `axes` names the axis that drives each frequency.
    """

    def __init__(
        self, head_dim: int, parameters: Mapping[str, Any], axes: Sequence[int] | None = None
    ) -> None:
        exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
        self._frequencies = _scaled(1.0 / parameters["rope_theta"] ** exponents, parameters)
        self._axes = None if axes is None else torch.tensor(axes)

    def __call__(self, positions: Tensor) -> Rotation:
        """`positions` is [axes, tokens]."""
        per_frequency = positions[:1] if self._axes is None else positions[self._axes]
        angles = (per_frequency.T * self._frequencies).contiguous()
        return Rotation(angles.cos(), angles.sin())


def _scaled(frequencies: Tensor, parameters: Mapping[str, Any]) -> Tensor:
    kind = parameters.get("rope_type", parameters.get("type", "default"))
    if kind == "default":
        return frequencies
    if kind == "linear":
        return frequencies / parameters["factor"]
    if kind == "llama3":
        turns = frequencies * parameters["original_max_position_embeddings"] / (2 * math.pi)
        low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
        unscaled_share = ((turns - low) / (high - low)).clamp(0, 1)
        return torch.lerp(frequencies / parameters["factor"], frequencies, unscaled_share)
    raise StartupError(f"RoPE scaling {kind!r} is not supported; default, linear and llama3 are")
