"""A Pi0.5 config.json as LeRobot, openpi or transformers writes it, and the server's settings."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from mstar.graph import Checkpoint
from mstar.model.common.siglip.config import VisionConfig
from mstar.model.pi05 import preprocessor

MAX_CAMERAS = 3
START_TOKEN = "<bos>"

Count = Annotated[int, Meta(ge=1, le=1024)]


class Settings(Struct, kw_only=True):
    """Those left as None take the checkpoint's values."""

    action_horizon: Count | None = None
    action_dim: Count | None = None
    flow_steps: Annotated[int, Meta(ge=1, le=100)] | None = None
    # Robots that share a step all pause together, so a second group keeps the GPU busy meanwhile.
    observations_per_step: Annotated[int, Meta(ge=1, le=16)] = 8
    # A file of the training data's statistics.
    norm_stats: str | None = None
    # The action columns that the model gives as offsets from the state.
    relative_actions: list[Annotated[int, Meta(ge=0)]] | None = None
    # False is for a model that was trained on the bare task.
    discrete_state_input: bool = True
    # The entries of an openpi observation that hold the pictures and the state, in order.
    cameras: Annotated[list[str], Meta(min_length=1, max_length=MAX_CAMERAS)] | None = None
    state_keys: list[str] | None = None

    def __post_init__(self) -> None:
        if (self.cameras is None) != (self.state_keys is None):
            raise ValueError("cameras and state_keys go together")


class GemmaConfig(Struct, kw_only=True):
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int = 18
    num_attention_heads: int = 8
    num_key_value_heads: int = 1
    head_dim: int = 256
    vocab_size: int = 257152
    rms_norm_eps: float = 1e-6
    rope_parameters: dict[str, Any] = field(default_factory=lambda: {"rope_theta": 10_000.0})


_VARIANTS = {
    "gemma_2b": GemmaConfig(hidden_size=2048, intermediate_size=16384),
    "gemma_300m": GemmaConfig(hidden_size=1024, intermediate_size=4096),
}
_SIGLIP = VisionConfig(
    intermediate_size=4304, num_hidden_layers=27, num_attention_heads=16, patch_size=14
)


class PaliGemmaConfig(Struct):
    text_config: GemmaConfig
    vision_config: VisionConfig


class Feature(Struct):
    type: str
    shape: list[int]


class Pi05Config(Struct, kw_only=True):
    # Only LeRobot writes it, and its Pi0 has the same keys.
    type: Literal["pi05"] | None = None
    # LeRobot and openpi name the two Gemmas, and transformers spells out all sizes.
    paligemma_variant: str = "gemma_2b"
    action_expert_variant: str = "gemma_300m"
    vlm_config: PaliGemmaConfig | None = None
    dit_config: GemmaConfig | None = None
    chunk_size: int = 50
    max_action_dim: int = 32
    max_state_dim: int = 32
    num_inference_steps: int = 10
    min_period: float = 4e-3
    max_period: float = 4.0
    tokenizer_max_length: int = 200
    # openpi's names for chunk_size and max_action_dim.
    action_horizon: int | None = None
    action_dim: int | None = None
    # The rest is LeRobot's.
    input_features: dict[str, Feature] | None = None
    output_features: dict[str, Feature] | None = None
    normalization_mapping: dict[str, str] = field(default_factory=dict)
    use_relative_actions: bool = False
    relative_exclude_joints: list[str] = field(default_factory=lambda: ["gripper"])
    action_feature_names: list[str] | None = None
    image_resolution: tuple[int, int] | None = None
    use_visual_memory: bool = False
    use_proprioceptive_memory: bool = False

    def __post_init__(self) -> None:
        self.chunk_size = self.action_horizon or self.chunk_size
        self.max_action_dim = self.action_dim or self.max_action_dim
        if self.use_visual_memory or self.use_proprioceptive_memory:
            raise ValueError("a policy with a memory of earlier observations is not supported")
        if unknown := {self.paligemma_variant, self.action_expert_variant} - _VARIANTS.keys():
            raise ValueError(f"the variant {min(unknown)!r} is not one of {', '.join(_VARIANTS)}")
        if self.image_resolution not in (None, (side := self.vision.image_size, side)):
            raise ValueError(f"image_resolution must be that of the encoder, {side} by {side}")
        shapes = {
            (gemma.num_key_value_heads, gemma.num_hidden_layers, gemma.head_dim)
            for gemma in (self.language, self.expert)
        }
        if len(shapes) > 1 or self.expert.num_key_value_heads != 1:
            raise ValueError("the two Gemmas need one KV head, and the same layers and head size")

    @property
    def vision(self) -> VisionConfig:
        return self.vlm_config.vision_config if self.vlm_config else _SIGLIP

    @property
    def language(self) -> GemmaConfig:
        return self.vlm_config.text_config if self.vlm_config else _VARIANTS[self.paligemma_variant]

    @property
    def expert(self) -> GemmaConfig:
        return self.dit_config or _VARIANTS[self.action_expert_variant]

    @property
    def tokens_per_camera(self) -> int:
        return (self.vision.image_size // self.vision.patch_size) ** 2

    @property
    def max_prefix(self) -> int:
        return MAX_CAMERAS * self.tokens_per_camera + self.tokenizer_max_length

    @property
    def robot_action_dim(self) -> int:
        """The columns of an action that are not padding, as far as the config says."""
        action = (self.output_features or {}).get("action")
        return action.shape[-1] if action else self.max_action_dim

    @property
    def relative_columns(self) -> list[int]:
        if not self.use_relative_actions:
            return []
        absolute = {
            column
            for column, name in enumerate(self.action_feature_names or ())
            if any(word and word.lower() in name.lower() for word in self.relative_exclude_joints)
        }
        return sorted(set(range(self.robot_action_dim)) - absolute)


def read_config(checkpoint: Checkpoint) -> Pi05Config:
    config = checkpoint.read("config.json", Pi05Config)
    steps = preprocessor.read_steps(checkpoint)
    if (modes := steps[preprocessor.NORMALIZER].config.norm_map) is not None:
        config.normalization_mapping = {"STATE": "IDENTITY", "ACTION": "IDENTITY"} | modes
    if (relative := steps[preprocessor.RELATIVE].config).enabled is not None:
        config.use_relative_actions = relative.enabled
        config.relative_exclude_joints = relative.exclude_joints
        config.action_feature_names = relative.action_names
    if length := steps[preprocessor.TOKENIZER].config.max_length:
        config.tokenizer_max_length = length
    return config
