"""Presents experts that a checkpoint stacks in one tensor as the matrices of single experts."""

import re
from collections.abc import Container
from dataclasses import dataclass
from types import EllipsisType
from typing import Any

from torch import Tensor

from mstar.errors import StartupError
from mstar.layers.loading.files import shape_of

_GATE_UP = re.compile(r"(.*\.experts\.)gate_up_proj(\.weight)?")
# What follows the name of FP8 weights in that of their scales.
_SCALES, _SCALE_BLOCK = ("_scale_inv", "_scale"), 128


@dataclass(frozen=True)
class _ExpertMatrix:
    """[outputs, inputs]. Like a safetensors slice, it is read only where it is indexed."""

    stack: Any
    expert: int
    outputs: range
    inputs: range
    transposed: bool

    def get_shape(self) -> list[int]:
        return [len(self.outputs), len(self.inputs)]

    def __getitem__(self, index: tuple[slice, ...] | EllipsisType) -> Tensor:
        rows, columns, *_ = (*(index if isinstance(index, tuple) else ()), *[slice(None)] * 2)
        sides = [slice(r.start, r.stop) for r in (self.outputs[rows], self.inputs[columns])]
        if self.transposed:
            return self.stack[self.expert, sides[1], sides[0]].T
        return self.stack[self.expert, sides[0], sides[1]]


def unstack_experts(tensors: dict[str, Any], wanted: Container[str]) -> dict[str, Any]:
    """Replaces `gate_up_proj`, `down_proj` and their scales where single experts are `wanted`."""
    for found in list(filter(None, map(_GATE_UP.fullmatch, tensors))):
        prefix, names = found[1], (found[0], f"{found[1]}down_proj{found[2] or ''}")
        if (first := f"{prefix}0.gate_proj.weight") not in wanted:
            continue
        if names[1] not in tensors:
            raise StartupError(f"the checkpoint has {names[0]}, but no {names[1]}")
        if first in tensors:
            raise StartupError(f"the checkpoint has {prefix}* both stacked and one by one")
        gate_up, down = (shape_of(tensors[name]) for name in names)
        transposed = _is_transposed(names[0], gate_up, down)
        inner = down[1 if transposed else 2]
        for ending in ("", *_SCALES):
            for name, parts in zip(names, (("gate", "up"), ("down",)), strict=True):
                if len(shape := shape_of(tensors.get(name + ending, Tensor()))) != 3:
                    continue
                outputs, inputs = shape[:0:-1] if transposed else shape[1:]
                rows = [range(outputs)] * len(parts)
                if len(parts) == 2 and outputs > 1:
                    if outputs != 2 * inner and inner % _SCALE_BLOCK:
                        raise StartupError(f"a block of {name}{ending} spans both projections")
                    rows = [range(outputs // 2), range(outputs // 2, outputs)]
                stack = tensors.pop(name + ending)
                for expert in range(shape[0]):
                    for part, own in zip(parts, rows, strict=True):
                        matrix = _ExpertMatrix(stack, expert, own, range(inputs), transposed)
                        tensors[f"{prefix}{expert}.{part}_proj.weight{ending}"] = matrix
    return tensors


def _is_transposed(name: str, gate_up: list[int], down: list[int]) -> bool:
    """Whether they are [experts, inputs, outputs], as Qwen3-VL is published.

    Either of the two may be square, but at no sizes do both fit both orientations.
    """
    if len(down) == 3:
        experts, first, second = down
        if gate_up == [experts, 2 * second, first]:
            return False
        if gate_up == [experts, second, 2 * first]:
            return True
    raise StartupError(f"{name} has shape {gate_up}, which does not fit down_proj's {down}")
