"""The parts of a Qwen3.5 checkpoint's config files that we use."""

from typing import Any, ClassVar

from mstar.graph import RecurrentState, StartupError
from mstar.model.common.qwen_vision.config import LanguageConfig, ViewConfig

_DELTA_HEAD_SIZES, _DELTA_TAPS = (16, 32, 64, 128), (2, 4, 8)


class TextConfig(LanguageConfig, kw_only=True):
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_5_text", "qwen3_5_moe_text")
    partial_rotary: ClassVar[bool] = True
    default_rope: ClassVar[dict[str, Any]] = {
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
    }

    intermediate_size: int = 0
    shared_expert_intermediate_size: int = 0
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
    def shared_channels(self) -> int:
        return self.shared_expert_intermediate_size

    def has_experts(self, layer: int) -> bool:
        return self.experts > 0

    def state(self) -> RecurrentState:
        """Per layer and value head: its matrix, then the last inputs of its convolution.

        Heads that share a key each keep a copy of those inputs, so that none waits for another.
        """
        keys, values = self.linear_key_head_dim, self.linear_value_head_dim
        size = keys * values + (self.linear_conv_kernel_dim - 1) * (2 * keys + values)
        layers = self.layer_types.count("linear_attention")
        shape = layers, self.linear_num_value_heads, size
        return RecurrentState(name="recurrent_state", shape=shape, heads_axis=1)


class Qwen35Config(ViewConfig, kw_only=True):
    text_config: TextConfig

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.vision_config and self.vision_config.deepstack_visual_indexes:
            raise StartupError("Qwen3.5 has no use for the taps in deepstack_visual_indexes")
