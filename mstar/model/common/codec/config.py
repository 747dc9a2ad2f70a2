"""The sizes of the decoder of Qwen's speech codec."""

import math
from typing import Annotated, Literal

from msgspec import Meta, Struct

# The codec's kernel sizes and dilations, which its config does not state.
FIRST_KERNEL, KERNEL, DILATIONS = 3, 7, (1, 3, 9)


class CodecConfig(Struct, kw_only=True):
    codebook_size: int
    codebook_dim: int
    num_quantizers: int
    latent_dim: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    sliding_window: Annotated[int, Meta(ge=1)]
    decoder_dim: int
    upsampling_ratios: list[int]
    upsample_rates: list[int]
    rope_theta: float = 10_000.0
    rope_type: Literal["default"] = "default"
    rope_scaling: None = None
    rms_norm_eps: float = 1e-5
    attention_bias: bool = False
    hidden_act: Literal["silu"] = "silu"

    @property
    def frame_samples(self) -> int:
        return math.prod(self.upsampling_ratios + self.upsample_rates)

    @property
    def state_size(self) -> int:
        """A stream's count of frames, and all the past that the layers look back on."""
        keys = (self.sliding_window - 1) * self.num_key_value_heads * self.head_dim
        size = 1 + (FIRST_KERNEL - 1) * self.codebook_dim + 2 * self.num_hidden_layers * keys
        size += (KERNEL - 1) * self.latent_dim * (len(self.upsampling_ratios) + 1)
        width = self.decoder_dim
        for _ in self.upsample_rates:
            size += width + (KERNEL - 1) * sum(DILATIONS) * (width // 2)
            width //= 2
        return size + (KERNEL - 1) * width
