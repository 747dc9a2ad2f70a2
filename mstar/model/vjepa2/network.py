"""The masked predictor, and where transformers keeps its weights and the encoder's."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mstar.layers import Batch, Linear, Step, Weights
from mstar.model.common.vjepa.config import Normalisation, VJepa2Config
from mstar.model.common.vjepa.encoder import Encoder, within_rows
from mstar.model.common.vjepa.latents import results, rollout_step
from mstar.model.common.vjepa.stack import SEPARATE, Stack

_TRANSFORMERS_NAMES = {"^blocks.": "^layer.", ".attn.": ".attention.", "^norm.": "^layernorm."}
# The predictor has several mask tokens, and transformers and the makers both use this one.
_MASK_TOKEN = 1


class Predictor(Stack):
    def __init__(self, config: VJepa2Config) -> None:
        super().__init__(config, config.predictor, SEPARATE)
        width, self._per_step = config.pred_hidden_size, config.tokens_per_step
        self.embed = Linear(config.hidden_size, width, bias=True)
        self.mask_tokens = nn.Parameter(torch.empty(config.pred_num_mask_tokens, 1, 1, width))
        self.proj = Linear(width, config.hidden_size, bias=True)

    def fill(self, batch: Batch) -> list[Tensor]:
        """Per row, the latents at the places `target` from those at the places `context`."""
        places = batch["context"]
        seen = [latents[at] for latents, at in zip(batch["latents"], places, strict=True)]
        return results(batch, self._predict(batch, seen, places, batch["target"]))

    def extend(self, batch: Batch) -> Step:
        """One step more, from a window as long as the clip that slides over the predictions."""
        seen, places, targets = [], [], []
        for latents, made in zip(batch["latents"], batch["carry"], strict=True):
            length = len(latents)
            seen.append(torch.cat([latents, *(made or ())])[-length:])
            numbers = torch.arange(length + self._per_step, device=batch.device)
            places.append(numbers[:length])
            targets.append(numbers[length:])
        return rollout_step(batch, self._predict(batch, seen, places, targets))

    def _predict(
        self, batch: Batch, seen: list[Tensor], places: list[Tensor], targets: list[Tensor]
    ) -> Sequence[Tensor]:
        mask = self.mask_tokens[_MASK_TOKEN % len(self.mask_tokens), 0]
        known, wanted = [len(row) for row in seen], [len(row) for row in targets]
        tokens, numbers = [], []
        contexts = self.embed(torch.cat(seen).to(mask.dtype)).split(known)
        for context, at, target in zip(contexts, places, targets, strict=True):
            tokens += [context, mask.expand(len(target), -1)]
            numbers += [at, target]
        lengths = [sum(counts) for counts in zip(known, wanted, strict=True)]
        attend = within_rows(batch, "predictor_attn", lengths)
        rows = self.transform(torch.cat(tokens), torch.cat(numbers), attend).split(lengths)
        ends = [row[count:] for row, count in zip(rows, known, strict=True)]
        return self.proj(torch.cat(ends)).split(wanted)


def load_encoder(config: VJepa2Config, normalisation: Normalisation, weights: Weights) -> Encoder:
    names = {"^patch_embed.": "^embeddings.patch_embeddings.proj.", "^": "encoder."}
    encoder = Encoder(config, normalisation, SEPARATE)
    return weights.load(encoder, _TRANSFORMERS_NAMES | names, ignore=("predictor.",))


def load_predictor(config: VJepa2Config, weights: Weights) -> Predictor:
    names = {
        "^embed.": "^embeddings.predictor_embeddings.",
        "^mask_tokens": "^embeddings.mask_tokens",
        "^": "predictor.",
    }
    names = _TRANSFORMERS_NAMES | names
    return weights.shared(
        "predictor", lambda: weights.load(Predictor(config), names, ("encoder.",))
    )
