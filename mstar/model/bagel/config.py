"""A BAGEL checkpoint's sizes."""

import math
from typing import ClassVar

from msgspec import Struct, field
from safetensors import SafetensorError, safe_open

from mstar.graph import Checkpoint, StartupError
from mstar.model.common.decoder.config import DecoderConfig
from mstar.model.common.siglip.config import VisionConfig

WEIGHTS, AUTOENCODER_WEIGHTS = "ema.safetensors", "ae.safetensors"


class LanguageConfig(DecoderConfig, kw_only=True):
    qk_norm: ClassVar[bool] = True
    windowed_types: ClassVar[tuple[str, ...]] = ()

    eos_token_id: int


class AutoencoderConfig(Struct, kw_only=True):
    ch: int = 128
    ch_mult: tuple[int, ...] = (1, 2, 4, 4)
    num_res_blocks: int = 2
    z_channels: int = 16
    scale_factor: float = 0.3611
    shift_factor: float = 0.1159


class BagelConfig(Struct, kw_only=True):
    """config.json, with the configs that lie beside it in `llm` and `vit`."""

    llm: LanguageConfig
    vit: VisionConfig
    vae: AutoencoderConfig = field(default_factory=AutoencoderConfig, name="vae_config")
    # The side of the square of latents that makes one token.
    latent_patch: int = field(default=2, name="latent_patch_size")
    # The most tokens along a picture's side. The weights decide the first, where there are any.
    latent_side: int = field(default=64, name="latent_table_side")
    vit_side: int = field(default=70, name="vit_max_num_patch_per_side")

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
    stated = checkpoint.read("config.json", dict)
    if stated.get("interpolate_pos"):
        raise StartupError("checkpoints with interpolate_pos are not supported")
    vit = checkpoint.read("vit_config.json", VisionConfig)
    # The config is that of the SigLIP it came from, whose last layer was dropped.
    vit.num_hidden_layers -= 1
    llm = checkpoint.config(LanguageConfig, "llm_config.json")
    # The head is untied, whatever the config of the Qwen that it came from says.
    llm.tie_word_embeddings = False
    config = checkpoint.convert("config.json", stated | {"llm": llm, "vit": vit}, BagelConfig)
    config.latent_side = _measure_latent_side(checkpoint) or config.latent_side
    return config


def _measure_latent_side(checkpoint: Checkpoint) -> int | None:
    """A config's `max_latent_size` can disagree with the weights."""
    if not checkpoint.has(WEIGHTS):
        return None
    try:
        with safe_open(checkpoint.folder / WEIGHTS, "numpy") as file:
            return math.isqrt(file.get_slice("latent_pos_embed.pos_embed").get_shape()[0])
    except (OSError, SafetensorError) as error:
        raise StartupError(f"cannot read {checkpoint.folder / WEIGHTS}: {error}") from None
