"""The sizes of V-JEPA 2-AC. The published file comes with no config, so they are the defaults."""

from mstar.graph import Attention, PagedCache
from mstar.model.common.vjepa.config import VJepa2Config

# A position, Euler angles, and how far the gripper is closed. An action is a change of each.
POSE_WIDTH = 7
# A camera's position and Euler angles.
EXTRINSICS_WIDTH = 6


class ActionConfig(VJepa2Config, kw_only=True):
    hidden_size: int = 1408
    num_hidden_layers: int = 40
    num_attention_heads: int = 22
    mlp_ratio: float = 48 / 11
    pred_hidden_size: int = 1024
    pred_num_hidden_layers: int = 24
    pred_num_attention_heads: int = 16
    use_extrinsics: bool = False

    @property
    def shortest_edge(self) -> None:
        """A frame's central square is used whole."""
        return None

    @property
    def max_steps(self) -> int:
        return self.frames_per_clip // self.tubelet_size

    @property
    def control_widths(self) -> list[int]:
        """Of the action, the state and any extrinsics, each a token before a step's patches."""
        return [POSE_WIDTH, POSE_WIDTH] + [EXTRINSICS_WIDTH] * self.use_extrinsics

    @property
    def step_length(self) -> int:
        return len(self.control_widths) + self.tokens_per_step

    def cached_attention(self) -> Attention:
        sizes = self.predictor
        return PagedCache(
            name="kv_cache",
            layers=sizes.layers,
            kv_heads=sizes.heads,
            head_dim=sizes.head_dim,
            max_seq_len=self.max_steps * self.step_length,
        ).attention("attn", sizes.heads)
