"""Our layers, with the signatures of the modules that they replace."""

from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from mstar import layers
from mstar.distributed.parallel import current_parallel
from mstar.layers import ops
from mstar.layers.loading.shard import Shard, Shards
from mstar.layers.moe.ops import Routes
from mstar.layers.quantization.base import Projection
from mstar.model.transformers.interface import ReachedHead


class Linear(layers.Linear):
    """`style` is from transformers' plan for tensor parallelism."""

    def __init__(self, inputs: int, outputs: int, bias: bool, style: str | None) -> None:
        split: Any = style and ("outputs" if style.startswith("colwise") else "inputs")
        super().__init__(inputs, outputs, bias, split)
        self._dtype, self._group, self._style = (
            torch.get_default_dtype(),
            current_parallel().tensor,
            style,
        )

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).to(self._dtype)
        if self._style == "rowwise_split_input":
            rows = rows.chunk(self._group.size, dim=1)[self._group.rank].contiguous()
        out = super().forward(rows)
        if self._style == "colwise_gather_output":
            out = self._group.gather(out, dim=1)
        return out.unflatten(0, x.shape[:-1])


class FusedLinear(layers.FusedLinear):
    """Its `Part`s take the places of the projections. The first one computes them all."""

    def part(self, index: int, x: Tensor) -> Tensor:
        if not index:
            out = self.method.apply(self, x.flatten(0, -2), self.bias, prefetches=False)
            parts = out.unflatten(0, x.shape[:-1]).split_with_sizes(self._widths, dim=-1)
            self._pending = dict(enumerate(parts))
        return self._pending.pop(index)


class Part(nn.Module):
    def __init__(self, fused: FusedLinear, index: int) -> None:
        super().__init__()
        self._compute, self._index, self._dtype = fused.part, index, torch.get_default_dtype()

    def forward(self, x: Tensor) -> Tensor:
        return self._compute(self._index, x.to(self._dtype))


class GatedMLP(nn.Module):
    def __init__(self, gate_up: layers.Linear, down: layers.Linear, gelu: bool) -> None:
        super().__init__()
        self.gate_up_proj, self.down_proj = gate_up, down
        gate_up.quantizes_inputs = down.quantizes_inputs = True
        self._gelu, self._dtype = gelu, torch.get_default_dtype()
        self._is_one_kernel = not gelu and getattr(gate_up, "_style", None) is None

    def forward(self, x: Tensor) -> Tensor:
        rows, gate_up = x.flatten(0, -2).to(self._dtype), self.gate_up_proj
        if self._is_one_kernel:
            inner = gate_up.method.apply(gate_up, rows, gate_up.bias, gated=True)
        else:
            inner = ops.swiglu(gate_up(rows), self._gelu)
        return self.down_proj(inner).unflatten(0, x.shape[:-1])


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float, adds_one: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width), requires_grad=False)
        self._eps, self._adds_one = eps, adds_one

    def after_load(self) -> None:
        if self._adds_one:
            layers.GemmaRMSNorm.after_load(self)  # type: ignore[arg-type]

    def forward(self, x: Tensor) -> Tensor:
        # Heads come as [1, heads, tokens, head_dim], and attention wants them by token.
        if by_head := x.ndim == 4 and x.stride(1) < x.stride(2):
            x = x.transpose(1, 2)
        out = ops.add_rms_norm(x.flatten(0, -2), None, self.weight, self._eps)[0].view(x.shape)
        return out.transpose(1, 2) if by_head else out


class Experts(layers.MixtureOfExperts):
    """The model's own router chooses among them."""

    def __init__(self, width: int, inner: int, experts: int) -> None:
        super().__init__(width, inner, experts, top_k=1)
        del self.gate
        self._dtype = torch.get_default_dtype()

    def projections(self, path: str) -> Iterator[Projection]:
        return super().projections(path.removesuffix(".experts"))

    def forward(  # type: ignore[override]
        self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor:
        routes = Routes(top_k_index.int().contiguous(), top_k_weights.float().contiguous())
        x = hidden_states.to(self._dtype).contiguous()
        return self._group.all_reduce(self.method.apply_experts(self, x, routes, 0, self._experts))


class Head(layers.OutputHead):
    def __init__(self, size: int, width: int, tied_to: layers.Embedding | None, bias: bool) -> None:
        super().__init__(size, width, tied_to)
        self.bias = nn.Parameter(torch.zeros(size), requires_grad=False) if bias else None

    def shards(self, path: str) -> Shards:
        yield from super().shards(path)
        if self.bias is not None:
            yield f"{path}.bias", Shard(self.bias, tuple(self.bias.shape))

    def forward(self, hidden: Tensor) -> NoReturn:
        raise ReachedHead(hidden)

    def project(self, hidden: Tensor) -> Tensor:
        logits = super().forward(hidden)
        return logits if self.bias is None else logits + self.bias
