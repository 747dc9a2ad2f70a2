"""SigLIP, and its projection into the prefix's embedding space."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mstar.layers import Batch, Capture, Embedding, Linear, NodeModule
from mstar.layers.attention.dense import DenseRaggedAttention
from mstar.model.common.siglip.network import Siglip
from mstar.model.pi05.config import Pi05Config

# More go in turns, since SDPA may stop to build a kernel for a shape that is new to it.
_CAPTURED_PICTURES = (1, 2, 3, 4, 6, 8, 10, 12, 14, 16)


class VisionEncoder(NodeModule):
    def __init__(self, config: Pi05Config) -> None:
        super().__init__()
        vision, width = config.vision, config.vision.hidden_size
        self._side, self._patch = vision.image_size, vision.patch_size
        self.patch_embedding = nn.Conv2d(3, width, vision.patch_size, stride=vision.patch_size)
        self.position_embedding = Embedding(config.tokens_per_camera, width)
        self.siglip = Siglip(vision)
        self.projection = Linear(width, config.language.hidden_size, bias=True)

    def captures(self) -> list[Capture]:
        black = torch.zeros(self._side, self._side, 3, dtype=torch.uint8)
        return [Capture(self._encode, (black,), sizes=_CAPTURED_PICTURES)]

    def prefill(self, batch: Batch) -> list[Tensor]:
        """Per row, all its cameras in and [their tokens, the prefix's width] out."""
        turns = torch.cat(batch["pixels"]).split(_CAPTURED_PICTURES[-1])
        encoded = torch.cat([batch.replay(self._encode, pixels) for pixels in turns])
        return [row.flatten(0, 1) for row in encoded.split(list(map(len, batch["pixels"])))]

    def _encode(self, batch: Batch, pixels: Tensor) -> Tensor:
        positions, cells = self.position_embedding.weight, self._side // self._patch
        # As a GEMM, the convolution needs no choice of algorithm for each batch size.
        grid = (pixels / 127.5 - 1).view(len(pixels), cells, self._patch, cells, self._patch, 3)
        patches = grid.to(positions.dtype).permute(0, 1, 3, 5, 2, 4).flatten(3).flatten(1, 2)
        x = F.linear(patches, self.patch_embedding.weight.flatten(1), self.patch_embedding.bias)
        x = (x + positions).flatten(0, 1)
        # FlashInfer has no kernel for SigLIP's heads of 72.
        attention = DenseRaggedAttention()
        attention.plan([len(positions)] * len(pixels))
        return self.projection(self.siglip(x, attention)).unflatten(0, (len(pixels), -1))
