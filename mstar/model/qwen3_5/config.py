"""The parts of a Qwen3.5 checkpoint's config files that we use."""

from typing import Annotated, Any, ClassVar

from msgspec import Meta, Struct, field

from mstar.graph import Checkpoint, RecurrentState, StartupError
from mstar.model.common.decoder.config import DecoderConfig
from mstar.model.common.qwen_vision.config import Areas, Preprocessing, VisionConfig

VISION_START, VISION_END = "<|vision_start|>", "<|vision_end|>"
IMAGE, VIDEO = "<|image_pad|>", "<|video_pad|>"
END_TOKENS = ("<|endoftext|>", "<|im_end|>")
_DEFAULT_ROPE = {"partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]}
_DELTA_HEAD_SIZES, _DELTA_TAPS = (16, 32, 64, 128), (2, 4, 8)


class TextConfig(DecoderConfig, kw_only=True):
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_5_text",)
    partial_rotary: ClassVar[bool] = True

    linear_num_key_heads: int
    linear_num_value_heads: int
    linear_key_head_dim: int
    linear_value_head_dim: int
    linear_conv_kernel_dim: int
    layer_types: list[str]

    def __post_init__(self) -> None:
        super().__post_init__()
        if set(self.layer_types) != {"linear_attention", "full_attention"}:
            raise StartupError("layer_types must name every layer, with some of each kind")
        if not {self.linear_key_head_dim, self.linear_value_head_dim} <= {*_DELTA_HEAD_SIZES}:
            raise StartupError(f"linear attention needs heads of a size in {_DELTA_HEAD_SIZES}")
        if self.linear_conv_kernel_dim not in _DELTA_TAPS:
            raise StartupError(f"linear_conv_kernel_dim must be one of {_DELTA_TAPS}")

    @property
    def rope(self) -> dict[str, Any]:
        return _DEFAULT_ROPE | super().rope

    def state(self) -> RecurrentState:
        """Per layer and value head: its matrix, then the last inputs of its convolution.

        Heads that share a key each keep a copy of those inputs, so that none waits for another.
        """
        keys, values = self.linear_key_head_dim, self.linear_value_head_dim
        size = keys * values + (self.linear_conv_kernel_dim - 1) * (2 * keys + values)
        layers = self.layer_types.count("linear_attention")
        return RecurrentState(
            name="recurrent_state", shape=(layers, self.linear_num_value_heads, size)
        )


class Qwen35Config(Struct, kw_only=True):
    text_config: TextConfig
    vision_config: VisionConfig
    image_token_id: int
    video_token_id: int
    vision_start_token_id: int
    vision_end_token_id: int
    tie_word_embeddings: bool

    def __post_init__(self) -> None:
        self.text_config.tie_word_embeddings |= self.tie_word_embeddings
        if self.vision_config.deepstack_visual_indexes:
            raise StartupError("Qwen3.5 has no use for the taps in deepstack_visual_indexes")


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
