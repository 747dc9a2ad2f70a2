"""The Thinker, and the encoders that feed it."""

from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mstar.distributed.parallel import current_parallel
from mstar.layers import (
    Batch,
    PagedAttention,
    Rotary,
    Rotation,
    Weights,
    refuse_lora,
)
from mstar.layers.staging import upload
from mstar.model.common.moe.config import SparseConfig
from mstar.model.common.qwen_audio import network as asr
from mstar.model.common.qwen_vision.config import Preprocessing
from mstar.model.common.qwen_vision.deepstack import DeepStackDecoder
from mstar.model.common.qwen_vision.network import VisionTower
from mstar.model.common.qwen_vision.positions import UNIT
from mstar.model.qwen3_omni.config import Config, ThinkerConfig

MERGER_NAMES = {".norm.": ".ln_q.", ".wide.": ".mlp.0.", ".out.": ".mlp.2."}
_HEAD = "thinker.lm_head."


class Prefixes(NamedTuple):
    """Of each node's weights. The defaults are the published ones."""

    text: str = "thinker.model."
    audio: str = "thinker.audio_tower."
    vision: str = "thinker.visual."
    talker: str = "talker."
    code2wav: str = "code2wav."

    @classmethod
    def of(cls, weights: Weights) -> Self:
        """A state dict of transformers 5, which has stacked experts, nests the first three."""
        nested = [f"thinker.model.{part}." for part in ("language_model", "audio_tower", "visual")]
        return cls(*nested) if weights.has(f"{nested[0]}norm.weight") else cls()

    def all_but(self, own: str) -> tuple[str, ...]:
        """Those of the other nodes."""
        others = tuple(part for part in self if part != own)
        return others if own == self.text else (*others, _HEAD)


class FractionalRotary(Rotary):
    """For the six axes of a `Timeline`."""

    def __call__(self, positions: Tensor) -> Rotation:
        whole, with_fraction = positions.float().chunk(2)
        return super().__call__(torch.lerp(whole, with_fraction, 1 / UNIT))


class Thinker(DeepStackDecoder):
    """The Talker needs the state of media tokens halfway up. That goes into spare layers of the
    cache, so it is there after a prefix hit, a move or a preemption like any key or value.
    """

    attention_name = "thinker_attn"

    def __init__(self, text: SparseConfig, omni: Config) -> None:
        super().__init__(text, omni.thinker_config.taps)
        thinker = self._config = omni.thinker_config
        self.rotary = FractionalRotary(text.head_size, text.rope)
        self._kept_after = omni.talker_config.accept_hidden_layer
        self._group = current_parallel().tensor
        self._own_heads = self._group.partition(text.kv_heads, "KV heads")
        self._spare = range(len(self.layers), len(self.layers) + thinker.spare_layers)
        # The Talker keeps a projected copy.
        refuse_lora(self.embed_tokens)

    def after_layer(
        self, number: int, attention: PagedAttention, x: Tensor, residual: Tensor
    ) -> None:
        if number + 1 == self._kept_after:
            self._keep(attention, x + residual)

    def recall(self, batch: Batch) -> tuple[Tensor, ...]:
        """Per row, the kept states of the tokens at `indices`."""
        text, attention = self._config.text_config, batch.attention("thinker_attn")
        counts = [len(indices) for indices in batch["indices"]]
        places = np.repeat(np.arange(len(batch)), counts), np.concatenate(batch["indices"])
        own = torch.stack([x for n in self._spare for x in attention.look_up(n, *places)], dim=1)
        # Ranks beyond the number of heads hold copies.
        heads = self._group.gather(own, dim=2)[:, :, :: max(1, self._group.size // text.kv_heads)]
        return heads.flatten(1)[:, : text.hidden_size].split_with_sizes(counts)

    def _keep(self, attention: PagedAttention, state: Tensor) -> None:
        text, own = self._config.text_config, self._own_heads
        shape = (len(self._spare), 2, text.kv_heads, text.head_size)
        if missing := int(np.prod(shape)) - text.hidden_size:
            state = F.pad(state, (0, missing))
        parts = state.unflatten(1, shape)[..., own.start : own.stop, :]
        for layer, part in zip(self._spare, parts.unbind(1), strict=True):
            attention.write(layer, *part.unbind(1))


class AudioEncoder(asr.AudioEncoder):
    def __init__(self, config: ThinkerConfig) -> None:
        super().__init__(config.audio_config)
        self._padding = config.taps * config.audio_config.output_dim

    def encode(self, batch: Batch) -> list[Tensor]:
        """As wide as the vision tower's results, with nothing for the taps to add."""
        return [F.pad(row, (0, self._padding)) for row in self.prefill(batch)]


class VisionEncoder(VisionTower):
    def interleave(self, batch: Batch) -> list[Tensor]:
        """Per row, the tokens of all its `parts` in `order`."""
        orders = upload([np.array(order) for order in batch["order"]], batch.device)
        return [
            torch.cat(parts)[order] for parts, order in zip(batch["parts"], orders, strict=True)
        ]


def load_thinker(config: Config, weights: Weights) -> Thinker:
    text, at = config.thinker_config.text_config, Prefixes.of(weights)
    return Thinker.load(text, weights, at.text, _HEAD, at.all_but(at.text), omni=config)


def load_audio_encoder(config: ThinkerConfig, weights: Weights) -> AudioEncoder:
    at = Prefixes.of(weights)
    return weights.load(
        AudioEncoder(config), asr.LAYER_NAMES | {"^": at.audio}, at.all_but(at.audio)
    )


def load_tower(config: ThinkerConfig, pixels: Preprocessing, weights: Weights) -> VisionEncoder:
    tower, at = VisionEncoder(config.vision_config, pixels), Prefixes.of(weights)
    return tower.load(weights, at.vision, MERGER_NAMES, at.all_but(at.vision))
