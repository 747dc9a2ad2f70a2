"""The training data's statistics, which map a robot's own units to the model's and back."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from mstar.graph import BadRequest, Checkpoint, StartupError
from mstar.model.pi05.preprocessor import NORMALIZER, read_steps

# By LeRobot's name for each way to normalise, the statistics that become -1 and 1.
_BOUNDS = {"QUANTILES": ("q01", "q99"), "QUANTILE10": ("q10", "q90"), "MIN_MAX": ("min", "max")}
# What openpi adds to a range, and what LeRobot puts in the place of an empty one.
_OPENPI_MARGIN, _LEAST_SPAN = 1e-6, 1e-8
# What LeRobot, openpi and transformers call the two features.
_NAMES = {"STATE": ("observation.state", "state"), "ACTION": ("action", "actions")}


@dataclass(frozen=True)
class Scale:
    """Per column, `low` becomes -1 and `low + span` becomes 1."""

    low: np.ndarray
    span: np.ndarray

    def normalise(self, state: np.ndarray) -> np.ndarray:
        # Statistics may be padded with columns that never vary.
        varying = np.flatnonzero(self.span > 2 * _OPENPI_MARGIN)
        least, width = varying.max(initial=0) + 1, len(state)
        if not least <= width <= len(self.low):
            raise BadRequest(f"robot_state has {width} values, and this model's robot has {least}")
        return (state - self.low[:width]) / self.span[:width] * 2 - 1

    def restore(self, actions: np.ndarray) -> np.ndarray:
        width = actions.shape[-1]
        return (actions + 1) / 2 * self.span[:width] + self.low[:width]


@dataclass(frozen=True)
class Statistics:
    """A feature with no scale passes unchanged."""

    state: Scale | None = None
    actions: Scale | None = None


def load_statistics(
    checkpoint: Checkpoint, named: str | None, modes: Mapping[str, str]
) -> Statistics | None:
    """From the `named` file or else the checkpoint, which may have none."""
    path = _named_file(checkpoint, named) if named else _own_file(checkpoint)
    if path is None:
        return None
    try:
        features, margin = _read(path)
        has_pixels = any(name.startswith("observation.image") for name in features)
        if has_pixels and modes.get("VISUAL", "IDENTITY") != "IDENTITY":
            raise ValueError(f"the normalization {modes['VISUAL']!r} of pictures is not supported")
        found = {
            kind: next((features[name] for name in names if features.get(name)), None)
            for kind, names in _NAMES.items()
        }
        if not any(found.values()) and not named:
            return None
        if not found["ACTION"]:
            raise ValueError("it has no statistics of the actions")
        return Statistics(*(_scale(found[kind], modes.get(kind), margin) for kind in _NAMES))
    except KeyError as error:
        raise StartupError(f"cannot use {path}: it lacks the statistic {error}") from None
    except (OSError, ValueError, TypeError, AttributeError, SafetensorError) as error:
        raise StartupError(f"cannot use {path}: {error}") from None


def _named_file(checkpoint: Checkpoint, name: str) -> Path:
    return checkpoint.folder / name if checkpoint.has(name) else Path(name).expanduser()


def _own_file(checkpoint: Checkpoint) -> Path | None:
    folder = checkpoint.folder
    normalizer = read_steps(checkpoint)[NORMALIZER]
    if normalizer.state_file and not checkpoint.random:
        return folder / normalizer.state_file
    own = [*folder.glob("norm_stats.json")] or sorted((folder / "assets").rglob("norm_stats.json"))
    if len(own) > 1:
        choices = ", ".join(str(path.relative_to(folder)) for path in own)
        raise StartupError(f"set model_kwargs.norm_stats to the one for your robot: {choices}")
    return next(iter([*own, *folder.glob("processor_config.json")]), None)


def _read(path: Path) -> tuple[dict[str, dict[str, Any]], float]:
    """Each feature's statistics by name, and the margin that the file's writer adds to a range."""
    is_json = path.suffix != ".safetensors"
    content: Any = msgspec.json.decode(path.read_bytes(), type=dict) if is_json else load_file(path)
    if "norm_stats" in content:
        return content["norm_stats"], _OPENPI_MARGIN
    features: dict[str, dict[str, Any]] = {}
    for key, value in content.items():
        if isinstance(value, dict):
            features[key] = value
        elif value is not None:
            feature, _, statistic = key.rpartition("_" if is_json else ".")
            features.setdefault(feature, {})[statistic] = value
    return features, 0.0


def _scale(given: Mapping[str, Any] | None, mode: str | None, margin: float) -> Scale | None:
    if given is None or mode == "IDENTITY":
        return None
    known = {name: np.array(value, float) for name, value in given.items() if value is not None}
    mode = mode or ("QUANTILES" if "q01" in known else "MEAN_STD")
    if mode == "MEAN_STD":
        low, span = known["mean"] - (known["std"] + margin), 2 * (known["std"] + margin)
    elif mode in _BOUNDS:
        low, high = (known[name] for name in _BOUNDS[mode])
        span = high - low + margin
    else:
        raise ValueError(f"the normalization {mode!r} is not supported")
    if span.ndim != 1 or not (np.isfinite(span) & (span >= 0)).all():
        raise ValueError("each statistic must be a list of finite numbers, lows below highs")
    return Scale(low, np.maximum(span, _LEAST_SPAN))
