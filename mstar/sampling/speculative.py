"""Checks draft tokens, and so decides on the device how far each row advances.

A draft is accepted exactly when it is the token that sampling gives at its position. The noise
depends only on the seed and the position, so a reply is the same with drafts as without.
"""

import numpy as np
import torch

from mstar.layers.module import TokenModule
from mstar.layers.staging import to_host, upload
from mstar.sampling.base import Collect, SampledRows, non_finite
from mstar.sampling.sampler import Sampler
from mstar.scheduler.output import RowOutput


def verify_drafts(
    module: TokenModule, sampler: Sampler, draft_tokens: int, step: SampledRows, places: list[int]
) -> Collect:
    """For the rows at `places`, each of which has read its latest token and then its drafts."""
    rows, width = [step.rows[place] for place in places], 1 + draft_tokens
    pasts, lengths = np.array([(row.spans[0].past, row.spans[0].length) for row in rows]).T[
        ..., None
    ]
    # A row with fewer drafts repeats its last position, and no token equals a missing draft.
    offsets, guesses = np.minimum(np.arange(width), lengths - 1), np.full((len(rows), width), -1)
    for guess, row in zip(guesses, rows, strict=True):
        guess[: row.spans[0].length - 1] = (row.tokens or [])[1:]
    slots = [row.slot for row in rows for _ in range(width)]
    indices, drafts, metadata = upload(
        [
            (step.last_tokens[places, None] - lengths + 1 + offsets).ravel(),
            guesses,
            sampler.describe(slots, (pasts + offsets + 1).ravel().tolist()),
        ],
        sampler.device,
    )
    hidden = step.hidden.index_select(0, indices)
    tokens, is_finite = sampler.sample(module.logits(hidden), metadata).view(2, -1, width)
    right = (tokens == drafts).cumprod(1).sum(1)
    own = torch.arange(len(rows), device=sampler.device)
    proposed = module.propose(hidden[own * width + right], tokens[own, right])
    copies = [to_host(tensor) for tensor in (right + 1, tokens, is_finite, proposed)]

    def collect() -> list[RowOutput]:
        return [
            RowOutput(accepted=tokens[:count], drafts=drafts)
            if all(is_finite[:count])
            else non_finite()
            for count, tokens, is_finite, drafts in zip(*(c.tolist() for c in copies), strict=True)
        ]

    return collect
