"""The language model. Each layer has a twin for latent tokens, and the two share one attention."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mstar.layers import Batch, Linear, PagedAttention, RMSNorm, Rotation, Weights, refuse_lora
from mstar.layers.staging import upload
from mstar.model.bagel.config import WEIGHTS, BagelConfig
from mstar.model.bagel.guidance import Combiner, guided_step
from mstar.model.bagel.latents import OF_THE_VIT, LatentEmbedding
from mstar.model.common.decoder.network import Decoder

_TWINNED = (
    *(f"self_attn.{part}" for part in ("q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm")),
    "input_layernorm",
    "post_attention_layernorm",
    "mlp",
)


class _Lane:
    """The tokens of a step that go through one of the two sets of weights. None means all."""

    def __init__(self, x: Tensor, rotation: Rotation, only: Tensor | None = None) -> None:
        self._only = only
        self._rotation = Rotation(*map(self._own, rotation))
        self.x: Tensor = self._own(x)
        self.residual: Tensor | None = None

    def before_attention(self, layer: Any, attention: PagedAttention) -> Tensor:
        """Caches its keys and values, and gives its queries."""
        x, self.residual = layer.input_layernorm(self.x, self.residual)
        heads = layer.self_attn
        q, k, v = heads.qkv.heads(x, heads.head_dim)
        return attention.rotate_and_write(
            heads.layer, q, k, v, self._rotation, heads.head_norms, self._only
        )

    def after_attention(self, layer: Any, attended: Tensor) -> None:
        x = layer.self_attn.o_proj(self._own(attended))
        x, self.residual = layer.post_attention_layernorm(x, self.residual)
        self.x = layer.mlp(x)

    def _own(self, x: Tensor) -> Tensor:
        return x if self._only is None else x.index_select(0, self._only)


class LanguageModel(Decoder, Combiner):
    def __init__(self, config: BagelConfig) -> None:
        llm = config.llm
        super().__init__(llm)
        self._config = config
        for number, layer in enumerate(self.layers):
            layer.twin = self.build_layer(llm, number)
        self.norm_moe_gen = RMSNorm(llm.hidden_size, llm.rms_norm_eps)
        self.embed_latents = LatentEmbedding(config)
        self.llm2vae = Linear(llm.hidden_size, config.latent_width, bias=True)
        refuse_lora(self.embed_tokens)

    def forward(self, batch: Batch) -> Tensor:
        latent_token = next((token for token in batch["latent_token"] if token is not None), None)
        if latent_token is None:
            return super().forward(batch)
        # This waits for the device, once for each picture to edit.
        plain = (batch.tokens != latent_token).nonzero()[:, 0]
        return self._transform_latents(batch, batch.splice(self.embed_tokens(batch.tokens)), plain)

    def sample_noise(self, batch: Batch) -> list[Tensor]:
        side = self._config.latent_side
        sampled = batch.noise(side, side, self._config.latent_width)
        sizes = zip(sampled, batch["rows"], batch["columns"], strict=True)
        return [noise[:rows, :columns].clone() for noise, rows, columns in sizes]

    def flow(self, batch: Batch) -> list[Tensor]:
        return [latents - span * velocity for latents, [velocity], span in self._steps(batch)]

    def guided_flow(self, batch: Batch) -> list[Tensor]:
        rows = zip(self._steps(batch), batch["branches"], batch["guidance"], strict=True)
        return [guided_step(*step, branches, guidance) for step, branches, guidance in rows]

    def velocity(self, batch: Batch) -> list[Tensor]:
        return [only for [only] in self._velocities(batch, batch["latents"], batch["time"])]

    def _steps(self, batch: Batch) -> Iterator[tuple[Tensor, Sequence[Tensor], float]]:
        """Per row of a loop: its latents, their velocities, and the time to its next step."""
        times = [t[step : step + 2] for t, step in zip(batch["times"], batch.steps, strict=True)]
        velocities = self._velocities(batch, batch["carry"], [now for now, _ in times])
        return zip(batch["carry"], velocities, (now - then for now, then in times), strict=True)

    def _velocities(
        self, batch: Batch, latents: list[Tensor], times: list[float]
    ) -> list[list[Tensor]]:
        """Per row, one for each of its sequences, all in one forward."""
        table, blocks = self.embed_tokens.weight, []
        rows = zip(latents, times, batch["markers"], batch.sequence_counts, strict=True)
        for grid, time, (start, end), count in rows:
            blocks += [
                (table[start, None], self.embed_latents(grid, time), table[end, None])
            ] * count
        lengths = np.array([len(inner) + 2 for _, inner, _ in blocks])
        ends = lengths.cumsum()
        [markers] = upload([np.concatenate([ends - lengths, ends - 1])], batch.device)
        x = torch.cat([*itertools.chain.from_iterable(blocks)])
        output = self.llm2vae(self._transform_latents(batch, x, markers.long())).float()
        parts = iter(output.split_with_sizes(lengths.tolist()))
        return [
            [next(parts)[1:-1].view(grid.shape) for _ in range(count)]
            for grid, count in zip(latents, batch.sequence_counts, strict=True)
        ]

    def _transform_latents(self, batch: Batch, x: Tensor, plain: Tensor) -> Tensor:
        """The tokens at the indices `plain` are no latents, and their outputs mean nothing.

        They are few, so the twins take all tokens as they lie, and the other weights then replace
        the queries, keys and values of those. That spares gathering the many.
        """
        attention = batch.attention("attn")
        rotation = self.rotary(attention.positions)
        many, few = _Lane(x, rotation), _Lane(x, rotation, plain)
        for number, layer in enumerate(self.layers):
            q = many.before_attention(layer.twin, attention)
            q.index_copy_(0, plain, few.before_attention(layer, attention))
            attended = attention.read(number, q)
            many.after_attention(layer.twin, attended)
            few.after_attention(layer, attended)
        return self.norm_moe_gen(many.x, many.residual)[0]


def load_language_model(config: BagelConfig, weights: Weights) -> LanguageModel:
    prefix = "language_model.model."
    names = {
        "^": prefix,
        f"{prefix}lm_head": "language_model.lm_head",
        f"{prefix}llm2vae": "llm2vae",
        f"{prefix}embed_latents.": "",
    } | {f".twin.{part}.": f".{part}_moe_gen." for part in _TWINNED}
    return weights.load(LanguageModel(config), names, OF_THE_VIT, WEIGHTS)
