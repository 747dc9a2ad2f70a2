"""Orpheus's token layout, and the config of its codec."""

import math
from functools import cached_property

from msgspec import Struct

from mstar.graph import StartupError

PROMPT_START = [128259]
PROMPT_END = [128009, 128260, 128261, 128257]
END_OF_SPEECH = 128258
# A frame is seven codes. Each place in it has a codebook's worth of tokens to itself.
FRAME_TOKENS, CODEBOOK_SIZE = 7, 4096
CODE_TOKENS = range(128266, 128266 + FRAME_TOKENS * CODEBOOK_SIZE)

# Of every convolution in the decoder that keeps the rate, and of its residual units.
KERNEL, DILATIONS = 7, (1, 3, 9)


class SnacConfig(Struct, kw_only=True, dict=True):
    sampling_rate: int
    encoder_dim: int
    encoder_rates: list[int]
    latent_dim: int | None = None
    decoder_dim: int
    decoder_rates: list[int]
    attn_window_size: int | None
    codebook_size: int
    codebook_dim: int
    vq_strides: list[int]
    noise: bool
    depthwise: bool

    def __post_init__(self) -> None:
        codes_fit = (self.vq_strides, self.codebook_size) == ([4, 2, 1], CODEBOOK_SIZE)
        if not (codes_fit and self.noise and self.depthwise) or self.attn_window_size:
            raise StartupError("Orpheus needs a SNAC codec of the same design as snac_24khz")

    @property
    def latent_width(self) -> int:
        return self.latent_dim or self.encoder_dim << len(self.encoder_rates)

    @cached_property
    def frame_samples(self) -> int:
        return self.vq_strides[0] * math.prod(self.decoder_rates)

    @cached_property
    def reach(self) -> int:
        """How many samples on either side of a run of frames are affected by it."""
        reach = KERNEL // 2
        for rate in self.decoder_rates:
            reach = reach * rate + math.ceil(rate / 2) + KERNEL // 2 * sum(DILATIONS)
        return reach + KERNEL // 2

    @cached_property
    def context_frames(self) -> int:
        """How many earlier frames a chunk needs. Its samples lag its new frames by `reach`."""
        return math.ceil(2 * self.reach / self.frame_samples)
