"""The video encoder."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mstar.layers import Batch
from mstar.model.common.vjepa.config import Normalisation, VJepa2Config
from mstar.model.common.vjepa.latents import results
from mstar.model.common.vjepa.pixels import Cropper
from mstar.model.common.vjepa.stack import Attend, Stack


def within_rows(batch: Batch, name: str, lengths: list[int]) -> Attend:
    attention = batch.ragged(name, lengths)
    return lambda _, q, k, v: attention(q, k, v)


class Encoder(Stack):
    def __init__(
        self, config: VJepa2Config, normalisation: Normalisation, parts: Sequence[str]
    ) -> None:
        super().__init__(config, config.encoder, parts)
        tubelet = (config.tubelet_size, config.patch_size, config.patch_size)
        self.patch_embed = nn.Conv3d(3, config.hidden_size, tubelet)
        self._config = config
        self._crop = Cropper(config, normalisation)

    def encode(self, batch: Batch) -> list[Tensor]:
        """Per row, [tokens, width]."""
        frames, counts = self._frames(batch)
        per_step = self._config.tokens_per_step
        lengths = [count // self._config.tubelet_size * per_step for count in counts]
        return results(batch, self._encode_clips(batch, frames, lengths).split(lengths))

    def _frames(self, batch: Batch) -> tuple[Tensor, list[int]]:
        """Those of all rows together, and how many each row has."""
        dtype, clips = self.norm.weight.dtype, zip(batch["pieces"], batch["order"], strict=True)
        rows = [self._crop(pieces, order).to(dtype) for pieces, order in clips]
        return torch.cat(rows), [len(row) for row in rows]

    def _encode_clips(self, batch: Batch, frames: Tensor, lengths: list[int]) -> Tensor:
        """`frames` is [frames, 3, crop, crop], and `lengths` has each clip's count of tokens."""
        side, patch = self._config.side, self._config.patch_size
        cut = frames.view(-1, self._config.tubelet_size, 3, side, patch, side, patch)
        tubelets = cut.permute(0, 3, 5, 2, 1, 4, 6).reshape(sum(lengths), -1)
        # The convolution's windows do not overlap, which makes it a plain GEMM.
        x = F.linear(tubelets, self.patch_embed.weight.flatten(1), self.patch_embed.bias)
        places = torch.cat([torch.arange(length, device=x.device) for length in lengths])
        return self.transform(x, places, within_rows(batch, "vit_attn", lengths))
