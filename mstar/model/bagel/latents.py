"""Between pixels, latents and the language model's embeddings. Latents are float32 grids."""

import math

import torch
from torch import Tensor, nn

from mstar.layers import Batch, Linear, NodeModule, Weights
from mstar.layers.staging import to_device
from mstar.model.bagel.autoencoder import build_decoder, build_encoder
from mstar.model.bagel.config import AUTOENCODER_WEIGHTS, WEIGHTS, BagelConfig
from mstar.model.bagel.grids import PositionTable, from_patches, to_patches, to_signed

_TIME_FREQUENCIES = 128
# The weights of the ViT's node.
OF_THE_VIT = ("vit_model.", "connector.", "vit_pos_embed.")


class LatentEmbedding(nn.Module):
    def __init__(self, config: BagelConfig) -> None:
        super().__init__()
        width = config.llm.hidden_size
        self.vae2llm = Linear(config.latent_width, width, bias=True)
        self.latent_pos_embed = PositionTable(config.latent_side, width)
        mlp = nn.Sequential(
            Linear(2 * _TIME_FREQUENCIES, width, True), nn.SiLU(), Linear(width, width, True)
        )
        self.time_embedder = nn.ModuleDict({"mlp": mlp})
        exponents = torch.arange(_TIME_FREQUENCIES, dtype=torch.float32) / _TIME_FREQUENCIES
        self._frequencies = torch.exp(-math.log(10_000) * exponents)[None]

    def forward(self, latents: Tensor, time: float) -> Tensor:
        """[tokens, width]. `time` is 1 for pure noise, and 0 for a picture."""
        positions, angles = self.latent_pos_embed(latents), time * self._frequencies
        waves = torch.cat([angles.cos(), angles.sin()], 1).to(positions.dtype)
        x = self.vae2llm(latents.flatten(0, 1).to(positions.dtype))
        return x + self.time_embedder["mlp"](waves) + positions


class LatentEncoder(NodeModule):
    def __init__(self, config: BagelConfig, weights: Weights) -> None:
        super().__init__()
        self._config, self._dtype = config, weights.dtype
        self.encoder = weights.load(
            build_encoder(config.vae), {"^": "encoder."}, ("decoder.",), AUTOENCODER_WEIGHTS
        )
        others = ("language_model.", "llm2vae.", *OF_THE_VIT)
        self.embed = weights.load(LatentEmbedding(config), ignore=others, file=WEIGHTS)

    def encode(self, batch: Batch) -> list[Tensor]:
        return list(map(self._encode, batch["pixels"], batch["seed"]))

    def _encode(self, pixels: Tensor, seed: int) -> Tensor:
        x, vae = to_signed(pixels, self._dtype).permute(2, 0, 1).contiguous(), self._config.vae
        mean, log_variance = self.encoder(x[None])[0].float().chunk(2)
        noise = torch.randn(mean.shape, generator=torch.Generator().manual_seed(seed))
        sampled = mean + (log_variance / 2).exp() * to_device(noise, mean.device)
        latents = (vae.scale_factor * (sampled - vae.shift_factor)).permute(1, 2, 0)
        return self.embed(to_patches(latents, self._config.latent_patch), 0.0)


class LatentDecoder(NodeModule):
    def __init__(self, config: BagelConfig, weights: Weights) -> None:
        super().__init__()
        self._config, self._dtype = config, weights.dtype
        self.decoder = weights.load(
            build_decoder(config.vae), {"^": "decoder."}, ("encoder.",), AUTOENCODER_WEIGHTS
        )

    def decode(self, batch: Batch) -> list[Tensor]:
        return list(map(self._decode, batch["latents"]))

    def _decode(self, grid: Tensor) -> Tensor:
        vae = self._config.vae
        latents = from_patches(grid, self._config.latent_patch) / vae.scale_factor
        x = (latents + vae.shift_factor).to(self._dtype).permute(2, 0, 1).contiguous()
        signed = self.decoder(x[None])[0].float().permute(1, 2, 0)
        # As bytes, such pixels would pass for a black picture.
        if not signed.isfinite().all():
            raise FloatingPointError("the picture's pixels are NaN or infinite")
        return ((signed + 1) * 127.5).clamp(0, 255).byte().contiguous()
