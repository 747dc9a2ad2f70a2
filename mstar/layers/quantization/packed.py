"""Quantized matrices: a byte a weight while they load, and then in the layout of the kernels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

Kind = Literal["e4m3", "int8", "int4"]
# The kernels take groups of these two sizes, and of the power of two between them.
_SMALLEST_GROUP, _LARGEST_GROUP = 32, 128
_LINE_WORDS = 32


def _values(codes: Tensor, kind: Kind) -> Tensor:
    return codes.view(torch.float8_e4m3fn if kind == "e4m3" else torch.int8).float()


@dataclass(frozen=True)
class Codes:
    """A quantized [outputs, inputs] matrix, whichever way a checkpoint has stored it."""

    kind: Kind
    # uint8
    codes: Tensor
    # [outputs, groups] float32
    scales: Tensor
    # On the host, the group of each input. None if each row has one scale.
    groups: Tensor | None = None
    # [outputs, groups] uint8, for int4.
    zeros: Tensor | None = None

    def dequantize(self) -> Tensor:
        groups = [0] if self.groups is None else self.groups.to(self.codes.device)
        values = _values(self.codes, self.kind)
        values = values if self.zeros is None else values.sub_(self.zeros[:, groups])
        return values.mul_(self.scales[:, groups])

    def chunk(self, parts: int, dim: int) -> list["Codes"]:
        size = self.codes.shape[dim] // parts
        cuts = [slice(start, start + size) for start in range(0, size * parts, size)]
        return [
            self._part(slice(None), cut) if dim else self._part(cut, slice(None)) for cut in cuts
        ]

    def _part(self, rows: slice, inputs: slice) -> "Codes":
        groups = None if self.groups is None else self.groups[inputs]
        zeros = None if self.zeros is None else self.zeros[rows]
        return Codes(self.kind, self.codes[rows, inputs], self.scales[rows], groups, zeros)


@dataclass(frozen=True)
class PackedWeight:
    """[..., outputs, inputs] as lines of 32 words, each word with two or four weights.

    A thread of a tensor core needs two neighbours out of every eight inputs. A line holds all of
    one thread's weights in 16 bytes, and the same bits of two words are such neighbours. So one
    load, and a shift and a mask for each pair, make them ready.
    """

    kind: Kind
    # int16
    words: Tensor
    # [..., outputs, groups] float32. For int4 their lowest four bits hold the zero points.
    scales: Tensor
    inputs: int
    # The columns that share a scale, or 0 for all of a row.
    group: int = 0
    # [..., columns]: their inputs, if those of a group are scattered, as with GPTQ's act-order.
    order: Tensor | None = None

    @property
    def bits(self) -> int:
        return 4 if self.kind == "int4" else 8

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.words.shape[:-1], self.inputs

    def dequantize(self) -> Tensor:
        shifts = torch.arange(0, 16, self.bits, dtype=torch.int16, device=self.words.device)
        pairs = self.words.unflatten(-1, (-1, 4, 4, 2)).transpose(-2, -3)[..., None, :, :]
        codes = (pairs >> shifts[:, None, None] & (1 << self.bits) - 1).to(torch.uint8).flatten(-5)
        values, width = _values(codes, self.kind), codes.shape[-1]
        scales = self.scales.repeat_interleave(self.group or 1, -1)[..., :width]
        if self.kind == "int4":
            values -= scales.view(torch.int32) & 15
            scales = (scales.view(torch.int32) & ~15).view(torch.float32)
        if self.order is None:
            return (values * scales)[..., : self.inputs]
        order = self.order[..., None, :].expand_as(values).long()
        return values.new_zeros(self.shape).scatter_add_(-1, order, values * scales)


Matrix = Tensor | PackedWeight


def pack(matrix: Codes) -> PackedWeight:
    kind, codes, scales, zeros = matrix.kind, matrix.codes, matrix.scales, matrix.zeros
    runs, inputs, group, order = 4 if kind == "int4" else 2, codes.shape[1], 0, None
    if (groups := matrix.groups) is not None:
        if (group := _group_size(groups)) < _SMALLEST_GROUP:
            order, groups = _sort(groups)
            group = _group_size(groups) if len(order) == inputs else _SMALLEST_GROUP
        padding = -len(groups) % (runs * _LINE_WORDS)
        groups = F.pad(groups, (0, padding), value=int(groups[-1])).to(codes.device)
        if order is not None:
            order = F.pad(order, (0, padding), value=-1).to(codes.device)
            # A column that only fills a group up multiplies input 0 by zero.
            codes = codes[:, order].where(order >= 0, 0 if zeros is None else zeros[:, groups])
            order = order.clamp(min=0).int()
        scales = scales[:, groups[::group]]
        if zeros is not None:
            scales = (scales.view(torch.int32) & ~15 | zeros[:, groups[::group]]).view(
                torch.float32
            )
    codes = F.pad(codes, (0, -codes.shape[1] % (runs * _LINE_WORDS))).unflatten(
        1, (-1, 4, runs, 4, 2)
    )
    halves = codes if runs == 2 else codes[:, :, :, 0::2] | codes[:, :, :, 1::2] << 4
    words = halves.permute(0, 1, 4, 2, 5, 3).flatten(1).view(torch.int16)
    return PackedWeight(kind, words, scales.contiguous(), inputs, group, order)


def _group_size(groups: Tensor) -> int:
    """The largest size at which no run of columns crosses into another group."""
    return math.gcd(_LARGEST_GROUP, *(groups.diff().nonzero()[:, 0] + 1).tolist())


def _sort(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Per column, its input and its group. Inputs of -1 fill each group up."""
    counts = groups.bincount()
    filling = -counts % _SMALLEST_GROUP
    in_order, inputs = groups.sort(stable=True)
    columns = torch.arange(len(groups), device="cpu") + (filling.cumsum(0) - filling)[in_order]
    of_columns = torch.repeat_interleave(counts + filling)
    return torch.full_like(of_columns, -1).index_put_((columns,), inputs), of_columns


