"""The talker's head: a mixture of Gaussians over the codec's latent, and its quantiser."""

import itertools
import math

import torch
from torch import Tensor, nn

from mstar.layers import CodeSampler, GemmaRMSNorm, Linear
from mstar.model.common.codec.causal import parameter
from mstar.model.nemotron_duplex import gemma
from mstar.model.nemotron_duplex.config import MixtureConfig, SpeakerConfig, TalkerConfig

_ITERATIONS = 8


def plan_iterations(config: TalkerConfig) -> list[range]:
    """The codebooks that each iteration fixes. Iterations that fix none are left out."""
    books, power = config.num_quantizers, config.exponent
    left = [
        math.ceil(books * (1 - (n / _ITERATIONS) ** power) ** (1 / power))
        for n in range(_ITERATIONS)
    ]
    spans = (
        range(books - before, books - after) for before, after in itertools.pairwise([*left, 0])
    )
    return list(filter(None, spans))


class HeadLayer(nn.Module):
    def __init__(self, config: MixtureConfig, width: int) -> None:
        super().__init__()
        self.pre_norm = GemmaRMSNorm(width, config.eps)
        self.post_norm = GemmaRMSNorm(width, config.eps)
        self.mlp = gemma.MLP(width, config.intermediate_size)

    def forward(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        x, residual = self.pre_norm(x, residual)
        return self.post_norm(self.mlp(x))[0], residual


class MixtureHead(nn.Module):
    def __init__(self, speaker: SpeakerConfig) -> None:
        super().__init__()
        talker = speaker.tts_config
        config, width = talker.mog_head_config, talker.backbone_config.hidden_size
        self._speaker, self._config = speaker, config
        layers = [HeadLayer(config, width) for _ in range(config.num_layers)]
        self.mlp_stack = nn.ModuleList([*layers, GemmaRMSNorm(width, config.eps)])
        self.proj_logits = Linear(width, config.num_predictions)
        self.proj_mus = parameter(config.num_predictions * config.low_rank, width)
        self.low_mat = parameter(config.num_predictions, talker.latent_size, config.low_rank)
        self.proj_logs, self.proj_else = Linear(width, 1), Linear(width, talker.latent_size)

    def forward(self, states: Tensor, sample: CodeSampler, noise: Tensor) -> Tensor:
        """A float32 latent, from [rows, 2, width]: the states with the text and without."""
        x, residual = states.flatten(0, 1), None
        for layer in self.mlp_stack:
            x, residual = layer(x, residual)
        conditional, unconditional = x.view_as(states).unbind(1)
        x = conditional.add(
            conditional - unconditional, alpha=self._speaker.inference_guidance_scale
        )
        chosen = sample(self.proj_logits(x))
        to_rank = self.proj_mus.view(-1, self._config.low_rank, x.shape[1]).index_select(0, chosen)
        mean = self.low_mat.index_select(0, chosen) @ (to_rank @ x[:, :, None])
        spread = self.proj_logs(x).float().clamp(min=self._config.min_log_std).exp()
        offset = mean[:, :, 0].float().add(noise, alpha=self._speaker.inference_noise_scale)
        return torch.addcmul(self.proj_else(x).float(), offset, spread)


class Quantiser(nn.Module):
    """In float32, since the last codebooks hold differences that half precision would lose."""

    def __init__(self, books: int, size: int, width: int) -> None:
        super().__init__()
        self.books = parameter(books, size, width, dtype=torch.float32)

    def after_load(self) -> None:
        self._half_squares = self.books.square().sum(2) / 2

    def quantise(self, latent: Tensor, books: range) -> Tensor:
        codes = []
        for book in books:
            entries = self.books[book]
            codes.append(self._half_squares[book].addmm(latent, entries.T, alpha=-1).argmin(1))
            latent = latent - entries.index_select(0, codes[-1])
        return torch.stack(codes, dim=1)

    def look_up(self, codes: Tensor, first_book: int = 0) -> Tensor:
        books = torch.arange(first_book, first_book + codes.shape[1], device=codes.device)
        return self.books[books, codes].sum(1)
