"""Finds the layers of a loaded module that can take adapters, under the checkpoint's names."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from mstar.layers.linear import Linear, OutputHead
from mstar.layers.loading.weights import checkpoint_keys
from mstar.layers.quantization.base import LinearBase, Projection
from mstar.lora.names import Shape


class Target(NamedTuple):
    layer: nn.Module
    # This rank's part of the layer.
    shape: Shape
    parts: list[Projection]
    scale: float = 1.0


def find_targets(root: object) -> tuple[list[Target], dict[str, Shape | None]]:
    """Also gives the names of all its layers, with the whole shapes of the targets' parts."""
    targets: list[Target] = []
    names: dict[str, Shape | None] = {}
    for loaded in root.modules() if isinstance(root, nn.Module) else ():
        key_of = checkpoint_keys(loaded)
        for path, layer in loaded.named_modules() if key_of else ():
            assert key_of
            parts = [
                part._replace(name=key_of(f"{part.name}.weight").removesuffix(".weight"))
                for part in _projections(path, layer)
            ]
            names |= dict.fromkeys(part.name for part in parts)
            if shape := _own_shape(layer):
                targets.append(Target(layer, shape, parts, vars(layer).get("lora_scale", 1.0)))
    return targets, names | {part.name: part.shape for target in targets for part in target.parts}


def _own_shape(layer: nn.Module) -> Shape | None:
    """None for a layer that takes no adapters."""
    if isinstance(layer, Linear | OutputHead):
        return layer.own_shape if vars(layer).get("takes_lora", layer.role != "router") else None
    if not vars(layer).get("takes_lora"):
        return None
    rows, columns = layer.get_parameter("weight").shape
    return (rows, columns) if isinstance(layer, nn.Linear) else (columns, rows)


def _projections(path: str, layer: nn.Module) -> Iterator[Projection]:
    if isinstance(layer, OutputHead):
        yield layer.projection(path)
    elif isinstance(layer, LinearBase):
        yield from layer.projections(path)
    elif not any(True for _ in layer.children()):
        yield Projection(path, _own_shape(layer) or (0, 0))
