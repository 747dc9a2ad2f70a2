"""Qwen3's decoder, with a mixture of experts in place of some or all of its MLPs."""

from torch import Tensor, nn

from mstar.layers import ExpertLayers, MixtureOfExperts, PagedAttention
from mstar.model.common.decoder.network import Decoder
from mstar.model.common.moe.config import SparseConfig


class SparseDecoder(Decoder):
    def __init__(self, config: SparseConfig) -> None:
        super().__init__(config)
        self.expert_layers = ExpertLayers(self)

    def build_mlp(self, config: SparseConfig, layer: int) -> nn.Module:
        if not config.has_experts(layer):
            return super().build_mlp(config, layer)
        return MixtureOfExperts(
            config.hidden_size,
            config.moe_intermediate_size,
            config.experts,
            config.num_experts_per_tok,
            config.norm_topk_prob,
            config.shared_channels,
        )

    def transform(self, x: Tensor, attention: PagedAttention) -> Tensor:
        self.expert_layers.before_forward(attention)
        return super().transform(x, attention)

    def after_step(self) -> None:
        self.expert_layers.after_step()
