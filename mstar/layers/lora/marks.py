"""What a module can tell the engine about LoRA. One that says nothing is batched by adapter."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

F = TypeVar("F", bound=Callable[..., Any])


def mixes_adapters(method: F) -> F:
    """Lets requests with different adapters share this method's steps. An override loses the mark.

    It promises how the input of every linear layer is laid out. In a tensor walk, each row has an
    equal share of it, in the order of the rows. In an autoregressive `forward`, it is the step's
    tokens, and in the methods that sample, the rows. Those two may also be several such runs, one
    after another.
    """
    vars(method)["mixes_adapters"] = True
    return method


def is_mixing(function: object) -> bool:
    method = function.forward if isinstance(function, nn.Module) else function
    return getattr(method, "mixes_adapters", False)


def allow_lora(*layers: nn.Module, scale: float = 1.0) -> None:
    """For an embedding or an `nn.Linear` whose weight is used only by calling the layer.

    `scale` is what the layer multiplies its output by.
    """
    for layer in layers:
        vars(layer).update(takes_lora=True, lora_scale=scale)


def refuse_lora(*modules: nn.Module) -> None:
    """For layers whose weights are changed or used as they load, or read by other code."""
    for module in modules:
        for layer in module.modules():
            vars(layer)["takes_lora"] = False
