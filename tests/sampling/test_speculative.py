"""A row advances by as many tokens as the device accepts, and its reply stays the same."""

import asyncio
import itertools
import shutil

import pytest
import torch

from tests.support.checkpoints import VOCAB
from tests.support.engines import DEVICES, engine_for, reply_to, wait_until_idle

LONG = {"ignore_eos": True, "max_output_tokens": 41}
CASES = [
    ([1, 2, 3], LONG),
    ([4] * 20, LONG | {"temperature": 1.0, "seed": 1}),
    ([5, 6], LONG | {"temperature": 1.0, "seed": 2, "repetition_penalty": 1.5}),
]


async def ask(engine, prompt, options):
    reply = await reply_to(engine, raw=prompt, **options)
    return reply.token_ids, reply.finish_reason


@pytest.mark.parametrize("device", DEVICES)
async def test_drafts_save_steps_and_change_nothing(tiny_llama, tmp_path, device):
    config = {"device": device, "dtype": "float32", "resources": {"kv_cache": {"max_num_pages": 6}}}
    async with engine_for("llama", tiny_llama[0], **config) as engine:
        expected = [await ask(engine, *case) for case in CASES]
        stop = {"max_output_tokens": 41, "stop_token_ids": [expected[0][0][7]]}
        cases = [*CASES, (CASES[0][0], stop)]
        cases.insert(0, (CASES[0][0], stop | {"min_tokens": 12}))
        expected = [await ask(engine, *cases[0]), *expected, await ask(engine, *cases[-1])]
        assert len(expected[0][0]) >= 12
    # The drafts are right but for every fifth token, and where a token recurs.
    following = torch.zeros(VOCAB, dtype=torch.long)
    for tokens, _ in expected:
        for index, (token, successor) in enumerate(itertools.pairwise(tokens)):
            following[token] = successor if index % 5 else 0
    shutil.copytree(tiny_llama[0], tmp_path, dirs_exist_ok=True)
    torch.save(following, tmp_path / "following.pt")

    async with engine_for("tests.toys.drafter:Drafter", tmp_path, **config) as engine:
        assert await ask(engine, *cases[2]) == expected[2]
        assert 11 < (await wait_until_idle(engine)).workers[0].steps < 30
        assert await asyncio.gather(*(ask(engine, *case) for case in cases)) == expected
        assert (await wait_until_idle(engine)).workers[0].counters["recomputes"]
