"""The parts of a Qwen3.5 checkpoint's config files that we use."""

from typing import Annotated, Any, ClassVar

from msgspec import Meta, Struct, field, to_builtins

from mstar.graph import (
    Attention,
    Checkpoint,
    PagedCache,
    RecurrentState,
    StartupError,
    write_toy_tokenizer,
)
from mstar.model.common.decoder.config import DecoderConfig
from mstar.model.common.qwen_vision.config import Areas, Preprocessing, VisionConfig
from mstar.model.common.qwen_vision.positions import AXES

VISION_START, VISION_END = "<|vision_start|>", "<|vision_end|>"
IMAGE, VIDEO = "<|image_pad|>", "<|video_pad|>"
END_TOKENS = ("<|endoftext|>", "<|im_end|>")
VIDEO_FILE = "video_preprocessor_config.json"
_DEFAULT_ROPE = {"partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]}
_DELTA_HEAD_SIZES, _DELTA_TAPS = (16, 32, 64, 128), (2, 4, 8)


class TextConfig(DecoderConfig, kw_only=True):
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_5_text",)
    partial_rotary: ClassVar[bool] = True

    model_type: str = "qwen3_5_text"
    linear_num_key_heads: int
    linear_num_value_heads: int
    linear_key_head_dim: int = 128
    linear_value_head_dim: int = 128
    linear_conv_kernel_dim: int = 4
    layer_types: list[str] = field(default_factory=list)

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

    def attention(self) -> Attention:
        cache = PagedCache(
            name="kv_cache",
            layers=self.layer_types.count("full_attention"),
            kv_heads=self.kv_heads,
            head_dim=self.head_size,
            max_seq_len=self.max_position_embeddings,
            position_axes=AXES,
        )
        heads = self.num_attention_heads
        return Attention(name="attn", heads=heads, head_dim=self.head_size, cache=cache)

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
    tie_word_embeddings: bool = False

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


_PUBLISHED_TEXT = {
    "vocab_size": 248_320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "max_position_embeddings": 262_144,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
}
_TINY_TEXT = {
    "vocab_size": 512,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "max_position_embeddings": 4096,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
}
_PUBLISHED_VISION = VisionConfig(
    depth=12, hidden_size=768, intermediate_size=3072, num_heads=12, out_hidden_size=1024
)
_TINY_VISION = VisionConfig(
    depth=2,
    hidden_size=128,
    intermediate_size=96,
    num_heads=2,
    out_hidden_size=96,
    num_position_embeddings=36,
)


def write_configs(checkpoint: Checkpoint, tiny: bool) -> None:
    text = _TINY_TEXT if tiny else _PUBLISHED_TEXT
    special = [VISION_START, VISION_END, IMAGE, VIDEO, *END_TOKENS]
    ids = dict(zip(special, range(text["vocab_size"])[-len(special) :], strict=True))
    rope = {"rope_type": "default", "rope_theta": 10_000_000, **_DEFAULT_ROPE}
    shared = {"model_type": "qwen3_5_text", "rope_parameters": rope, "tie_word_embeddings": True}
    checkpoint.write(
        "config.json",
        {
            "model_type": "qwen3_5",
            "architectures": ["Qwen3_5ForConditionalGeneration"],
            "text_config": text | shared | {"eos_token_id": ids[END_TOKENS[0]]},
            "vision_config": to_builtins(_TINY_VISION if tiny else _PUBLISHED_VISION),
            "image_token_id": ids[IMAGE],
            "video_token_id": ids[VIDEO],
            "vision_start_token_id": ids[VISION_START],
            "vision_end_token_id": ids[VISION_END],
            "tie_word_embeddings": True,
        },
    )
    areas = Areas(4096, 65_536) if tiny else Areas(65_536, 16_777_216)
    checkpoint.write("preprocessor_config.json", Preprocessing(size=areas))
    checkpoint.write(VIDEO_FILE, VideoPreprocessing(size=areas) if tiny else VideoPreprocessing())
    write_toy_tokenizer(checkpoint, text["vocab_size"], special)
    template = {"chat_template": _TOY_TEMPLATE, "eos_token": END_TOKENS[-1]}
    checkpoint.write("tokenizer_config.json", template)


_TOY_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {% for part in message.content %}"
    "{{ part.text if part.type == 'text' else "
    "'<|vision_start|><|' + part.type + '_pad|><|vision_end|>' }}"
    "{% endfor %}<|im_end|>{% endfor %}assistant:{{ '<think>' if enable_thinking }}"
)
