"""The sizes of a SigLIP vision encoder."""

from msgspec import Struct

from mstar.graph import Attention


class VisionConfig(Struct, kw_only=True):
    hidden_size: int = 1152
    intermediate_size: int = 3072
    num_hidden_layers: int = 12
    num_attention_heads: int = 16
    image_size: int = 224
    patch_size: int = 32
    hidden_act: str = "gelu_pytorch_tanh"
    layer_norm_eps: float = 1e-6

    def attention(self) -> Attention:
        heads = self.num_attention_heads
        return Attention(name="vit_attn", heads=heads, head_dim=self.hidden_size // heads)
