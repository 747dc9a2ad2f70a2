"""Finds the modules that compute exactly what one of our layers does.

A name only makes a module a candidate. It must also give our layer's result, on small and on large
inputs, since a clamp or an epsilon shows only on those.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mstar.layers import ops
from mstar.model.transformers.architecture import Replacements
from mstar.model.transformers.stand_ins import are_plain_experts, gives, linear_shape

QKV = ("q_proj", "k_proj", "v_proj")
_MAGNITUDES = (1e-3, 1, 1e3)
# A router is small, and a slight error in it changes which experts run.
_ROUTER = re.compile(r"\.(gate|router|shared_expert_gate)(\.|$)")
_LINEAR_STYLES = ("colwise", "colwise_gather_output", "rowwise", "rowwise_split_input")
# Modules with these styles stay whole on every rank.
_WHOLE_STYLES = ("replicate", "embedding_", "mla_kv_a_proj")


class _WatchedParameters(dict[str, Any]):
    were_read = False

    def __getitem__(self, name: str) -> Any:
        self.were_read = True
        return super().__getitem__(name)


class CallLog(defaultdict[nn.Module, list[Tensor | None]]):
    """Per module, the input of each call, or None for a call that has more than one."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(list)
        for module in filter(linear_shape, model.modules()):
            module._parameters = _WatchedParameters(module._parameters)
        self._hooks = [
            module.register_forward_pre_hook(self._note, with_kwargs=True)
            for module in model.modules()
        ]

    def _note(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        is_plain = len(args) == 1 and not kwargs and isinstance(args[0], Tensor)
        self[module].append(args[0] if is_plain else None)

    def stop(self) -> None:
        for hook in self._hooks:
            hook.remove()
        # Our layers may hold no `weight` for a parent to read.
        self.inspected = {m for m in self if getattr(m._parameters, "were_read", False)}

    def only_input(self, module: nn.Module | None) -> Tensor | None:
        calls = self.get(module, []) if module is not None else []
        return calls[0] if len(calls) == 1 else None


def find_replacements(model: Any, log: CallLog, tokens: int, attention: str) -> Replacements:
    """`log` is of a forward of that many tokens. `attention` is any attention module's path."""
    found, plan = Replacements({}, [], {}, {}, [], []), _styles(model)
    found.unused = list(_unused(model, "", log, attention))
    paths = {module: path for path, module in model.named_modules()}
    modules = {paths[module]: module for module in log}
    kept = {*log.inspected, model.get_output_embeddings()}
    for path, module in modules.items():
        x, shape = log.only_input(module), linear_shape(module)
        if are_plain_experts(module):
            found.experts.append(path)
        elif x is None or module in kept or _ROUTER.search(path):
            continue
        elif shape and x.numel() == tokens * shape[0]:
            found.linears[path] = plan.get(path)
        elif norm := _as_rms_norm(module, x):
            found.norms[path] = norm
    for path, module in modules.items():
        children = dict(module.named_children())
        own = {name for name in children if f"{path}.{name}" in found.linears}
        if own >= set(QKV) and len({id(log.only_input(children[name])) for name in QKV}) == 1:
            first = next(name for name in found.linears if name in [f"{path}.{n}" for n in QKV])
            found.qkv += [path] * first.endswith(QKV[0])
        if (x := log.only_input(module)) is not None and (kind := _as_gated_mlp(module, own, x)):
            found.gated_mlps[path] = kind
    return found


def find_tp_obstacle(model: Any, found: Replacements) -> str | None:
    styles = {
        path: style
        for path, style in _styles(model).items()
        if not f"{path}.".startswith(tuple(f"{p}." for p in (*found.unused, *found.experts)))
        and model.get_submodule(path) is not model.get_output_embeddings()
    }
    for path, style in styles.items():
        if path not in found.linears or style not in _LINEAR_STYLES:
            return f"mstar cannot split {path} as {style!r}, which transformers' plan asks for"
    for parent in found.qkv:
        for name, parameter in model.get_submodule(parent).named_parameters(parent):
            is_split = styles.get(f"{parent}.q_proj") == "colwise"
            if is_split and parameter.ndim > 1 and "norm" in name.removeprefix(parent):
                return f"transformers' plan does not split {name}, which has a row for each head"
    return None if styles else "transformers has no plan for splitting it (base_model_tp_plan)"


def _styles(model: Any) -> dict[str, str]:
    plan = {k: v for k, v in (model._tp_plan or {}).items() if not v.startswith(_WHOLE_STYLES)}
    patterns = {path: re.sub(r"\.\d+(?=\.|$)", ".*", path) for path, _ in model.named_modules()}
    return {path: plan[pattern] for path, pattern in patterns.items() if pattern in plan}


def _unused(module: Any, prefix: str, log: CallLog, attention: str) -> Iterator[str]:
    """Those beside the decoder that never ran. Within it, that may depend on the tokens."""
    for name, child in module.named_children():
        path = prefix + name
        if not any(part in log for part in child.modules()):
            yield from [path] * any(True for _ in child.parameters())
        elif hasattr(child, "config") and attention.startswith(f"{path}."):
            is_wrapper = child.config.get_text_config() is not child.config
            yield from _unused(child, f"{path}.", log, attention) if is_wrapper else ()


def _probes(like: Tensor) -> list[Tensor]:
    x = torch.randn(like.shape, generator=torch.Generator().manual_seed(0))
    return [x * magnitude for magnitude in _MAGNITUDES]


def _as_rms_norm(module: Any, like: Tensor) -> tuple[float, bool] | None:
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    shapes = {name: tensor.shape for name, tensor in module.state_dict().items()}
    if not isinstance(eps, float) or shapes != {"weight": like.shape[-1:]}:
        return None
    for adds_one in (False, True):
        weight = module.weight + adds_one
        if all(
            gives(functools.partial(module, x), F.rms_norm(x, weight.shape, weight, eps))
            for x in _probes(like)
        ):
            return eps, adds_one
    return None


def _as_gated_mlp(module: Any, linears: set[str], like: Tensor) -> Literal["silu", "gelu"] | None:
    inputs = sorted(linears - {"down_proj"})
    if inputs not in (["gate_proj", "up_proj"], ["gate_up_proj"]) or "down_proj" not in linears:
        return None
    if {name.partition(".")[0] for name in module.state_dict()} != linears:
        return None

    def ours(x: Tensor, gelu: bool) -> Tensor:
        both = torch.cat([getattr(module, name)(x) for name in inputs], dim=-1)
        return module.down_proj(ops.swiglu(both, gelu))

    for gelu in (False, True):
        if all(gives(functools.partial(module, x), ours(x, gelu)) for x in _probes(like)):
            return "gelu" if gelu else "silu"
    return None
