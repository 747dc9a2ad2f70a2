"""Finite weights can still overflow. The request that they overflow on must fail, and no other."""

import asyncio

import numpy as np
import pytest

from mstar.engine.outputs.processor import _PROCESSORS
from mstar.engine.run import Output
from mstar.errors import RequestError
from tests.support.checkpoints import greedy, write_tiny_decoder
from tests.support.engines import DEVICES, engine_for, reply_to, wait_until_idle

OVERFLOWS = 7


@pytest.mark.parametrize("device", DEVICES)
async def test_non_finite_logits_fail_their_request_alone(tmp_path, device):
    reference = write_tiny_decoder(tmp_path, "llama", tie_word_embeddings=False)
    # Only one token has anything in the first channel, which the first layer then magnifies.
    reference.model.embed_tokens.weight[:, 0] = 0
    reference.model.embed_tokens.weight[OVERFLOWS, 0] = 100
    reference.model.layers[0].input_layernorm.weight[0] = 3e38
    reference.save_pretrained(tmp_path, max_shard_size="500KB")
    good, bad = [1, 2, 3], [1, OVERFLOWS, 3]
    schema = {"type": "json_schema", "json_schema": {"schema": {"type": "string"}}}
    async with engine_for("llama", tmp_path, device=device) as engine:
        alone = await reply_to(engine, raw=good, max_output_tokens=10)
        asked = [(bad, {}), (bad, {"temperature": 1.0, "logprobs": 2}), (good, {})]
        asked.insert(0, (bad, {"response_format": schema}))
        *errors, reply = await asyncio.gather(
            *(reply_to(engine, raw=ids, max_output_tokens=10, **more) for ids, more in asked),
            return_exceptions=True,
        )
        await wait_until_idle(engine)
    assert [(e.status, "logits are NaN or infinite" in str(e)) for e in errors] == [(500, True)] * 3
    assert len(reply.token_ids) == len(alone.token_ids) == 10
    if device == "cpu":
        assert reply.token_ids == greedy(reference, good, 10)


@pytest.mark.parametrize("modality", ["audio", "action"])
def test_non_finite_sound_and_actions_are_not_sent(modality):
    with pytest.raises(RequestError, match="NaN or infinite"):
        _PROCESSORS[modality](None).encode(Output(modality, {}), np.array([0.0, np.nan]))
