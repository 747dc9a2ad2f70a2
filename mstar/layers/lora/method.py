"""Adds each token's adapter to a layer's output: Triton on a GPU, plain PyTorch elsewhere."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from mstar.layers import kernels, ops
from mstar.layers.lora.mapping import MOST_CHUNKS, LayerSlots, LoRAMapping, current_mapping
from mstar.layers.moe.ops import Routes
from mstar.layers.quantization.base import LinearBase, LinearMethod, Projection


class LoRALinearMethod(LinearMethod):
    """Goes around the method of a layer that has loaded, whatever its format.

    Under tensor parallelism A or B is divided as the layer is, so it needs no collective.
    """

    def __init__(self, base: LinearMethod) -> None:
        self._base, self.is_quantized = base, base.is_quantized

    def create_weights(self, layer: LinearBase, **shapes: tuple[int, ...]) -> None:
        self._base.create_weights(layer, **shapes)

    def shards(self, layer: LinearBase, part: Projection) -> Iterator[Any]:
        return self._base.shards(layer, part)

    def process_weights_after_loading(self, layer: LinearBase) -> None:
        self._base.process_weights_after_loading(layer)

    def apply(
        self,
        layer: LinearBase,
        x: Tensor,
        bias: Tensor | None,
        gated: bool = False,
        prefetches: bool = True,
    ) -> Tensor:
        if not (mapping := current_mapping()):
            return self._base.apply(layer, x, bias, gated, prefetches)
        out = self._base.apply(layer, x, bias, False, prefetches)
        return add_adapters(out, x, mapping.layers[layer], mapping, gated)

    def apply_experts(
        self, layer: LinearBase, x: Tensor, routes: Routes, first: int, total: int
    ) -> Tensor:
        return self._base.apply_experts(layer, x, routes, first, total)

    def stored_weight(self, layer: LinearBase) -> Tensor:
        return self._base.stored_weight(layer)

    def plain_weight(self, layer: LinearBase) -> Tensor | None:
        return None if current_mapping() else self._base.plain_weight(layer)


def attach(layer: nn.Module) -> None:
    """Nodes may share a layer, so this can be called twice."""
    if not isinstance(layer, LinearBase):
        if _after_forward not in layer._forward_hooks.values():
            layer.register_forward_hook(_after_forward)
    elif not isinstance(layer.method, LoRALinearMethod):
        layer.method = LoRALinearMethod(layer.method)


def _after_forward(layer: nn.Module, inputs: tuple[Tensor], out: Tensor) -> Tensor:
    mapping = current_mapping()
    return add_adapters(out, *inputs, mapping.layers[layer], mapping) if mapping else out


def add_adapters(
    out: Tensor, x: Tensor, slots: LayerSlots, mapping: LoRAMapping, gated: bool = False
) -> Tensor:
    """May overwrite `out`. An embedding's `x` is its token ids. `gated` adds a SwiGLU."""
    if not out.numel():
        return out.chunk(1 + gated, dim=-1)[0]
    flat = out.contiguous().view(-1, out.shape[-1])
    x = x.reshape(len(flat), -1)
    is_fused = out.is_cuda and gated and slots.bounds[1:] == (flat.shape[1] / 2, flat.shape[1])
    if out.is_cuda:
        shrunk = kernels.lora.shrink(x.contiguous(), slots, mapping)
        flat = kernels.lora.expand(flat, shrunk, slots, mapping, is_fused)
    else:
        flat = add_on_host(flat, x, slots, mapping)
    out = flat.view(*out.shape[:-1], -1)
    return ops.swiglu(out) if gated and not is_fused else out


def add_on_host(out: Tensor, x: Tensor, slots: LayerSlots, mapping: LoRAMapping) -> Tensor:
    entries, length = mapping.entries.numpy(), mapping.run_length(len(x))
    if mapping.members is None:
        by_token = entries.repeat(length)
    else:
        members = mapping.members.numpy()
        in_order = members.argsort(axis=None)[-length:] // members.shape[1]
        by_token = entries[in_order][None].repeat(len(x) // length, axis=0).ravel()
    for entry in set(entries[entries > 0].tolist()):
        tokens = torch.from_numpy((by_token == entry).nonzero()[0])
        first, chunks = divmod(entry, MOST_CHUNKS)
        a, b = slots.a[first : first + chunks].transpose(0, 1), slots.b[first : first + chunks]
        own, a, b = x[tokens], a.flatten(0, 2), b.flatten(0, 1)
        shrunk = own.to(a.dtype) @ a.T if x.is_floating_point() else a.T[own[:, 0]]
        parts = zip(shrunk.split(len(b), dim=1), itertools.pairwise(slots.bounds), strict=True)
        added = torch.cat([part @ b[:, start:end] for part, (start, end) in parts], dim=1)
        out.index_add_(0, tokens, added.to(out.dtype))
    return out
