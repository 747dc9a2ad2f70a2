"""The decoder: layers of Gated DeltaNet, with gated attention in every few."""

from typing import Any

import torch
from torch import Tensor, nn

from mstar.layers import Batch, GemmaRMSNorm, Rotation, Weights
from mstar.model.common.decoder.network import Decoder, SelfAttention
from mstar.model.common.qwen_vision.config import Preprocessing, VisionConfig
from mstar.model.common.qwen_vision.network import VisionTower
from mstar.model.qwen3_5.config import TextConfig
from mstar.model.qwen3_5.delta import GatedDeltaNet

_TEXT, _VISION = "model.language_model.", "model.visual."
_MERGER_NAMES = {".wide.": ".linear_fc1.", ".out.": ".linear_fc2."}


class GatedAttention(SelfAttention):
    """`layer` counts only the layers of this kind."""

    def after_load(self) -> None:
        """Put all queries before all gates. A checkpoint has each head's two side by side."""
        for tensor in (self.qkv.weight, self.qkv.bias):
            if tensor is not None:
                rows = tensor[: 2 * self.query_width]
                pairs = rows.unflatten(0, (-1, 2, self.head_dim))
                rows.copy_(torch.cat(pairs.unbind(1)).view_as(rows))

    def forward(self, x: Tensor, batch: Any, rotation: Rotation) -> Tensor:
        both, k, v = self.qkv.heads(x, self.head_dim)
        q, gates = both.chunk(2, dim=1)
        out = batch.attention("attn")(self.layer, q, k, v, rotation, self.head_norms)
        return self.o_proj(out * gates.flatten(1).sigmoid())


class HybridDecoder(Decoder):
    norm_type = GemmaRMSNorm

    def build_attention(self, config: TextConfig, layer: int) -> nn.Module:
        kind = config.layer_types[layer]
        among_kind = config.layer_types[:layer].count(kind)
        if kind == "linear_attention":
            return GatedDeltaNet(config, among_kind)
        return GatedAttention(config, among_kind, self.norm_type, gated=True)

    def forward(self, batch: Batch) -> Tensor:
        x = batch.splice(self.embed_tokens(batch.tokens))
        return self.run_layers(x, batch, self.rotary(batch.attention("attn").positions))


def load_hybrid(config: TextConfig, weights: Weights) -> HybridDecoder:
    linear = [n for n, kind in enumerate(config.layer_types) if kind == "linear_attention"]
    names = {f"layers.{n}.self_attn.": f"layers.{n}.linear_attn." for n in linear}
    # `mtp` is a draft head for speculative decoding.
    return HybridDecoder.load(config, weights, _TEXT, ignore=(_VISION, "mtp."), rename=names)


def load_tower(config: VisionConfig, preprocessing: Preprocessing, weights: Weights) -> VisionTower:
    others = (_TEXT, "lm_head.", "mtp.")
    return VisionTower(config, preprocessing).load(weights, _VISION, _MERGER_NAMES, others)
