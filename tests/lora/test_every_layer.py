"""An adapter on every layer that takes one equals the same change made to the weights as they load.

This finds a layer whose weight a family reads or rewrites without `refuse_lora`.
"""

import asyncio
import itertools
import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from mstar.layers.loading import weights
from mstar.protocol import Media
from mstar.registry import find_family
from tests.support.asking import OPTION_SETS, Ask, pixels
from tests.support.engines import chunks_of, engine_for

pytestmark = pytest.mark.slow

OPTIONS = OPTION_SETS[1] | {"temperature": 0, "max_output_tokens": 3, "logprobs": 0}
OPTIONS |= {"num_timesteps": 2, "width": 64, "height": 64, "subtalker_temperature": 0}
# The others are in test_families.py.
FAMILIES = ["bagel", "nemotron_duplex", "qwen3_5_moe", "qwen3_asr", "qwen3_omni", "qwen3_vl"]
FAMILIES += ["vjepa2", "vjepa2_ac"]


async def answer(engine, family, adapter):
    """Per modality, all the numbers of the reply."""
    ask, numbers = Ask.fitting(family, find_family(family), OPTIONS), []
    parts = [*(Media(kind, file) for kind, file in ask.files.items()), *[ask.text] * bool(ask.text)]
    for modality in engine.model.output_modalities[: 1 if "vjepa" in family else None]:
        options = {
            name: value
            for name, value in ask.options.items()
            if engine.model.options_type.output_of(name) in (None, modality)
        }
        own = []
        for chunk in await chunks_of(
            engine, *parts, outputs=[modality], adapter=adapter, **options
        ):
            if modality == "text":
                for token, entry in itertools.zip_longest(chunk.token_ids, chunk.logprobs):
                    own += [token, entry.chosen] if entry else [token]
            elif chunk.data and modality == "image":
                own += list(np.frombuffer(pixels(chunk.data), np.uint8) / 512)
            elif chunk.data and modality == "audio":
                own += list(np.frombuffer(chunk.data, "<i2") / 32767)
            elif chunk.data:
                own += list(np.frombuffer(chunk.data, chunk.metadata["dtype"]))
        numbers.append(own)
    return np.concatenate(numbers)


@pytest.mark.parametrize("family", FAMILIES)
async def test_it_equals_the_merged_weights(family, tmp_path, monkeypatch):
    randomise, loaded, changes, saved = weights._randomise, {}, {}, {}

    def randomise_and_merge(key, shard):
        randomise(key, shard)
        loaded[key.removesuffix(".weight")] = shard.shape
        if (change := changes.get(key.removesuffix(".weight"))) is not None:
            shard.target.add_(change[shard.index].reshape(shard.target.shape))

    monkeypatch.setattr(weights, "_randomise", randomise_and_merge)
    config = {"max_concurrent_requests": 4, "max_loras": 1, "max_lora_rank": 2}
    async with engine_for(family, "tiny", allow_runtime_lora=True, **config) as engine:
        layers = {n: shape for n, shape in engine._conductor.adapters._layers.items() if shape}
        is_tied, generator = bool(layers.keys() - loaded.keys()), torch.Generator().manual_seed(0)
        for name, (outputs, inputs) in layers.items():
            is_table = name.endswith("embed_tokens")
            if len(loaded.get(name, ())) == 2 and not (is_tied and is_table):
                a = (
                    torch.randn(2, inputs, generator=generator)
                    / (outputs if is_table else inputs) ** 0.5
                )
                b = torch.randn(outputs, 2, generator=generator) / 4
                changes[name] = (b @ a).T if is_table else b @ a
                saved |= {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}
        save_file(saved, tmp_path / "adapter_model.safetensors")
        (tmp_path / "adapter_config.json").write_text(json.dumps({"r": 2, "lora_alpha": 2}))
        await engine.load_adapter("all", str(tmp_path))
        adapted, base = await asyncio.gather(*(answer(engine, family, n) for n in ("all", None)))
    async with engine_for(family, "tiny", **config) as engine:
        merged = await answer(engine, family, None)
    np.testing.assert_allclose(adapted, merged, atol=3e-3)
    assert base.shape != merged.shape or abs(base - merged).max() > 0.03
