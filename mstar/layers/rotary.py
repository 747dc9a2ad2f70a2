"""Rotary position embedding, on one axis or several."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mstar.errors import StartupError


class Rotation(NamedTuple):
    """Float32 [tokens, n]. Channel i pairs with channel i + n, and any after 2n do not turn."""

    cos: Tensor
    sin: Tensor


class HeadNorms(NamedTuple):
    """RMS norms applied to each query and key head before rotation."""

    query: Tensor
    key: Tensor
    eps: float


class Rotary:
    """`parameters` is a checkpoint's `rope_parameters`.

    With positions on several axes, `axes` names the axis that drives each frequency. By default
    the axes take turns, until each but the first has its count in `mrope_section`.
    """

    def __init__(
        self, head_dim: int, parameters: Mapping[str, Any], axes: Sequence[int] | None = None
    ) -> None:
        turning = int(head_dim * parameters.get("partial_rotary_factor", 1))
        exponents = torch.arange(0, turning, 2, dtype=torch.float32) / turning
        if axes is None and (counts := parameters.get("mrope_section")):
            turns = (divmod(index, len(counts)) for index in range(turning // 2))
            axes = [axis if turn < counts[axis] else 0 for turn, axis in turns]
        try:
            self._frequencies = _scaled(1.0 / parameters["rope_theta"] ** exponents, parameters)
        except (KeyError, TypeError) as error:
            raise StartupError(f"cannot use the RoPE settings {parameters}: {error!r}") from None
        self._gain = _yarn_gain(parameters) if _kind(parameters) == "yarn" else 1.0
        self._axes = None if axes is None else torch.tensor(axes)

    def __call__(self, positions: Tensor) -> Rotation:
        """`positions` is [axes, tokens]."""
        one_axis = self._axes is None or len(positions) == 1
        per_frequency = positions[:1] if one_axis else positions[self._axes]
        angles = (per_frequency.T * self._frequencies).contiguous()
        if self._gain == 1:
            return Rotation(angles.cos(), angles.sin())
        return Rotation(angles.cos() * self._gain, angles.sin() * self._gain)


def _kind(parameters: Mapping[str, Any]) -> str:
    return str(parameters.get("rope_type", parameters.get("type", "default")))


def _scaled(frequencies: Tensor, parameters: Mapping[str, Any]) -> Tensor:
    if (kind := _kind(parameters)) == "default":
        return frequencies
    if kind == "linear":
        return frequencies / parameters["factor"]
    if kind == "llama3":
        turns = frequencies * parameters["original_max_position_embeddings"] / (2 * math.pi)
        low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
        unscaled_share = ((turns - low) / (high - low)).clamp(0, 1)
        return torch.lerp(frequencies / parameters["factor"], frequencies, unscaled_share)
    if kind == "yarn":
        scaled_share = _yarn_ramp(len(frequencies), parameters)
        return torch.lerp(frequencies, frequencies / parameters["factor"], scaled_share)
    raise StartupError(f"RoPE scaling {kind!r} is not supported; linear, llama3 and yarn are")


def _yarn_ramp(count: int, parameters: Mapping[str, Any]) -> Tensor:
    """0 for frequencies that turn often within the trained length, and 1 for the slow ones."""
    trained = parameters["original_max_position_embeddings"] / (2 * math.pi)
    low, high = (
        count * math.log(trained / turns, parameters["rope_theta"])
        for turns in (parameters.get("beta_fast") or 32, parameters.get("beta_slow") or 1)
    )
    if parameters.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * count - 1)
    return ((torch.arange(count, dtype=torch.float32) - low) / (high - low or 1e-3)).clamp(0, 1)


def _yarn_gain(parameters: Mapping[str, Any]) -> float:
    if (stated := parameters.get("attention_factor")) is not None:
        return float(stated)
    growth = 0.1 * math.log(max(parameters["factor"], 1))
    above, below = parameters.get("mscale"), parameters.get("mscale_all_dim")
    return float((1 + growth * above) / (1 + growth * below) if above and below else 1 + growth)
