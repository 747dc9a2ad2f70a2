"""Keeps each matrix in the format in which a quantized checkpoint stores it."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mstar.layers import kernels, ops
from mstar.layers.loading.shard import MatrixShard, Shards
from mstar.layers.moe.ops import HeldExperts, Routes
from mstar.layers.quantization.base import LinearBase, Projection, UnquantizedLinearMethod
from mstar.layers.quantization.packed import (
    Codes,
    Matrix,
    PackedWeight,
    can_join,
    form_of,
    join,
    pack,
    tensors_of,
)

# Matrices by name, for the whole layer or for a run of its rows or experts.
_Run = dict[str, Matrix]


class _Place(NamedTuple):
    """Where a projection goes. A dense layer counts as expert 0."""

    matrix: str
    experts: range
    row: int


class PackedLinearMethod(UnquantizedLinearMethod):
    """It allocates nothing until the matrices arrive, since only then is their format known.

    A layer with no quantized part gets plain matrices. So does a CPU's, which gains nothing from
    packing, and one whose matrices the model reads while it is built.
    """

    # Tests set this, to run the GPU's kernels in Triton's interpreter.
    packs_on_cpu = False

    def __init__(self, layer: LinearBase) -> None:
        self._shapes: dict[str, tuple[int, ...]] = {}
        # It follows a cast of the module, as a parameter would.
        layer.register_buffer("like", torch.empty(0), persistent=False)
        # By matrix and expert, and then by first row, what has arrived.
        self._parts: defaultdict[tuple[str, int], dict[int, Matrix]] = defaultdict(dict)
        self._awaited: set[_Place] = set()
        # Several where formats differ, as when only some parts of a fused layer are quantized.
        self._runs: list[_Run] = []

    def create_weights(self, layer: LinearBase, **shapes: tuple[int, ...]) -> None:
        self._shapes, layer.unpack = shapes, self._unpack

    def shards(self, layer: LinearBase, part: Projection) -> Shards:
        if layer.unpack is None or part.place is None:
            yield from super().shards(layer, part)
            return
        *_, outputs, inputs = shape = self._shapes[part.matrix]
        own = torch.empty(shape, device="meta")[part.place]
        first, row = divmod(own.storage_offset() // inputs, outputs)
        # Several experts that share one projection follow each other along its split side.
        count = len(own) if own.ndim == 3 else 1
        shard = None
        # With no weights the routed experts are all alike, so the first stands for the rest.
        if own.numel() and not (layer.like.is_meta and first and own.ndim == 2):
            self._awaited.add(place := _Place(part.matrix, range(first, first + count), row))
            shard = MatrixShard(
                part.shape,
                part.dim,
                part.start,
                count * own.shape[part.dim - 2],
                layer.like.dtype,
                layer.decodes or layer.role == "experts",
                functools.partial(self._take, layer, place, part.dim),
            )
        yield f"{part.name}.weight", shard

    def _convert(self, layer: LinearBase, matrix: Tensor | Codes) -> Matrix:
        if isinstance(matrix, Tensor):
            return matrix
        self.is_quantized = True
        if matrix.codes.is_cpu and not self.packs_on_cpu:
            return matrix.dequantize().to(layer.like.dtype)
        return pack(matrix)

    def _take(self, layer: LinearBase, place: _Place, dim: int, whole: Tensor | Codes) -> None:
        parts: Sequence[Tensor | Codes] = whole.chunk(len(place.experts), dim)
        for expert, part in zip(place.experts, parts, strict=True):
            self._parts[place.matrix, expert][place.row] = self._convert(layer, part)
        self._awaited.remove(place)
        if not self._awaited:
            is_dense = layer.role != "experts"
            self._hold(layer, self._join_rows() if is_dense else self._join_experts(layer))
            self._parts.clear()

    def _in_order(self, matrix: str, expert: int = 0) -> list[Matrix]:
        parts = self._parts.get((matrix, expert)) or self._parts[matrix, 0]
        return [parts[row] for row in sorted(parts)]

    def _join_rows(self) -> list[_Run]:
        parts, runs = self._in_order("weight"), list[list[Matrix]]()
        if missing := self._shapes["weight"][0] - sum(part.shape[0] for part in parts):
            parts.append(_zero_rows(parts[-1], missing))
        for part in parts:
            if not runs or not can_join(runs[-1][0], part):
                runs.append([])
            runs[-1].append(part)
        return [{"weight": join(run)} for run in runs]

    def _join_experts(self, layer: LinearBase) -> list[_Run]:
        def parts_of(expert: int) -> dict[str, list[Matrix]]:
            both = self._in_order("gate_up", expert)
            if not can_join(*both):
                # One launch must read both.
                both = [_plain(part, layer) for part in both]
            return {"gate_up": both, "down": self._in_order("down", expert)}

        def forms(expert: dict[str, list[Matrix]]) -> list[object]:
            return [form_of(parts[0]) for parts in expert.values()]

        experts = map(parts_of, range(self._shapes["down"][0]))
        return [
            {
                name: join([p for expert in run for p in expert[name]], len(run))
                for name in self._shapes
            }
            for run in (list(alike) for _, alike in itertools.groupby(experts, forms))
        ]

    def _hold(self, layer: LinearBase, runs: list[_Run]) -> None:
        self._runs, matrices = runs, [matrix for run in runs for matrix in run.values()]
        layer.packed = [tensor for matrix in matrices for tensor in tensors_of(matrix)]
        if all(isinstance(matrix, Tensor) for matrix in matrices):
            self._unpack(layer)

    def _unpack(self, layer: LinearBase) -> None:
        runs, self._runs, layer.unpack, layer.packed = self._runs, [], None, []
        for name, shape in self._shapes.items():
            parts = [_plain(run[name], layer) for run in runs] or [layer.like.new_zeros(shape)]
            whole = parts[0] if len(parts) == 1 else torch.cat(parts)
            layer.register_parameter(name, nn.Parameter(whole.contiguous(), requires_grad=False))

    def process_weights_after_loading(self, layer: LinearBase) -> None:
        if not self._runs:
            super().process_weights_after_loading(layer)
        layer.unpack = None

    def apply(
        self,
        layer: LinearBase,
        x: Tensor,
        bias: Tensor | None,
        gated: bool = False,
        prefetches: bool = True,
    ) -> Tensor:
        if not self._runs:
            return super().apply(layer, x, bias, gated, prefetches)
        upcoming = layer.next_weight() if prefetches else None
        if len(self._runs) == 1:
            return _multiply(x, self._runs[0]["weight"], bias, gated, upcoming)
        out = torch.cat([_multiply(x, run["weight"], None, False, None) for run in self._runs], -1)
        out = out if bias is None else out + bias
        return ops.swiglu(out) if gated else out

    def apply_experts(
        self, layer: LinearBase, x: Tensor, routes: Routes, first: int, total: int
    ) -> Tensor:
        if not self._runs:
            return super().apply_experts(layer, x, routes, first, total)
        sums = []
        for run in self._runs:
            held = HeldExperts(run["gate_up"], run["down"], first, total)
            sums.append(kernels.experts.run_experts(x, routes, held))
            first += held.down.shape[0]
        return functools.reduce(torch.add, sums)

    def stored_weight(self, layer: LinearBase) -> Tensor:
        return layer.packed[0] if self._runs else layer.weight

    def plain_weight(self, layer: LinearBase) -> Tensor | None:
        return None if self.is_quantized else layer.weight


def _plain(matrix: Matrix, layer: LinearBase) -> Tensor:
    return matrix if isinstance(matrix, Tensor) else matrix.dequantize().to(layer.like)


def _zero_rows(like: Matrix, count: int) -> Matrix:
    def zeros(rows: Tensor) -> Tensor:
        return rows.new_zeros(count, rows.shape[1])

    if isinstance(like, Tensor):
        return zeros(like)
    return replace(like, words=zeros(like.words), scales=zeros(like.scales))


def _multiply(
    x: Tensor, matrix: Matrix, bias: Tensor | None, gated: bool, upcoming: Tensor | None
) -> Tensor:
    if isinstance(matrix, PackedWeight):
        return kernels.gemm.multiply(x, matrix, bias, gated, upcoming)
    return F.linear(x, matrix, bias)
