"""Puts our layers into transformers' model, which gives it our kernels and weight formats."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from mstar.distributed.parallel import current_parallel
from mstar.graph import StartupError
from mstar.layers import Embedding, FusedLinear, mark_as_decoder
from mstar.model.transformers import layers
from mstar.model.transformers.architecture import Architecture
from mstar.model.transformers.matching import QKV
from mstar.model.transformers.skeleton import path_of


class Replacer:
    def __init__(self, model: Any, architecture: Architecture) -> None:
        self._model, self._found = model, architecture.replacements
        self._kv_heads = {call.module: call.kv_heads for call in architecture.calls}
        self._is_split = current_parallel().tensor.size > 1
        if self._is_split and architecture.tp_obstacle:
            raise StartupError(
                f"{architecture.name} cannot have tensor parallelism, as {architecture.tp_obstacle}"
            )
        # Those that the model keeps in another dtype stay as they are.
        self._linears = {
            path: style if self._is_split else None
            for path, style in self._found.linears.items()
            if self._has_usual_dtype(path)
        }

    def replace_layers(self) -> None:
        model, found = self._model, self._found
        made: dict[str, nn.Module] = dict.fromkeys(found.unused, nn.Identity())
        for path in found.qkv:
            if fused := self._fuse(path, QKV, layers.FusedLinear):
                made |= {f"{path}.{name}": layers.Part(fused, n) for n, name in enumerate(QKV)}
                made[f"{path}.qkv"] = fused
        for path, kind in found.gated_mlps.items():
            if f"{path}.down_proj" not in self._linears:
                continue
            if f"{path}.gate_up_proj" in self._linears:
                gate_up = self._take(f"{path}.gate_up_proj")
            elif not (gate_up := self._fuse(path, ("gate_proj", "up_proj"), FusedLinear)):
                continue
            made[path] = layers.GatedMLP(gate_up, self._take(f"{path}.down_proj"), kind == "gelu")
        made |= {path: self._take(path) for path in list(self._linears)}
        for path in filter(self._has_usual_dtype, found.norms):
            made[path] = layers.RMSNorm(len(model.get_submodule(path).weight), *found.norms[path])
        for path in found.experts:
            experts, width, inner = model.get_submodule(path).down_proj.shape
            made[path] = layers.Experts(width, inner, experts)
        for path, module in made.items():
            model.set_submodule(path, module)
        self._mark_in_order()

    def replace_head(self, is_tied: bool) -> layers.Head:
        model, table = self._model, None
        old = model.get_output_embeddings()
        size, width = old.weight.shape
        if is_tied:
            table = Embedding(size, width)
            model.get_input_embeddings().weight = table.weight
        head = layers.Head(size, width, table, old.bias is not None)
        model.set_submodule(path_of(model, old), head)
        return head

    def _has_usual_dtype(self, path: str) -> bool:
        return bool(self._model.get_submodule(path).weight.dtype == torch.get_default_dtype())

    def _describe(self, path: str) -> tuple[int, int, bool]:
        old = self._model.get_submodule(path)
        inputs, outputs = old.weight.shape[:: 1 if type(old) is Conv1D else -1]
        return inputs, outputs, old.bias is not None

    def _take(self, path: str) -> Any:
        return layers.Linear(*self._describe(path), self._linears.pop(path))

    def _fuse(self, parent: str, names: Sequence[str], kind: type[FusedLinear]) -> Any:
        """None if the ranks do not divide them all by their outputs, or else all stay whole."""
        paths = [f"{parent}.{name}" for name in names]
        styles = {self._linears.get(path, "kept") for path in paths}
        if styles not in ({None}, {"colwise"}):
            return None
        inputs, widths, biases = zip(*map(self._describe, paths), strict=True)
        # Ranks share a KV head if there are fewer heads than ranks.
        unit = widths[1] // self._kv_heads[parent] if parent in self._kv_heads else 1
        for path in paths:
            del self._linears[path]
        return kind(
            inputs[0],
            dict(zip(names, widths, strict=True)),
            [name for name, bias in zip(names, biases, strict=True) if bias],
            unit if styles == {"colwise"} else None,
        )

    def _mark_in_order(self) -> None:
        """Each GEMM prefetches the weights of the one that runs next."""
        ran = {path: place for place, path in enumerate(self._found.linears)}
        placed = [
            (ran[next(module.projections(path)).name], module)
            for path, module in self._model.named_modules()
            if isinstance(module, layers.Linear | FusedLinear)
        ]
        mark_as_decoder(nn.ModuleList(module for _, module in sorted(placed, key=lambda p: p[0])))
