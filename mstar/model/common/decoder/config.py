"""The part of a checkpoint's config.json that shapes a Llama-style decoder."""

from dataclasses import replace
from typing import Any, ClassVar

from msgspec import Struct

from mstar.graph import Attention, PagedCache, StartupError


class DecoderConfig(Struct, kw_only=True):
    model_types: ClassVar[tuple[str, ...]] = ("llama", "qwen2", "qwen3")
    partial_rotary: ClassVar[bool] = False
    # Norms on q and k, whatever the `model_type`.
    qk_norm: ClassVar[bool] = False
    # Those of `model_types` that may have sliding windows.
    windowed_types: ClassVar[tuple[str, ...]] = ("qwen2", "qwen3", "qwen3_moe")

    model_type: str = "llama"
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    hidden_act: str = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    use_sliding_window: bool | None = None
    sliding_window: int | None = None
    layer_types: list[str] | None = None
    # transformers folds the last two into the first, in the configs that it has a class for.
    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_theta: float = 10_000.0

    def __post_init__(self) -> None:
        if self.model_type not in self.model_types:
            served = " or ".join(self.model_types)
            raise StartupError(f"model type {self.model_type!r} is not {served}")
        if self.hidden_act not in ("silu", "swish"):
            raise StartupError(
                f"hidden_act is {self.hidden_act!r}, and only SiLU is supported; "
                "'model: transformers' serves a plain decoder with any activation"
            )
        if self.windows and self.model_type not in self.windowed_types:
            raise StartupError("this model cannot have a sliding window (sliding_window)")

    @property
    def windows(self) -> tuple[int | None, ...]:
        """Llama ignores these keys, and Qwen3-MoE ignores `layer_types`."""
        if self.model_type == "llama" or (self.sliding_window or 0) >= self.max_position_embeddings:
            return ()
        if self.layer_types and self.model_type != "qwen3_moe":
            slides = [kind == "sliding_attention" for kind in self.layer_types]
        else:
            slides = [self.use_sliding_window is not False] * self.num_hidden_layers
        windows = tuple(self.sliding_window if own else None for own in slides)
        return windows if any(windows) else ()

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rope(self) -> dict[str, Any]:
        rope = {"rope_theta": self.rope_theta} | (self.rope_scaling or self.rope_parameters or {})
        # In transformers these decoders turn whole heads, whatever the config says.
        return rope if self.partial_rotary else rope | {"partial_rotary_factor": 1}

    def attention(
        self, resource: str = "attn", cache: str = "kv_cache", **changes: Any
    ) -> Attention:
        """`changes` are to the fields of its `PagedCache`."""
        usual = PagedCache(
            name=cache,
            layers=self.num_hidden_layers,
            kv_heads=self.kv_heads,
            head_dim=self.head_size,
            max_seq_len=self.max_position_embeddings,
            windows=self.windows,
        )
        if usual.windows and "layers" in changes:
            raise StartupError("this model cannot have a sliding window (sliding_window)")
        return replace(usual, **changes).attention(resource, self.num_attention_heads)
