"""How latents leave a node."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from mstar.layers import Batch, Step
from mstar.layers.staging import to_host


def for_client(latents: Tensor, dtype: str, pooled: bool) -> Tensor:
    """They run to tens of megabytes, so the device converts them and copies to pinned memory."""
    if pooled:
        latents = latents.mean(-2, dtype=torch.float32)
    return to_host(latents.to(getattr(torch, dtype)))


def results(batch: Batch, rows: Iterable[Tensor]) -> list[Tensor]:
    """A row with a `form` is for the client, and any other for a further node."""
    forms = zip(rows, batch["form"], strict=True)
    return [for_client(latents, **form) if form else latents for latents, form in forms]


def rollout_step(batch: Batch, predictions: Iterable[Tensor]) -> Step:
    """Each row carries its predictions so far. Those of the steps in `outputs` go to the client."""
    values: list[Any] = []
    items, done = [], []
    inputs = (batch[name] for name in ("carry", "outputs", "streams", "form"))
    for prediction, step, carry, (first, end), streams, form in zip(
        predictions, batch.steps, *inputs, strict=True
    ):
        made, is_last = (*(carry or ()), prediction), step + 1 == end
        is_whole = is_last and not streams
        values.append(for_client(torch.stack(made[first:]), **form) if is_whole else made)
        items.append(for_client(prediction, **form) if streams and step >= first else None)
        done.append(is_last)
    return Step(values, items, torch.tensor(done))
