"""The parts of a checkpoint's config files that shape the vision tower."""

from typing import Any, Literal

from msgspec import Struct, field

from mstar.graph import Attention, Checkpoint, PixelSettings


class VisionConfig(Struct, kw_only=True):
    depth: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    out_hidden_size: int
    hidden_act: str
    patch_size: int
    temporal_patch_size: int
    spatial_merge_size: int
    num_position_embeddings: int
    # The blocks whose outputs also go to the language model.
    deepstack_visual_indexes: list[int] = field(default_factory=list)
    rope_parameters: dict[str, Any] | None = None

    @property
    def token_side(self) -> int:
        """In pixels."""
        return self.patch_size * self.spatial_merge_size

    def attention(self, name: str = "vit_attn") -> Attention:
        heads = self.num_heads
        return Attention(name=name, heads=heads, head_dim=self.hidden_size // heads)


class Areas(Struct):
    """Despite their names, these count a picture's pixels."""

    shortest_edge: int = 56 * 56
    longest_edge: int = 28 * 28 * 1280


class Preprocessing(PixelSettings, kw_only=True):
    size: Areas = field(default_factory=Areas)
    do_resize: Literal[True] = True
    # Pillow's number for bicubic.
    resample: Literal[0, 1, 2, 3, 4, 5] = 3


def read_preprocessing(checkpoint: Checkpoint) -> Preprocessing:
    return checkpoint.processor(
        "image_processor",
        Preprocessing,
        "qwen2_vl.image_processing_pil_qwen2_vl:Qwen2VLImageProcessorPil",
    )
