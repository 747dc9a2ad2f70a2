"""A BAGEL checkpoint's sizes."""

import math
from dataclasses import dataclass

from msgspec import Struct, field, structs
from safetensors import SafetensorError, safe_open

from mstar.graph import Checkpoint, StartupError
from mstar.model.common.decoder.config import DecoderConfig
from mstar.model.common.siglip.config import VisionConfig

WEIGHTS, AUTOENCODER_WEIGHTS = "ema.safetensors", "ae.safetensors"
TEXT_START, TEXT_END = "<|im_start|>", "<|im_end|>"
PICTURE_START, PICTURE_END = "<|vision_start|>", "<|vision_end|>"
# Embeddings replace these two: the ViT's and the autoencoder's.
PATCH, LATENT = "<|image_pad|>", "<|vision_pad|>"


class LanguageConfig(DecoderConfig, kw_only=True):
    eos_token_id: int


class AutoencoderConfig(Struct, kw_only=True):
    ch: int = 128
    ch_mult: tuple[int, ...] = (1, 2, 4, 4)
    num_res_blocks: int = 2
    z_channels: int = 16
    scale_factor: float = 0.3611
    shift_factor: float = 0.1159


class _Outline(Struct, kw_only=True):
    vae_config: AutoencoderConfig = field(default_factory=AutoencoderConfig)
    latent_patch_size: int = 2
    vit_max_num_patch_per_side: int = 70
    interpolate_pos: bool = False
    # Stands in for the position table's side where there is no weight file to measure.
    latent_table_side: int = 64


@dataclass(frozen=True)
class BagelConfig:
    llm: LanguageConfig
    vit: VisionConfig
    vae: AutoencoderConfig
    # The side of the square of latents that makes one token.
    latent_patch: int
    # The most tokens along a picture's side.
    latent_side: int
    vit_side: int

    @property
    def latent_width(self) -> int:
        return self.latent_patch**2 * self.vae.z_channels

    @property
    def latent_pixels(self) -> int:
        """The side of the square of pixels behind one latent token."""
        return self.latent_patch << (len(self.vae.ch_mult) - 1)

    @property
    def largest_side(self) -> int:
        return self.latent_side * self.latent_pixels


def read_config(checkpoint: Checkpoint) -> BagelConfig:
    outline = checkpoint.read("config.json", _Outline)
    if outline.interpolate_pos:
        raise StartupError("checkpoints with interpolate_pos are not supported")
    vit = checkpoint.read("vit_config.json", VisionConfig)
    return BagelConfig(
        # The head is untied, whatever the config of the Qwen that it came from says.
        structs.replace(
            checkpoint.config(LanguageConfig, "llm_config.json"), tie_word_embeddings=False
        ),
        # The config is that of the SigLIP it came from, whose last layer was dropped.
        structs.replace(vit, num_hidden_layers=vit.num_hidden_layers - 1),
        outline.vae_config,
        outline.latent_patch_size,
        _measure_latent_side(checkpoint) or outline.latent_table_side,
        outline.vit_max_num_patch_per_side,
    )


def _measure_latent_side(checkpoint: Checkpoint) -> int | None:
    """A config's `max_latent_size` can disagree with the weights."""
    if not checkpoint.has(WEIGHTS):
        return None
    try:
        with safe_open(checkpoint.folder / WEIGHTS, "numpy") as file:
            return math.isqrt(file.get_slice("latent_pos_embed.pos_embed").get_shape()[0])
    except (OSError, SafetensorError) as error:
        raise StartupError(f"cannot read {checkpoint.folder / WEIGHTS}: {error}") from None
