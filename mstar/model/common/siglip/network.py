"""SigLIP's stack of encoder layers."""

from torch import Tensor, nn

from mstar.layers import EncoderLayer, RaggedAttention, encode
from mstar.model.common.siglip.config import VisionConfig


class Siglip(nn.Module):
    """What follows the embeddings in a checkpoint's `vision_model`, under the same names."""

    def __init__(self, sizes: VisionConfig) -> None:
        super().__init__()
        width, heads, eps = sizes.hidden_size, sizes.num_attention_heads, sizes.layer_norm_eps
        layers = nn.ModuleList(
            EncoderLayer(width, heads, sizes.intermediate_size, sizes.hidden_act, eps)
            for _ in range(sizes.num_hidden_layers)
        )
        self.encoder = nn.ModuleDict({"layers": layers})
        self.post_layernorm = nn.LayerNorm(width, eps)

    def forward(self, x: Tensor, attention: RaggedAttention) -> Tensor:
        """`x` is [tokens, width]. Under sequence parallelism each rank works on a share of them."""
        tokens, x = len(x), attention.sequence.split_tokens(x)
        x = encode(x, self.encoder["layers"].children(), self.post_layernorm, attention)
        return attention.sequence.join_tokens(x, tokens)
