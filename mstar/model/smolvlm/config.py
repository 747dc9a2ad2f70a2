"""The parts of a SmolVLM checkpoint's config files that we use."""

from typing import Literal

from msgspec import Struct

from mstar.graph import PixelSettings
from mstar.model.common.decoder.config import DecoderConfig
from mstar.model.common.siglip.config import VisionConfig


class SmolVLMConfig(Struct, kw_only=True):
    text_config: DecoderConfig
    vision_config: VisionConfig
    image_token_id: int
    scale_factor: int
    tie_word_embeddings: bool

    def __post_init__(self) -> None:
        self.text_config.tie_word_embeddings = self.tie_word_embeddings

    @property
    def patches_per_side(self) -> int:
        return self.vision_config.image_size // self.vision_config.patch_size

    @property
    def tokens_per_tile(self) -> int:
        return (self.patches_per_side // self.scale_factor) ** 2


class Edge(Struct):
    longest_edge: int


class Preprocessing(PixelSettings, kw_only=True):
    size: Edge
    max_image_size: Edge
    do_resize: bool = True
    do_image_splitting: bool = True
    # Pillow's number for Lanczos.
    resample: Literal[0, 1, 2, 3, 4, 5] = 1
