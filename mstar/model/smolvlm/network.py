"""The vision encoder and its projection into the decoder's embedding space."""

import torch
from torch import Tensor, nn

from mstar.layers import Batch, Embedding, Linear, NodeModule, Weights, mixes_adapters
from mstar.model.common.decoder.config import DecoderConfig
from mstar.model.common.decoder.network import Decoder
from mstar.model.common.siglip.network import Siglip
from mstar.model.smolvlm.config import Preprocessing, SmolVLMConfig


class VisionEncoder(NodeModule):
    def __init__(self, config: SmolVLMConfig, preprocessing: Preprocessing) -> None:
        super().__init__()
        vision, width = config.vision_config, config.vision_config.hidden_size
        self.side, self.merge = config.patches_per_side, config.scale_factor
        self.mean = torch.tensor(preprocessing.mean, dtype=torch.float32)[:, None, None]
        self.std = torch.tensor(preprocessing.std, dtype=torch.float32)[:, None, None]
        self.patch_embedding = nn.Conv2d(3, width, vision.patch_size, stride=vision.patch_size)
        self.position_embedding = Embedding(self.side**2, width)
        self.vision_model = Siglip(vision)
        self.projection = Linear(width * self.merge**2, config.text_config.hidden_size)

    @mixes_adapters
    def prefill(self, batch: Batch) -> Tensor:
        """One tile per row in, [rows, tokens per tile, decoder width] out."""
        positions = self.position_embedding.weight
        pixels = ((batch.stack("tile") / 255 - self.mean) / self.std).to(positions.dtype)
        x = (self.patch_embedding(pixels).flatten(2).transpose(1, 2) + positions).flatten(0, 1)
        x = self.vision_model(x, batch.ragged("vit_attn", [self.side**2] * len(batch)))
        # Each square of merge x merge patches becomes one token.
        cells = self.side // self.merge
        squares = x.view(len(batch), cells, self.merge, cells, self.merge, -1)
        return self.projection(squares.transpose(2, 3).reshape(len(batch), cells**2, -1))


def load_encoder(
    config: SmolVLMConfig, preprocessing: Preprocessing, weights: Weights
) -> VisionEncoder:
    names = {
        "^patch_": "model.vision_model.embeddings.patch_",
        "^position_": "model.vision_model.embeddings.position_",
        "^vision_model": "model.vision_model",
        "^projection": "model.connector.modality_projection.proj",
    }
    return weights.load(
        VisionEncoder(config, preprocessing), names, ("model.text_model.", "lm_head.")
    )


def load_decoder(config: DecoderConfig, weights: Weights) -> Decoder:
    others = ("model.vision_model.", "model.connector.")
    return Decoder.load(config, weights, "model.text_model.", ignore=others)
