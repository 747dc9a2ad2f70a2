"""Records what a model asks of attention, and refuses what our attention does not compute."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AttentionInterface, AttentionMaskInterface

from mstar.graph import StartupError
from mstar.layers import Rotation, ops
from mstar.model.transformers import interface
from mstar.model.transformers.architecture import AttentionCall
from mstar.model.transformers.stand_ins import gives

IMPLEMENTATION = "mstar_tracing"
# Tensors that models pass along to the interface, and that attention does not read.
_UNREAD = ("position_ids", "cache_position", "position_embeddings")
_FACTORIES = (torch.arange, torch.empty, torch.eye, torch.full, torch.ones, torch.zeros)
_FEATURES = {
    "s_aux": "attention sinks",
    "sinks": "attention sinks",
    "position_bias": "a position bias",
    "indices": "sparse attention",
    "block_indices": "sparse attention",
}


class _LastEntryRepeats(TorchFunctionMode):
    """A mask may look up which picture a token is in, in a table as short as the traced text."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__getitem__ and isinstance(args[1], tuple):
            indices = zip(args[1], args[0].shape, strict=True)
            return args[0][tuple(index.clamp(max=size - 1) for index, size in indices)]
        return function(*args, **kwargs or {})


@dataclass
class _Mask:
    """Stands in for a mask, and can tell what it would be for a sequence of any length."""

    is_visible: Callable[..., Tensor]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise StartupError("it computes attention or its mask outside the attention interface")

    def __getitem__(self, _: Any) -> Any:
        return self.sliced

    def __radd__(self, _: Any) -> Any:
        return self.added

    def find_window(self, length: int) -> int | None:
        keys, zero = torch.arange(length), torch.tensor(0)
        window = int(self.is_visible(zero, zero, keys[-1], keys).expand(length).sum())
        for query in (0, length // 3, min(window, length - 1), length - 2, length - 1):
            expected = (keys <= query) & (keys > query - window)
            if (self.is_visible(zero, zero, keys[query], keys) != expected).any():
                raise StartupError("its attention mask is neither causal nor a sliding window")
        return window if window < length else None


AttentionInterface.register(IMPLEMENTATION, interface.attend)
AttentionMaskInterface.register(IMPLEMENTATION, lambda mask_function, **_: _Mask(mask_function))


class Tracer:
    """Computes attention for one whole sequence, and notes each call."""

    def __init__(self, model: nn.Module, max_seq_len: int) -> None:
        self._paths = {module: path for path, module in model.named_modules()}
        self._max_seq_len = max_seq_len
        self._windows: dict[Any, int | None] = {}
        self._rotated: list[Tensor] = []
        self.calls: list[AttentionCall] = []
        # Per call, its queries, keys and values, and then its result.
        self.tensors: list[list[Tensor]] = []

    def rotate(self, rope: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        result, self._rotated = rope(*arguments, **options), []
        if len(arguments) == 4 and not options and isinstance(result, tuple):

            def ours() -> Tensor:
                both = torch.cat(arguments[:2], dim=1)[0].transpose(0, 1)
                return ops.rotate(both, interface.as_rotation(*arguments[2:])).transpose(0, 1)

            if result[0].ndim == 4 and gives(ours, torch.cat(result, dim=1)[0]):
                self._rotated = list(result)
        return result

    def attend(
        self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]
    ) -> Tensor:
        for name, value in options.items():
            if name not in _UNREAD and isinstance(value, Tensor):
                feature = _FEATURES.get(name, f"the argument {name!r}")
                raise StartupError(f"its attention takes {feature}, which mstar does not support")
        if q.ndim != 3 or len(q) != len(k):
            raise StartupError("its attention reads something other than the sequence's tokens")
        rotated, self._rotated = [x.data_ptr() for x in self._rotated], []
        call = AttentionCall(
            module=self._paths[module],
            heads=q.shape[1],
            kv_heads=k.shape[1],
            head_dim=max(q.shape[2], v.shape[2]),
            scale=float(options.get("scaling") or q.shape[2] ** -0.5),
            softcap=options.get("softcap"),
            window=self._find_window(mask, options),
            fuses_rope=rotated == [q.data_ptr(), k.data_ptr()],
        )
        out = _attend(call, q, k, v)
        self.calls.append(call)
        self.tensors.append([x.clone() for x in (q, k, v, out)])
        return out

    def _find_window(self, mask: Any, options: dict[str, Any]) -> int | None:
        if mask is None:
            return options.get("sliding_window")
        if not isinstance(mask, _Mask):
            raise StartupError("it builds an attention mask of its own")
        if mask.is_visible not in self._windows:
            with _LastEntryRepeats():
                self._windows[mask.is_visible] = mask.find_window(self._max_seq_len)
        return self._windows[mask.is_visible]


def _attend(call: AttentionCall, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    k, v = (x.repeat_interleave(call.heads // call.kv_heads, dim=1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * call.scale
    if call.softcap:
        scores = call.softcap * (scores / call.softcap).tanh()
    visible = torch.ones(len(q), len(q)).tril().triu(1 - (call.window or len(q)))
    return torch.einsum("hqk,khd->qhd", (scores + visible.log()).softmax(2), v).contiguous()


class LateInStep(TorchDispatchMode):
    """Counts a forward's `tokens` from `first`, as if others came before them in the step."""

    def __init__(self, tokens: int, first: int) -> None:
        super().__init__()
        self._tokens, self._first = tokens, first

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        counts = function.overloadpacket is torch.ops.aten.arange and len(result) == self._tokens
        return result + self._first if counts else result


class HostTensors(TorchFunctionMode):
    """Notes a tensor made with no device, which a GPU's step would have to copy from the host."""

    were_made = False

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.were_made |= function in _FACTORIES and (kwargs or {}).get("device") is None
        return function(*args, **kwargs or {})


class Replayer(TorchDispatchMode):
    """Answers as the tracer did, for some of its tokens, and notes what would stall a GPU."""

    def __init__(self, tracer: Tracer, tokens: Tensor) -> None:
        super().__init__()
        self._calls = tracer.calls
        self._traced = [[x[tokens] for x in tensors] for tensors in tracer.tensors]
        self._seen: list[list[Tensor]] = []
        self._rotation: Rotation | None = None
        self.synchronizes = False

    def rotate(self, rope: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if not self._calls[len(self._seen)].fuses_rope:
            return rope(*arguments, **options)
        self._rotation = interface.as_rotation(*arguments[2:])
        return arguments[:2]

    def attend(
        self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]
    ) -> Tensor:
        if rotation := self._rotation:
            q, k, self._rotation = ops.rotate(q, rotation), ops.rotate(k, rotation), None
        self._seen.append([x.clone() for x in (q, k, v)])
        return self._traced[len(self._seen) - 1][3].clone()

    def saw_the_same(self, tolerance: float) -> bool:
        return len(self._seen) == len(self._traced) and all(
            gives(actual.flatten(1).clone, expected.flatten(1), tolerance)
            for seen, traced in zip(self._seen, self._traced, strict=True)
            for actual, expected in zip(seen, traced, strict=False)
        )

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        aten = torch.ops.aten
        if function.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
            self.synchronizes |= any(x is not None and x.dtype == torch.bool for x in args[1])
        else:
            # `torch.tensor` copies from the host.
            self.synchronizes |= function.overloadpacket is aten.lift_fresh or any(
                tag in function.tags
                for tag in (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
            )
        return function(*args, **kwargs or {})
