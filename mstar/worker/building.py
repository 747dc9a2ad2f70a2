"""Builds a node's module with the settings of its node group."""

from dataclasses import replace
from typing import Any

from torch import nn

from mstar.config.placement import Placement
from mstar.distributed.parallel import Parallel, building_for
from mstar.errors import ConfigError
from mstar.graph.nodes import Node
from mstar.layers.loading.weights import Weights
from mstar.layers.quantization.base import LinearBase, MethodFactory, unquantized, using_method
from mstar.layers.quantization.fp8_method import Fp8LinearMethod
from mstar.layers.quantization.packed_method import PackedLinearMethod

_METHODS: dict[str | None, MethodFactory] = {None: unquantized, "fp8": Fp8LinearMethod}


def build_module(
    node: Node, placement: Placement, weights: Weights, parallel: Parallel, quantizes: bool = True
) -> Any:
    quantization = placement.quantization[node.name] if quantizes else None
    method = _METHODS[quantization]
    if quantizes and not quantization and weights.scheme:
        method = PackedLinearMethod
    parallel = replace(parallel, experts=placement.experts[node.name])
    with weights.as_default(), building_for(parallel), using_method(method):
        module = node.build(weights)
    parts = module.modules() if isinstance(module, nn.Module) else ()
    layers = [layer for layer in parts if isinstance(layer, LinearBase)]
    for layer in layers:
        layer.method.process_weights_after_loading(layer)
    if quantization and not any(layer.method.is_quantized for layer in layers):
        raise ConfigError(
            f"node {node.name!r} has no matrix that 'quantization: {quantization}' can quantize, "
            "which on a GPU takes bfloat16; move the node to a group without it"
        )
    return module
