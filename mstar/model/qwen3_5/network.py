"""The decoder: layers of Gated DeltaNet, with gated attention in every few."""

from typing import Any

from torch import Tensor, nn

from mstar.layers import Batch, GemmaRMSNorm, Rotation, Weights, mixes_adapters
from mstar.model.common.decoder.network import SelfAttention
from mstar.model.common.moe.network import SparseDecoder
from mstar.model.common.qwen_vision.loading import load_decoder
from mstar.model.qwen3_5.config import TextConfig
from mstar.model.qwen3_5.delta import GatedDeltaNet


class GatedAttention(SelfAttention):
    """`layer` counts only the layers of this kind."""

    def forward(self, x: Tensor, batch: Any, rotation: Rotation) -> Tensor:
        both, k, v = self.qkv.heads(x, self.head_dim)
        q, gates = both[:, 0::2], both[:, 1::2]
        out = batch.attention("attn")(self.layer, q, k, v, rotation, self.head_norms)
        return self.o_proj(out * gates.sigmoid().flatten(1))


class HybridDecoder(SparseDecoder):
    norm_type = GemmaRMSNorm

    def build_attention(self, config: TextConfig, layer: int) -> nn.Module:
        kind = config.layer_types[layer]
        among_kind = config.layer_types[:layer].count(kind)
        if kind == "linear_attention":
            return GatedDeltaNet(config, among_kind)
        return GatedAttention(config, among_kind, self.norm_type, gated=True)

    @mixes_adapters
    def forward(self, batch: Batch) -> Tensor:
        x, attention = batch.splice(self.embed_tokens(batch.tokens)), batch.attention("attn")
        self.expert_layers.before_forward(attention)
        return self.run_layers(x, batch, self.rotary(attention.positions))


def load_hybrid(config: TextConfig, weights: Weights) -> HybridDecoder:
    linear = [n for n, kind in enumerate(config.layer_types) if kind == "linear_attention"]
    names = {f"layers.{n}.self_attn.": f"layers.{n}.linear_attn." for n in linear}
    return load_decoder(HybridDecoder, config, weights, names)
