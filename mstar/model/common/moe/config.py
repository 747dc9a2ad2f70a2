"""What a Qwen3-MoE config.json adds to that of a dense decoder."""

from typing import ClassVar

from mstar.graph import StartupError
from mstar.model.common.decoder import config as dense


class SparseConfig(dense.DecoderConfig, kw_only=True):
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_moe",)

    moe_intermediate_size: int
    num_experts_per_tok: int
    # Published checkpoints have the first of these, and transformers 5 writes the second.
    num_experts: int | None = None
    num_local_experts: int | None = None
    norm_topk_prob: bool
    decoder_sparse_step: int
    mlp_only_layers: list[int] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if len({self.num_experts, self.num_local_experts} - {None}) != 1:
            raise StartupError("config.json needs one count in num_experts or num_local_experts")
        if self.decoder_sparse_step < 1:
            raise StartupError("decoder_sparse_step in config.json must be at least 1")

    @property
    def experts(self) -> int:
        return self.num_experts or self.num_local_experts or 0

    @property
    def shared_channels(self) -> int:
        """The width of the expert that every token runs, if there is one."""
        return 0

    def has_experts(self, layer: int) -> bool:
        in_step = (layer + 1) % self.decoder_sparse_step == 0
        return in_step and self.experts > 0 and layer not in (self.mlp_only_layers or ())
