"""The ViT, which reads a picture of any shape, and its projection into the language model."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mstar.layers import Batch, Linear, NodeModule, Weights
from mstar.model.bagel.config import WEIGHTS, BagelConfig
from mstar.model.bagel.grids import PositionTable, to_patches, to_signed
from mstar.model.common.siglip.network import Siglip


class PatchEncoder(NodeModule):
    def __init__(self, config: BagelConfig) -> None:
        super().__init__()
        vit, width = config.vit, config.llm.hidden_size
        self._patch = vit.patch_size
        self.patch_embedding = Linear(3 * vit.patch_size**2, vit.hidden_size, bias=True)
        self.position_embedding = PositionTable(config.vit_side, vit.hidden_size)
        self.vision_model = Siglip(vit)
        self.connector = nn.ModuleDict(
            {"fc1": Linear(vit.hidden_size, width, True), "fc2": Linear(width, width, True)}
        )
        self.vit_pos_embed = PositionTable(config.vit_side, width)

    def encode(self, batch: Batch) -> list[Tensor]:
        """Per row, a picture's pixels in and [tokens, width] out."""
        grids = [to_patches(pixels, self._patch) for pixels in batch["pixels"]]
        lengths = [grid.shape[0] * grid.shape[1] for grid in grids]
        positions = torch.cat([self.position_embedding(grid) for grid in grids])
        patches = to_signed(torch.cat([grid.flatten(0, 1) for grid in grids]), positions.dtype)
        x = self.patch_embedding(patches) + positions
        x = self.vision_model(x, batch.ragged("vit_attn", lengths))
        x = self.connector["fc2"](F.gelu(self.connector["fc1"](x), approximate="tanh"))
        rows = zip(x.split_with_sizes(lengths), grids, strict=True)
        return [tokens + self.vit_pos_embed(grid) for tokens, grid in rows]


def load_patch_encoder(config: BagelConfig, weights: Weights) -> PatchEncoder:
    embeddings = "vit_model.vision_model.embeddings."
    names = {
        "^patch_": f"{embeddings}patch_",
        "^position_embedding.pos_embed": f"{embeddings}position_embedding.weight",
        "^vision_model": "vit_model.vision_model",
    }
    others = ("language_model.", "vae2llm.", "llm2vae.", "time_embedder.", "latent_pos_embed.")
    return weights.load(PatchEncoder(config), names, others, WEIGHTS)
