"""The interface between a layer and the format of its matrices, and the unquantized format."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mstar.layers import kernels, ops
from mstar.layers.loading.shard import Shard, Shards
from mstar.layers.moe.ops import HeldExperts, Routes, run_experts


class Projection(NamedTuple):
    """One [outputs, inputs] matrix of a checkpoint, and this rank's part of it, as in `Shard`."""

    # The prefix of its keys, such as "model.layers.0.mlp.up_proj".
    name: str
    shape: tuple[int, int]
    dim: int = 0
    start: int = 0
    # Where that part lies in the layer's `matrix`. None if only other ranks hold it.
    place: tuple[int | slice, ...] | None = ()
    matrix: str = "weight"


class LinearMethod(ABC):
    """Creates, loads and applies one layer's matrices. An adapter is a method around another.

    It registers its tensors on the layer, so that they count among the module's.
    """

    is_quantized = False

    @abstractmethod
    def create_weights(self, layer: "LinearBase", **shapes: tuple[int, ...]) -> None:
        """`shapes` has this rank's [..., outputs, inputs] of each matrix, by name."""

    @abstractmethod
    def shards(self, layer: "LinearBase", part: Projection) -> Shards:
        """The checkpoint's keys for one projection, and what each fills."""

    @abstractmethod
    def process_weights_after_loading(self, layer: "LinearBase") -> None:
        """Follows `Node.build`, once for each node that shares the layer."""

    @abstractmethod
    def apply(
        self,
        layer: "LinearBase",
        x: Tensor,
        bias: Tensor | None,
        gated: bool = False,
        prefetches: bool = True,
    ) -> Tensor:
        """`gated` adds a SwiGLU, and `prefetches` allows fetching the layer's `next_weight`."""

    @abstractmethod
    def apply_experts(
        self, layer: "LinearBase", x: Tensor, routes: Routes, first: int, total: int
    ) -> Tensor:
        """For a layer whose `gate_up` and `down` hold the run of `total` experts from `first`."""

    @abstractmethod
    def stored_weight(self, layer: "LinearBase") -> Tensor:
        """The memory that `apply` reads, for the layer before to prefetch."""

    def plain_weight(self, layer: "LinearBase") -> Tensor | None:
        """For a caller's own fused kernel: the matrix, if `apply` only multiplies by it."""
        return None


class LinearBase(nn.Module):
    """A layer whose matrices belong to a `LinearMethod`, which is chosen by `role`."""

    role: Literal["dense", "router", "head", "tied head", "experts"] = "dense"
    # These exist only while the method keeps them unquantized. Experts have the last two.
    weight: nn.Parameter
    gate_up: nn.Parameter
    down: nn.Parameter
    # For a method that packs them: an empty tensor like a plain matrix, and the tensors it holds.
    like: Tensor
    packed: list[Tensor]
    # While the node is built, such a method's way to give a model the plain matrices after all.
    unpack: Callable[["LinearBase"], None] | None = None

    def __init__(self) -> None:
        super().__init__()
        # A router is small, and a slight error in it changes which experts run.
        self.method = (unquantized if self.role == "router" else current_method())(self)
        # Its usual step is a few tokens, which is worth compiling our own GEMM kernel for.
        self.decodes = False
        # Long steps may quantize their inputs too, for the sake of faster arithmetic.
        self.quantizes_inputs = False
        # The layer that runs next, if known. In a list, so that it is not a part of this module.
        self.followed_by: list[LinearBase] = []

    def __getattr__(self, name: str) -> Any:
        if self.unpack and name in ("weight", "gate_up", "down"):
            self.unpack(self)
        return super().__getattr__(name)

    def projections(self, path: str) -> Iterator[Projection]:
        raise NotImplementedError

    def shards(self, path: str) -> Shards:
        for part in self.projections(path):
            yield from self.method.shards(self, part)

    def next_weight(self) -> Tensor | None:
        if not self.followed_by:
            return None
        [following] = self.followed_by
        return following.method.stored_weight(following)


class UnquantizedLinearMethod(LinearMethod):
    def create_weights(self, layer: LinearBase, **shapes: tuple[int, ...]) -> None:
        for name, shape in shapes.items():
            layer.register_parameter(name, nn.Parameter(torch.zeros(shape), requires_grad=False))

    def shards(self, layer: LinearBase, part: Projection) -> Shards:
        shard = None
        if part.place is not None:
            target = layer.get_parameter(part.matrix)[part.place]
            # Several experts that share one projection follow each other along its split side.
            target = target.movedim(0, part.dim) if target.ndim == 3 else target
            shard = Shard(target, part.shape, part.dim, part.start)
        yield f"{part.name}.weight", shard

    def process_weights_after_loading(self, layer: LinearBase) -> None:
        """In oneDNN's blocked layout, small CPU batches run nearly twice as fast."""
        if layer.role == "experts" or not torch.backends.mkldnn.is_available():
            return
        if (weight := layer.weight).is_cpu and weight.dtype == torch.float32:
            blocked = torch.ops.mkldnn._reorder_linear_weight(weight.to_dense(), 8)
            layer.weight = nn.Parameter(blocked, requires_grad=False)

    def apply(
        self,
        layer: LinearBase,
        x: Tensor,
        bias: Tensor | None,
        gated: bool = False,
        prefetches: bool = True,
    ) -> Tensor:
        weight = layer.weight
        if layer.decodes and x.is_cuda and kernels.gemm.suits(x, weight):
            upcoming = layer.next_weight() if prefetches else None
            return kernels.gemm.multiply(x, weight, bias, gated, upcoming)
        if weight.is_mkldnn:
            out = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        else:
            out = F.linear(x, weight, bias)
        return ops.swiglu(out) if gated else out

    def apply_experts(
        self, layer: LinearBase, x: Tensor, routes: Routes, first: int, total: int
    ) -> Tensor:
        return run_experts(x, routes, HeldExperts(layer.gate_up, layer.down, first, total))

    def stored_weight(self, layer: LinearBase) -> Tensor:
        return layer.weight

    def plain_weight(self, layer: LinearBase) -> Tensor | None:
        return layer.weight


# Gives each layer its method as it is constructed.
MethodFactory = Callable[[LinearBase], LinearMethod]


def unquantized(layer: LinearBase) -> LinearMethod:
    return UnquantizedLinearMethod()


_factory: ContextVar[MethodFactory] = ContextVar("linear_method", default=unquantized)
current_method = _factory.get


@contextlib.contextmanager
def using_method(factory: MethodFactory) -> Iterator[None]:
    restore = _factory.set(factory)
    try:
        yield
    finally:
        _factory.reset(restore)
