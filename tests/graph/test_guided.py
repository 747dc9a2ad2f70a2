import asyncio

import numpy as np
import pytest
import torch

from tests.support.engines import DEVICES, chunks_of, engine_for, wait_until_idle
from tests.toys.guided import LATENT_TOKENS, PICTURE, SYSTEM, guide

LAYOUTS = {
    "one worker": {},
    "flow apart": {"layout": ["LLM:prefill,decode", "LLM:image_gen"]},
    "a worker per branch": {"layout": ["LLM combine_cfg", "LLM_cfg_img", "LLM_cfg_text"]},
    "sequence parallel": {
        "node_groups": [{"node_names": ["LLM"], "ranks": [0, 1], "sp_size": 2}],
        "rank_devices": {1: 0},
    },
}


def velocity(reference, latent, ids, with_picture):
    """transformers on the whole sequence, with the blocks' mask and positions written out."""
    blocks = [torch.tensor(PICTURE)] * with_picture
    embed = reference.get_input_embeddings()
    pieces = [embed(torch.tensor(ids)), *map(embed, blocks), latent]
    positions = torch.arange(len(ids))
    for index, piece in enumerate(pieces[1:]):
        positions = torch.cat([positions, torch.full([len(piece)], len(ids) + index)])
    hidden = reference.model(
        inputs_embeds=torch.cat(pieces)[None],
        position_ids=positions[None],
        attention_mask=(positions[:, None] >= positions)[None, None],
    )
    return hidden.last_hidden_state[0, -LATENT_TOKENS:]


def expected_latent(reference, latent, ids, steps, scale):
    for _ in range(steps):
        contexts = [(SYSTEM + ids, True), (SYSTEM + ids, False), (SYSTEM, False)]
        latent = guide(latent, [velocity(reference, latent, *c) for c in contexts], scale)
    return latent


def tensors(chunks):
    return [
        torch.tensor(np.frombuffer(chunk.data, "<f4").reshape(chunk.metadata["shape"]))
        for chunk in chunks
        if chunk.data
    ]


@pytest.fixture(scope="module")
def noise_by_seed():
    return {}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", LAYOUTS)
async def test_guidance_matches_transformers(tiny_llama, noise_by_seed, layout, device):
    folder, reference = tiny_llama
    # With the 20 system tokens, these fork one short of a page's end, on it, and past it.
    cases = [(list(range(50, 50 + n)), 1 + n % 3, n / 10) for n in (1, 11, 12, 13, 40)]
    model = "tests.toys.guided:Guided"
    async with engine_for(
        model, folder, device=device, max_batch_tokens=16, **LAYOUTS[layout]
    ) as engine:
        asked = [
            chunks_of(engine, raw=ids, seed=seed, steps=steps, scale=scale)
            for seed, (ids, steps, scale) in enumerate(cases)
        ]
        replies = await asyncio.gather(*asked)
        stats = await wait_until_idle(engine)
    assert all(max(worker.largest_batch.values()) > 1 for worker in stats.workers.values())
    for seed, (case, chunks) in enumerate(zip(cases, replies, strict=True)):
        noise, latent = tensors(chunks)
        assert torch.equal(noise_by_seed.setdefault(seed, noise), noise)
        expected = expected_latent(reference, noise, *case)
        assert (latent - expected).norm() / expected.norm() < (1e-5 if device == "cpu" else 0.05)
    assert not torch.equal(noise_by_seed[0], noise_by_seed[1])
