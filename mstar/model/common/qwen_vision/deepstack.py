"""DeepStack: a decoder whose first layers each get the output of one of the tower's taps."""

import torch.nn.functional as F
from torch import Tensor

from mstar.layers import Batch, PagedAttention, mixes_adapters
from mstar.model.common.moe.config import SparseConfig
from mstar.model.common.moe.network import SparseDecoder


class DeepStackDecoder(SparseDecoder):
    attention_name = "attn"

    def __init__(self, config: SparseConfig, taps: int) -> None:
        super().__init__(config)
        self._taps = taps

    @mixes_adapters
    def forward(self, batch: Batch) -> Tensor:
        """A splice has each token's embedding, and then what to add after the first layers."""
        attention, x = batch.attention(self.attention_name), self.embed_tokens(batch.tokens)
        self.expert_layers.before_forward(attention)
        (tokens, width), sequence = x.shape, attention.sequence
        spliced = batch.splice(F.pad(x, (0, width * self._taps)))
        x, *taps = sequence.split_tokens(spliced).split(width, dim=1)
        rotation, x, residual = self.rotary(attention.positions), x.contiguous(), None
        for number, layer in enumerate(self.layers):
            x, residual = layer(x, residual, attention, rotation)
            self.after_layer(number, attention, x, residual)
            if number < len(taps):
                x = x + taps[number]
        return sequence.join_tokens(self.norm(x, residual)[0], tokens)

    def after_layer(
        self, number: int, attention: PagedAttention, x: Tensor, residual: Tensor
    ) -> None:
        """The layer's output is `x + residual`."""
