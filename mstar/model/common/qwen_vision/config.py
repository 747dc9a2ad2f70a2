"""The parts of a checkpoint's config files that shape the vision tower and its decoder."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct, field

from mstar.graph import Attention, Checkpoint, PixelSettings, StartupError
from mstar.model.common.moe.config import SparseConfig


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


class LanguageConfig(SparseConfig, kw_only=True):
    """A `text_config`. It has experts if its model type says so."""

    # What transformers assumes where a config is silent.
    default_rope: ClassVar[dict[str, Any]] = {}

    moe_intermediate_size: int = 0
    num_experts_per_tok: int = 0
    norm_topk_prob: bool = True
    decoder_sparse_step: int = 1

    def __post_init__(self) -> None:
        # transformers does not read this key for these models.
        self.norm_topk_prob = True
        if "moe" not in self.model_type:
            self.num_experts = self.num_local_experts = 0
        super().__post_init__()

    @property
    def rope(self) -> dict[str, Any]:
        return self.default_rope | super().rope


class ViewConfig(Struct, kw_only=True):
    """A whole config.json. A text-only checkpoint has just the first of these."""

    text_config: LanguageConfig
    vision_config: VisionConfig | None = None
    image_token_id: int = -1
    video_token_id: int = -1
    vision_start_token_id: int = -1
    vision_end_token_id: int = -1
    tie_word_embeddings: bool | None = None

    def __post_init__(self) -> None:
        text, tied = self.text_config, self.tie_word_embeddings
        # transformers gives Qwen3-VL-MoE's text_config a default of true, and does not read it.
        if tied or (tied is not None and text.experts):
            text.tie_word_embeddings = tied
        if self.vision_config and self.vision_config.out_hidden_size != text.hidden_size:
            raise StartupError("out_hidden_size in vision_config must be the text's hidden_size")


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


class VideoPreprocessing(Preprocessing, kw_only=True):
    # Of all frames together.
    size: Areas = field(default_factory=lambda: Areas(4096, 25_165_824))
    fps: Annotated[float, Meta(gt=0, le=60)] | None = None


def read_video_preprocessing(checkpoint: Checkpoint, pictures: Preprocessing) -> VideoPreprocessing:
    if not (name := checkpoint.processor_file("video_processor")):
        return VideoPreprocessing()
    video = checkpoint.processor("video_processor", VideoPreprocessing)
    if (video.mean, video.std, video.resample) != (pictures.mean, pictures.std, pictures.resample):
        raise StartupError(
            f"cannot use {checkpoint.folder / name}: videos must have the image_mean, image_std, "
            "rescale_factor and resample of pictures"
        )
    return video
