"""Builds a node's module with the settings of its node group."""

from dataclasses import replace
from typing import Any

from mstar.config.placement import Placement
from mstar.distributed.parallel import Parallel, building_for
from mstar.errors import ConfigError
from mstar.graph.nodes import Node
from mstar.layers.loading.weights import Weights
from mstar.layers.quantization.fp8 import quantize_layers


def build_module(
    node: Node, placement: Placement, weights: Weights, parallel: Parallel, rounding: bool = True
) -> Any:
    fp8 = rounding and placement.quantization[node.name] == "fp8"
    parallel = replace(parallel, experts=placement.experts[node.name], fp8=fp8)
    with weights.as_default(), building_for(parallel):
        module = node.build(weights)
    if fp8 and not quantize_layers(module):
        raise ConfigError(
            f"node {node.name!r} has no matrix that 'quantization: fp8' can round, which on a GPU "
            "takes bfloat16; move the node to a group without it"
        )
    return module
