"""Classifier-free guidance, and the Euler step that it steers."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mstar.layers import Batch, NodeModule, Weights
from mstar.model.bagel.options import Guidance


def guided_step(
    latents: Tensor,
    velocities: Sequence[Tensor],
    span: float,
    branches: list[str],
    guidance: Guidance,
) -> Tensor:
    """`branches` names the velocities. One that is absent would have been the main one."""
    named = dict(zip(branches, velocities, strict=True))
    main, rescales_early = named["main"], guidance["renorm"] == "text_channel"
    mixed = torch.lerp(named.get("cfg_text", main), main, guidance["text_scale"])
    if rescales_early:
        mixed = _no_longer_than(mixed, main, guidance)
    if guidance["image_scale"] > 1:
        mixed = torch.lerp(named.get("cfg_img", main), mixed, guidance["image_scale"])
    if not rescales_early:
        mixed = _no_longer_than(mixed, main, guidance)
    return latents - span * mixed


def _no_longer_than(mixed: Tensor, main: Tensor, guidance: Guidance) -> Tensor:
    """Per token, or over the one picture."""
    across = None if guidance["renorm"] == "global" else -1
    allowed, length = (torch.linalg.vector_norm(x, dim=across, keepdim=True) for x in (main, mixed))
    return mixed * (allowed / (length + 1e-8)).clamp(guidance["renorm_min"], 1)


class Combiner(NodeModule):
    def combine(self, batch: Batch) -> list[Tensor]:
        names = ("latents", "velocities", "span", "branches", "guidance")
        return list(map(guided_step, *(batch[name] for name in names)))


def load_combiner(weights: Weights) -> Combiner:
    return Combiner()
