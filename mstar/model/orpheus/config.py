"""Orpheus's token layout, and the sizes of its two checkpoints."""

import math
from functools import cached_property

from msgspec import Struct

from mstar.graph import Checkpoint, StartupError, write_toy_tokenizer
from mstar.model.common.decoder.config import TINY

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


_ORPHEUS_3B = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 156940,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 28,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500_000,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
    "tie_word_embeddings": True,
}
SNAC_24KHZ = {
    "sampling_rate": 24_000,
    "encoder_dim": 48,
    "encoder_rates": [2, 4, 8, 8],
    "decoder_dim": 1024,
    "decoder_rates": [8, 8, 4, 2],
    "attn_window_size": None,
    "codebook_size": CODEBOOK_SIZE,
    "codebook_dim": 8,
    "vq_strides": [4, 2, 1],
    "noise": True,
    "depthwise": True,
}


def write_configs(checkpoint: Checkpoint, tiny: bool) -> None:
    small_llm = TINY | {"vocab_size": _ORPHEUS_3B["vocab_size"]}
    small_snac = {"encoder_dim": 2, "decoder_dim": 64}
    checkpoint.write("config.json", _ORPHEUS_3B | (small_llm if tiny else {}))
    checkpoint.write("snac/config.json", SNAC_24KHZ | (small_snac if tiny else {}))
    write_toy_tokenizer(checkpoint, TINY["vocab_size"], ["<|end|>"])
