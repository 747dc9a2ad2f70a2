"""The parts of a SmolVLM checkpoint's config files that we use."""

from typing import Literal

from msgspec import Struct

from mstar.graph import Checkpoint, PixelSettings, write_toy_tokenizer
from mstar.model.common.decoder.config import SMOLLM2_135M, TINY, DecoderConfig
from mstar.model.common.siglip.config import VisionConfig


class SmolVLMConfig(Struct, kw_only=True):
    text_config: DecoderConfig
    vision_config: VisionConfig
    image_token_id: int
    scale_factor: int = 2
    tie_word_embeddings: bool = False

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


def write_configs(checkpoint: Checkpoint, tiny: bool) -> None:
    text = TINY if tiny else SMOLLM2_135M | {"vocab_size": 49280}
    vision = VisionConfig(hidden_size=768, num_attention_heads=12, image_size=512, patch_size=16)
    if tiny:
        vision = VisionConfig(
            hidden_size=128,
            intermediate_size=96,
            num_hidden_layers=2,
            num_attention_heads=2,
            image_size=64,
            patch_size=8,
        )
    vocab_size, tile = int(text["vocab_size"]), vision.image_size
    checkpoint.write(
        "config.json",
        {
            "model_type": "idefics3",
            "architectures": ["Idefics3ForConditionalGeneration"],
            "text_config": text,
            "vision_config": vision,
            "scale_factor": 4,
            "image_token_id": vocab_size - 2,
            "eos_token_id": vocab_size - 1,
        },
    )
    checkpoint.write(
        "preprocessor_config.json", Preprocessing(size=Edge(4 * tile), max_image_size=Edge(tile))
    )
    special = ["<global-img>", "<fake_token_around_image>", "<image>", "<end_of_utterance>"]
    write_toy_tokenizer(checkpoint, vocab_size, special)
