"""The decoder: layers of Gated DeltaNet, with gated attention in every few."""

import torch
from torch import Tensor, nn

from mstar.layers import (
    Batch,
    FusedLinear,
    GemmaRMSNorm,
    Linear,
    Rotation,
    Weights,
)
from mstar.model.common.decoder.network import Decoder, GatedMLP
from mstar.model.common.qwen_vision.config import Preprocessing, VisionConfig
from mstar.model.common.qwen_vision.network import VisionTower
from mstar.model.qwen3_5.config import TextConfig
from mstar.model.qwen3_5.delta import GatedDeltaNet

_TEXT, _VISION = "model.language_model.", "model.visual."
_MERGER_NAMES = {".wide.": ".linear_fc1.", ".out.": ".linear_fc2."}


class GatedAttention(nn.Module):
    """`layer` counts only the layers of this kind."""

    def __init__(self, config: TextConfig, layer: int) -> None:
        super().__init__()
        self._layer, self._heads = layer, config.num_attention_heads
        self._head_dim = config.head_size
        queries, keys = self._heads * self._head_dim, config.kv_heads * self._head_dim
        parts = {"q_proj": 2 * queries, "k_proj": keys, "v_proj": keys}
        self.qkv = FusedLinear(config.hidden_size, parts, config.attention_bias)
        self.o_proj = Linear(queries, config.hidden_size, config.attention_bias)
        self.q_norm = GemmaRMSNorm(self._head_dim, config.rms_norm_eps)
        self.k_norm = GemmaRMSNorm(self._head_dim, config.rms_norm_eps)

    def after_load(self) -> None:
        """Put all queries before all gates. A checkpoint has each head's two side by side."""
        for tensor in (self.qkv.weight, self.qkv.bias):
            if tensor is not None:
                rows = tensor[: 2 * self._heads * self._head_dim]
                pairs = rows.unflatten(0, (self._heads, 2, -1))
                rows.copy_(torch.cat(pairs.unbind(1)).view_as(rows))

    def forward(self, x: Tensor, batch: Batch, rotation: Rotation) -> Tensor:
        both, k, v = self.qkv.heads(x, self._head_dim)
        q, gates = both.chunk(2, dim=1)
        out = batch.attention("attn")(self._layer, q, k, v, rotation, (self.q_norm, self.k_norm))
        return self.o_proj(out * gates.flatten(1).sigmoid())


class HybridLayer(nn.Module):
    def __init__(self, config: TextConfig, layer: int) -> None:
        super().__init__()
        kind = config.layer_types[layer]
        among_kind = config.layer_types[:layer].count(kind)
        self._is_linear = kind == "linear_attention"
        self.input_layernorm = GemmaRMSNorm(config.hidden_size, config.rms_norm_eps)
        if self._is_linear:
            self.linear_attn = GatedDeltaNet(config, among_kind)
        else:
            self.self_attn = GatedAttention(config, among_kind)
        self.post_attention_layernorm = GemmaRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = GatedMLP(config)

    def forward(
        self, x: Tensor, residual: Tensor | None, batch: Batch, rotation: Rotation
    ) -> tuple[Tensor, Tensor]:
        x, residual = self.input_layernorm(x, residual)
        if self._is_linear:
            x = self.linear_attn(x, batch.recurrence("recurrent_state"))
        else:
            x = self.self_attn(x, batch, rotation)
        x, residual = self.post_attention_layernorm(x, residual)
        return self.mlp(x), residual


class HybridDecoder(Decoder):
    norm_type = GemmaRMSNorm

    def build_layer(self, config: TextConfig, layer: int) -> nn.Module:
        return HybridLayer(config, layer)

    def forward(self, batch: Batch) -> Tensor:
        x = batch.splice(self.embed_tokens(batch.tokens))
        return self.run_layers(x, batch, self.rotary(batch.attention("attn").positions))


def load_hybrid(config: TextConfig, weights: Weights) -> HybridDecoder:
    # `mtp` is a draft head for speculative decoding.
    return HybridDecoder.load(config, weights, _TEXT, ignore=(_VISION, "mtp."))


def load_tower(config: VisionConfig, preprocessing: Preprocessing, weights: Weights) -> VisionTower:
    others = (_TEXT, "lm_head.", "mtp.")
    return VisionTower(config, preprocessing).load(weights, _VISION, _MERGER_NAMES, others)
