"""Where transformers' forward hands over to us: at RoPE, at attention and at the head."""

import functools
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Protocol

from torch import Tensor, nn
from transformers import AttentionInterface

from mstar.layers import Rotation

# transformers builds no masks for an implementation that has no mask function.
IMPLEMENTATION = "mstar"
_ROPE = "apply_rotary_pos_emb"


class Handler(Protocol):
    def rotate(self, rope: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """In place of the model's call to `rope`."""

    def attend(
        self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]
    ) -> Tensor:
        """All of the tensors are [tokens, heads, head_dim]."""


class ReachedHead(BaseException):
    """Ends a forward at the head's input, since only a few of a step's tokens need logits."""


_handler: ContextVar[Handler | None] = ContextVar("handler", default=None)


def run_to_head(model: nn.Module, handler: Handler | None, **inputs: Tensor) -> Tensor:
    """The inputs are [tokens], and run as one sequence. The model's head raises `ReachedHead`."""
    restore = _handler.set(handler)
    try:
        model(**{name: x.long()[None] for name, x in inputs.items()}, use_cache=False)
    except ReachedHead as reached:
        return reached.args[0][0]
    finally:
        _handler.reset(restore)
    raise RuntimeError("the model's forward does not use its output embeddings")


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    **options: Any,
) -> tuple[Tensor, None]:
    handler = _handler.get()
    assert handler
    q, k, v = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    return handler.attend(module, q, k, v, attention_mask, options)[None], None


AttentionInterface.register(IMPLEMENTATION, attend)


def intercept_rope(model: nn.Module) -> None:
    """RoPE is a function in the model's source file. It stays as it is outside `run_to_head`."""
    for name in {type(module).__module__ for module in model.modules()}:
        rope = getattr(sys.modules[name], _ROPE, None)
        if rope and getattr(rope, "func", None) is not _rotate:
            setattr(sys.modules[name], _ROPE, functools.partial(_rotate, rope))


def _rotate(rope: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    handler = _handler.get()
    return handler.rotate(rope, *arguments, **options) if handler else rope(*arguments, **options)


def as_rotation(cos: Tensor, sin: Tensor) -> Rotation:
    """transformers' are [1, tokens, 2 * n], with two equal halves."""
    return Rotation(*(x[0, :, : x.shape[2] // 2].contiguous() for x in (cos, sin)))
