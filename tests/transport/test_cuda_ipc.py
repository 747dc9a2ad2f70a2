import asyncio
import logging

import pytest
import torch

from mstar.transport.codec import INLINE_BYTES
from mstar.transport.cuda_ipc import ARENA_BYTES, CudaIpc
from tests.support.engines import engine_for, reply_to, wait_until_idle

pytestmark = pytest.mark.gpu


async def test_a_cache_moves_from_gpu_to_gpu(caplog, capfd):
    caplog.set_level(logging.INFO, "mstar")
    prompts = [[7 + i % 90 for i in range(length)] for length in (1, 128, 129, 700)]
    seeded = {"temperature": 1.0, "seed": 5, "max_output_tokens": 12, "ignore_eos": True}
    settings = {"dtype": "float32", "resources": {"kv_cache": {"max_num_pages": 256}}}

    async def tokens_from(layout):
        async with engine_for("llama", "tiny", layout, device="cuda", **settings) as engine:
            replies = [await reply_to(engine, raw=ids, **seeded) for ids in prompts]
            await wait_until_idle(engine)
        return [reply.token_ids for reply in replies]

    whole, split = await asyncio.gather(*map(tokens_from, ([], ["LLM:prefill", "LLM:decode"])))
    assert split == whole
    assert "worker 1: reading from worker 0 over CUDA IPC" in capfd.readouterr().err


def test_what_the_device_arena_takes_and_leaves():
    path = CudaIpc(torch.device("cuda", 0), lambda _: 0)
    strided = torch.randn(512, 1024, device="cuda", dtype=torch.bfloat16)[:, ::2]
    torch.cuda.synchronize()
    path.offer(strided, 1)
    offset, details = path.offer(strided, 1)
    # A process cannot open its own handle.
    path._opened[details[0]] = path._base
    assert offset == strided.nbytes
    assert torch.equal(path.read(offset, details), strided)
    for size, device in ((INLINE_BYTES, "cuda"), (ARENA_BYTES, "cuda"), (1 << 20, "cpu")):
        assert path.offer(torch.empty(size, dtype=torch.uint8, device=device), 1) is None
    assert path.blocks.used_bytes == 2 * strided.nbytes
