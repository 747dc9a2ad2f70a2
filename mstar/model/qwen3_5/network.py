"""The decoder: layers of Gated DeltaNet, with gated attention in every few."""

import torch
from torch import Tensor, nn

from mstar.layers import (
    Batch,
    Embedding,
    FusedLinear,
    GemmaRMSNorm,
    Linear,
    OutputHead,
    Rotary,
    Rotation,
    Weights,
    mark_as_decoder,
)
from mstar.model.common.decoder.network import GatedMLP, tied_as_stored
from mstar.model.qwen3_5.config import TextConfig
from mstar.model.qwen3_5.delta import GatedDeltaNet

PREFIX = "model.language_model."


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


class HybridDecoder(nn.Module):
    def __init__(self, config: TextConfig) -> None:
        super().__init__()
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(HybridLayer(config, n) for n in range(config.num_hidden_layers))
        mark_as_decoder(self.layers)
        self.norm = GemmaRMSNorm(config.hidden_size, config.rms_norm_eps)
        tied_to = self.embed_tokens if config.tie_word_embeddings else None
        self.lm_head = OutputHead(config.vocab_size, config.hidden_size, tied_to)
        self.rotary = Rotary(config.head_size, config.rope)

    def forward(self, batch: Batch) -> Tensor:
        x, residual = batch.splice(self.embed_tokens(batch.tokens)), None
        rotation = self.rotary(batch.attention("attn").positions)
        for layer in self.layers:
            x, residual = layer(x, residual, batch, rotation)
        return self.norm(x, residual)[0]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head(hidden)


def load_hybrid(config: TextConfig, weights: Weights) -> HybridDecoder:
    # `mtp` is a draft head for speculative decoding.
    ignore = ("model.visual.", "mtp.")
    names = {"^": PREFIX, f"^{PREFIX}lm_head": "lm_head"}
    return weights.load(HybridDecoder(tied_as_stored(config, weights, PREFIX)), names, ignore)
