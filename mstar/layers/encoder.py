"""The pre-norm transformer layer that vision and audio encoders share."""

from collections.abc import Collection, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mstar.errors import StartupError
from mstar.layers.attention.base import RaggedAttention
from mstar.layers.linear import FusedLinear, Linear
from mstar.layers.ops import add_layer_norm

_GELU_FORMS = {"gelu": "none", "gelu_pytorch_tanh": "tanh", "gelu_new": "tanh"}


class FeedForward(nn.Module):
    def __init__(self, width: int, inner_width: int, activation: str) -> None:
        super().__init__()
        if activation not in _GELU_FORMS:
            raise StartupError(f"the activation {activation!r} is not supported")
        self._approximate = _GELU_FORMS[activation]
        self.fc1 = Linear(width, inner_width, bias=True, split="outputs")
        self.fc2 = Linear(inner_width, width, bias=True, split="inputs")

    def forward(self, x: Tensor) -> Tensor:
        suits = x.is_cuda and x.dtype == torch.bfloat16 and x.ndim == 2
        weight = self.fc1.method.plain_weight(self.fc1) if suits else None
        if weight is not None and self.fc1.bias is not None:
            # cuBLAS applies GELU as it writes its output. It has only the tanh form, which is
            # within 5e-4 of the exact one: less than bfloat16 rounds most activations by.
            x = torch._addmm_activation(self.fc1.bias, x, weight.T, use_gelu=True)
        else:
            x = F.gelu(self.fc1(x), approximate=self._approximate)
        return self.fc2(x)


class EncoderLayer(nn.Module):
    """Its weights are named as in CLIP and SigLIP checkpoints."""

    def __init__(
        self,
        width: int,
        heads: int,
        inner_width: int,
        activation: str,
        eps: float = 1e-5,
        qkv_bias: bool | Collection[str] = True,
    ) -> None:
        super().__init__()
        self._head_dim = width // heads
        self.layer_norm1 = nn.LayerNorm(width, eps)
        parts = dict.fromkeys(("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), width)
        self.qkv = FusedLinear(width, parts, qkv_bias, self._head_dim)
        self.self_attn = nn.ModuleDict(
            {"out_proj": Linear(width, width, bias=True, split="inputs")}
        )
        self.layer_norm2 = nn.LayerNorm(width, eps)
        self.mlp = FeedForward(width, inner_width, activation)

    def forward(
        self, x: Tensor, residual: Tensor | None, attention: RaggedAttention
    ) -> tuple[Tensor, Tensor]:
        """Takes and gives two terms whose sum is the state, so that a norm can do the adding."""
        x, residual = add_layer_norm(x, residual, self.layer_norm1)
        x = self.self_attn["out_proj"](attention(*self.qkv.heads(x, self._head_dim)))
        x, residual = add_layer_norm(x, residual, self.layer_norm2)
        return self.mlp(x), residual


def encode(
    x: Tensor, layers: Iterable[nn.Module], norm: nn.LayerNorm, attention: RaggedAttention
) -> Tensor:
    """[tokens, width] through `EncoderLayer`s and the norm after them."""
    residual = None
    for layer in layers:
        x, residual = layer(x, residual, attention)
    return add_layer_norm(x, residual, norm)[0]
