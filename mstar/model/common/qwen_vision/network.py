"""The tower: patches in, one embedding per square of patches out."""

import math
from collections.abc import Mapping
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mstar.layers import (
    Batch,
    Embedding,
    FeedForward,
    Linear,
    NodeModule,
    RaggedAttention,
    Rotary,
    Rotation,
    Weights,
)
from mstar.layers.ops import rotate
from mstar.model.common.batching import split_by_size
from mstar.model.common.qwen_vision.config import Preprocessing, VisionConfig

_EPS = 1e-6
# Views vary ten thousandfold in size, so a count of rows does not bound a step's memory.
_PATCHES_AT_ONCE = 32_768


class Block(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        width, self.heads = config.hidden_size, config.num_heads
        self.norm1, self.norm2 = nn.LayerNorm(width, _EPS), nn.LayerNorm(width, _EPS)
        self.attn = nn.ModuleDict(
            {"qkv": Linear(width, 3 * width, bias=True), "proj": Linear(width, width, bias=True)}
        )
        self.mlp = FeedForward(width, config.intermediate_size, config.hidden_act)

    def forward(self, x: Tensor, attention: RaggedAttention, rotation: Rotation) -> Tensor:
        qkv = self.attn["qkv"](self.norm1(x)).view(len(x), 3 * self.heads, -1)
        q, k = rotate(qkv[:, : 2 * self.heads], rotation).chunk(2, dim=1)
        x = x + self.attn["proj"](attention(q, k, qkv[:, 2 * self.heads :]))
        return x + self.mlp(self.norm2(x))


class Merger(nn.Module):
    """A tap's merger normalises a whole square of patches, and the last one each patch."""

    def __init__(self, config: VisionConfig, is_tap: bool) -> None:
        super().__init__()
        self._square = config.hidden_size * config.spatial_merge_size**2
        self.norm = nn.LayerNorm(self._square if is_tap else config.hidden_size, _EPS)
        self.wide = Linear(self._square, self._square, bias=True)
        self.out = Linear(self._square, config.out_hidden_size, bias=True)

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(x.view(-1, *self.norm.normalized_shape)).view(-1, self._square)
        return self.out(F.gelu(self.wide(x)))


class VisionTower(NodeModule):
    def __init__(self, config: VisionConfig, preprocessing: Preprocessing) -> None:
        super().__init__()
        self._config = config
        width, side = config.hidden_size, config.patch_size
        self._mean = 255 * torch.tensor(preprocessing.mean, dtype=torch.float32)
        self._std = 255 * torch.tensor(preprocessing.std, dtype=torch.float32)
        # It holds the weights only: as patches do not overlap, a plain GEMM does the work.
        self.patch_embed = nn.Conv3d(3, width, (config.temporal_patch_size, side, side))
        self.pos_embed = Embedding(config.num_position_embeddings, width)
        theta = (config.rope_parameters or {}).get("rope_theta", 10_000.0)
        self._rotary = Rotary(width // config.num_heads // 2, {"rope_theta": theta})
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.depth))
        self.merger = Merger(config, is_tap=False)
        self.merger_list = nn.ModuleList(
            Merger(config, is_tap=True) for _ in config.deepstack_visual_indexes
        )

    def load(
        self, weights: Weights, prefix: str, merger: Mapping[str, str], ignore: tuple[str, ...]
    ) -> Self:
        """`merger` has what the checkpoint calls the parts of a `Merger`."""
        names = {"patch_embed.": "patch_embed.proj.", "mlp.fc": "mlp.linear_fc", **merger}
        return weights.load(self, names | {"^": prefix}, ignore)

    def encode(self, batch: Batch) -> list[Tensor]:
        """A view's `pixels` per row in, [tokens, (1 + taps) * out_hidden_size] out.

        Each token has its embedding first, and then what each tap gives.
        """
        most = _PATCHES_AT_ONCE * self._config.patch_size**2
        groups = split_by_size(batch["pixels"], lambda v: v.shape[1:3].numel(), most)
        return [row for views in groups for row in self._run(batch, views)]

    def _run(self, batch: Batch, views: list[Tensor]) -> tuple[Tensor, ...]:
        patches, learned, places = zip(*map(self._cut, views), strict=True)
        weight, lengths = self.patch_embed.weight.flatten(1), [len(part) for part in patches]
        x = F.linear(torch.cat(patches), weight, self.patch_embed.bias) + torch.cat(learned)
        # Half of a head's frequencies turn with the row, and half with the column.
        angles = self._rotary(torch.cat(places).view(1, -1))
        rotation = Rotation(angles.cos.view(len(x), -1), angles.sin.view(len(x), -1))
        attention, taps = batch.ragged("vit_attn", lengths), []
        tapped = self._config.deepstack_visual_indexes
        for number, block in enumerate(self.blocks):
            x = block(x, attention, rotation)
            if number in tapped:
                taps.append(self.merger_list[tapped.index(number)](x))
        tokens = [length // self._config.spatial_merge_size**2 for length in lengths]
        return torch.cat([self.merger(x), *taps], dim=1).split_with_sizes(tokens)

    def _cut(self, view: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Per patch: its pixels, its learned position, and its row and column."""
        side, frames = self._config.patch_size, self._config.temporal_patch_size
        rows, columns = view.shape[1] // side, view.shape[2] // side
        table = self.pos_embed.weight
        pixels = ((view - self._mean) / self._std).to(table.dtype).expand(frames, -1, -1, -1)
        patches = pixels.view(frames, rows, side, columns, side, 3).permute(1, 3, 5, 0, 2, 4)
        square = table.T.unflatten(1, (math.isqrt(len(table)), -1))[None].float()
        learned = F.interpolate(square, (rows, columns), mode="bilinear", align_corners=True)
        counts = (torch.arange(count, device=view.device) for count in (rows, columns))
        return (
            self._by_square(patches),
            self._by_square(learned[0].permute(1, 2, 0).to(table.dtype)),
            self._by_square(torch.stack(torch.meshgrid(*counts, indexing="ij"), dim=-1)),
        )

    def _by_square(self, grid: Tensor) -> Tensor:
        """[rows, columns, ...] to [patches, rest], with those that merge next to each other."""
        merge, patches = self._config.spatial_merge_size, grid.shape[0] * grid.shape[1]
        squares = grid.unflatten(1, (-1, merge)).unflatten(0, (-1, merge))
        return squares.transpose(1, 2).reshape(patches, -1)
