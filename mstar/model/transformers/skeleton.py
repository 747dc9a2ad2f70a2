"""Builds transformers' model for a checkpoint, with no memory behind its parameters."""

from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.models.auto import modeling_auto

from mstar.graph import Checkpoint, StartupError

# No buffer has this many elements, and a layer's experts may not fit in memory even briefly.
_HUGE = 1 << 28


_is_building = ContextVar("skeleton", default=False)


def _register_on_meta(_: nn.Module, __: str, parameter: nn.Parameter) -> Any:
    if _is_building.get() and not parameter.is_meta:
        return nn.Parameter(parameter.to("meta"), requires_grad=False)
    return None


# The hook is the whole process's, so removing it could disturb a build in another thread.
nn.modules.module.register_module_parameter_registration_hook(_register_on_meta)


class _HugeTensorsOnMeta(TorchFunctionMode):
    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.empty, torch.zeros):
            shaped = function(*args, **(kwargs or {}) | {"device": "meta"})
            if shaped.numel() >= _HUGE:
                return shaped
        return function(*args, **kwargs or {})


def build_skeleton(folder: Path, trusts_code: bool, dtype: torch.dtype) -> Any:
    """Buffers, such as RoPE's frequencies, are real and on the default device."""
    stated = Checkpoint(folder).read("config.json", dict)
    if stated.get("is_encoder_decoder"):
        raise StartupError("it is an encoder-decoder, and only decoders are supported")
    auto = _auto_class(stated, trusts_code)
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trusts_code)
    # Our layers load quantized weights themselves.
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    restore = _is_building.set(True)
    try:
        with _HugeTensorsOnMeta():
            model = auto.from_config(
                config, dtype=dtype, attn_implementation="eager", trust_remote_code=trusts_code
            )
    finally:
        _is_building.reset(restore)
    for part in _configs(model):
        part._experts_implementation = "eager"
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel):
            # It would wait for the device, to look for padding that no step has.
            vars(module)["warn_if_padding_and_no_attention_mask"] = lambda *_: None
    return model.eval()


def _auto_class(stated: dict[str, Any], trusts_code: bool) -> Any:
    model_type, has_code = (
        stated.get("model_type"),
        "AutoModelForCausalLM" in stated.get("auto_map", ()),
    )
    # A wrapper's causal class may be its text model alone, with other names for the weights.
    wrapper = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(model_type or "")
    is_causal = model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if has_code and trusts_code:
        return transformers.AutoModelForCausalLM
    if wrapper and (not is_causal or wrapper in (stated.get("architectures") or ())):
        return transformers.AutoModelForImageTextToText
    if is_causal:
        return transformers.AutoModelForCausalLM
    if has_code:
        raise StartupError(
            "it needs the Python code in the checkpoint; if you trust that code, pass "
            "--trust-remote-code or set 'trust_remote_code: true'"
        )
    raise StartupError(
        f"no family serves it, and transformers {transformers.__version__} has no causal "
        "language model of that type"
    )


def has_built_in_twin(folder: Path) -> bool:
    """Whether the checkpoint's own class has the name of transformers' for its model type."""
    stated = Checkpoint(folder).read("config.json", dict)
    own = stated.get("auto_map", {}).get("AutoModelForCausalLM", "").rpartition(".")[2]
    return bool(own == modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(stated["model_type"]))


def use_attention(model: nn.Module, implementation: str) -> None:
    for config in _configs(model):
        config._attn_implementation = implementation


def _configs(model: nn.Module) -> list[Any]:
    found = (getattr(module, "config", None) for module in model.modules())
    return list({id(c): c for c in found if isinstance(c, transformers.PreTrainedConfig)}.values())


def materialize(model: nn.Module, make: Callable[[str, Tensor], Tensor]) -> None:
    """Replaces each parameter that has no memory. Those that were one stay one."""
    made: dict[Tensor, nn.Parameter] = {}
    for path, module in model.named_modules():
        for name, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if old.is_meta:
                if old not in made:
                    made[old] = nn.Parameter(make(f"{path}.{name}", old), requires_grad=False)
                setattr(module, name, made[old])


def path_of(model: nn.Module, module: nn.Module) -> str:
    return next(path for path, other in model.named_modules() if other is module)
