"""The transformer inside every V-JEPA encoder and predictor. Names follow the makers' weights."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mstar.layers import FeedForward, FusedLinear, Linear, NodeModule
from mstar.layers.ops import add_layer_norm
from mstar.model.common.vjepa.config import StackSizes, VJepa2Config

# Takes the layer's number, queries, keys and values.
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]
# How each kind of checkpoint stores the projections before attention.
SEPARATE, FUSED = ("query", "key", "value"), ("qkv",)
_THETA = 10_000


class GridRotary:
    """Time, row and column each turn an even third of a head. Any channels left over stay.

    Neighbouring channels turn together, yet each has its own frequency, as the makers repeat the
    list of frequencies where they meant to interleave it. The weights were trained that way.
    """

    def __init__(self, head_dim: int, side: int) -> None:
        pairs = head_dim // 6
        self._side = side
        frequencies = _THETA ** -(torch.arange(pairs, dtype=torch.float32) / pairs)
        self._frequencies, self._still = frequencies.repeat(2), head_dim - 6 * pairs

    def __call__(self, places: Tensor) -> tuple[Tensor, Tensor]:
        """Cosines and sines [tokens, head_dim], for patches numbered by time, row and column."""
        lines = places // self._side
        axes = torch.stack((lines // self._side, lines % self._side, places % self._side), 1)
        angles = F.pad((axes[:, :, None] * self._frequencies).flatten(1), (0, self._still))
        return angles.cos(), angles.sin()


def rotate_neighbours(x: Tensor, cos: Tensor, sin: Tensor) -> None:
    """Turns [tokens, heads, head_dim] in place."""
    if x.is_cuda:
        from mstar.model.common.vjepa import kernels

        kernels.rotate_neighbours(x, cos, sin)
    else:
        partner = torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
        x.copy_(x * cos[:, None] + partner * sin[:, None])


class Block(nn.Module):
    def __init__(self, config: VJepa2Config, sizes: StackSizes, parts: Sequence[str]) -> None:
        super().__init__()
        width, self._heads = sizes.width, sizes.heads
        self.norm1 = nn.LayerNorm(width, config.layer_norm_eps)
        qkv = FusedLinear(width, dict.fromkeys(parts, 3 * width // len(parts)), config.qkv_bias)
        self.attn = nn.ModuleDict({"qkv": qkv, "proj": Linear(width, width, bias=True)})
        self.norm2 = nn.LayerNorm(width, config.layer_norm_eps)
        self.mlp = FeedForward(width, sizes.inner_width, config.hidden_act)

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None,
        rotation: tuple[Tensor, Tensor],
        layer: int,
        attend: Attend,
    ) -> tuple[Tensor, Tensor]:
        x, residual = add_layer_norm(x, residual, self.norm1, torch.float32)
        heads = self.attn["qkv"](x).view(len(x), 3 * self._heads, -1)
        rotate_neighbours(heads[:, : 2 * self._heads], *rotation)
        x = self.attn["proj"](attend(layer, *heads.chunk(3, dim=1)))
        x, residual = add_layer_norm(x, residual, self.norm2, torch.float32)
        return self.mlp(x), residual


class Stack(NodeModule):
    def __init__(self, config: VJepa2Config, sizes: StackSizes, parts: Sequence[str]) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block(config, sizes, parts) for _ in range(sizes.layers))
        self.norm = nn.LayerNorm(sizes.width, config.layer_norm_eps)
        self._rotary = GridRotary(sizes.head_dim, config.side)

    def transform(self, x: Tensor, places: Tensor, attend: Attend) -> Tensor:
        """`x` is [tokens, width], and `places` gives each token's patch."""
        residual, rotation = None, self._rotary(places)
        for layer, block in enumerate(self.blocks):
            x, residual = block(x, residual, rotation, layer, attend)
        return add_layer_norm(x, residual, self.norm, torch.float32)[0]
