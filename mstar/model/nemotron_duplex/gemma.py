"""Gemma's layers, with a norm on either side of each branch."""

from typing import Any

from torch import Tensor, nn

from mstar.layers import FusedLinear, GemmaRMSNorm, Linear, ops
from mstar.model.nemotron_duplex.config import GemmaConfig


class MLP(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.gate_up = FusedLinear(width, {"gate_proj": inner, "up_proj": inner})
        self.down_proj = Linear(inner, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(ops.geglu(self.gate_up(x)))


class Projections(nn.Module):
    """Those of an attention, for a subclass to attend with."""

    def __init__(self, config: GemmaConfig) -> None:
        super().__init__()
        self.config, shared = config, config.num_key_value_heads
        self.head_counts = [config.num_attention_heads, shared, shared]
        queries, keys, _ = (count * config.head_dim for count in self.head_counts)
        parts = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        self.qkv = FusedLinear(config.hidden_size, parts)
        self.o_proj = Linear(queries, config.hidden_size)


class Layer(nn.Module):
    def __init__(self, attention: Projections) -> None:
        super().__init__()
        width, eps = attention.config.hidden_size, attention.config.rms_norm_eps
        self.input_layernorm = GemmaRMSNorm(width, eps)
        self.post_attention_layernorm = GemmaRMSNorm(width, eps)
        self.self_attn = attention
        self.pre_feedforward_layernorm = GemmaRMSNorm(width, eps)
        self.mlp = MLP(width, attention.config.intermediate_size)
        self.post_feedforward_layernorm = GemmaRMSNorm(width, eps)

    def forward(self, x: Tensor, residual: Tensor | None, *context: Any) -> tuple[Tensor, Tensor]:
        x, residual = self.input_layernorm(x, residual)
        x, _ = self.post_attention_layernorm(self.self_attn(x, *context))
        x, residual = self.pre_feedforward_layernorm(x, residual)
        return self.post_feedforward_layernorm(self.mlp(x))[0], residual


class Stack(nn.Module):
    def __init__(self, attentions: list[Projections]) -> None:
        super().__init__()
        config = attentions[0].config
        self.layers = nn.ModuleList(map(Layer, attentions))
        self.norm = GemmaRMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, x: Tensor, *context: Any) -> Tensor:
        """`x` is [tokens, width]. Each attention gets `context` after it."""
        residual = None
        for layer in self.layers:
            x, residual = layer(x, residual, *context)
        return self.norm(x, residual)[0]