def tensors_of(matrix: Matrix) -> list[Tensor]:
    """The first holds the weights."""
    if isinstance(matrix, Tensor):
        return [matrix]
    return [matrix.words, matrix.scales, *([] if matrix.order is None else [matrix.order])]


def form_of(matrix: Matrix) -> tuple[object, ...]:
    """What must be equal for one launch of a kernel to read two matrices."""
    if isinstance(matrix, Tensor):
        return ()
    return matrix.kind, matrix.group, matrix.order is None


def can_join(first: Matrix, second: Matrix) -> bool:
    """Whether their rows can be one matrix."""
    if form_of(first) != form_of(second):
        return False
    ours, theirs = (getattr(matrix, "order", None) for matrix in (first, second))
    return ours is None or theirs is None or ours.is_meta or torch.equal(ours, theirs)


def join(matrices: Sequence[Matrix], experts: int = 0) -> Matrix:
    """Their rows in turn, as one matrix or divided among `experts`. All have one form."""

    def alike(tensors: list[Tensor]) -> list[Tensor]:
        """Experts' scattered groups may need more or less filling up."""
        width = max(tensor.shape[-1] for tensor in tensors)
        return [t if t.shape[-1] == width else F.pad(t, (0, width - t.shape[-1])) for t in tensors]

    def rows(tensors: list[Tensor]) -> Tensor:
        whole = torch.cat(alike(tensors)) if tensors[1:] else tensors[0].contiguous()
        return whole.unflatten(0, (experts, -1)) if experts else whole

    if not (packed := [matrix for matrix in matrices if isinstance(matrix, PackedWeight)]):
        return rows([matrix for matrix in matrices if isinstance(matrix, Tensor)])
    order, orders = packed[0].order, [part.order for part in packed if part.order is not None]
    if experts and orders:
        order = torch.stack(alike(orders[:: len(orders) // experts]))
    words, scales = rows([part.words for part in packed]), rows([part.scales for part in packed])
    return replace(packed[0], words=words, scales=scales, order=order)
