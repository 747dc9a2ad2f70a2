"""The GPU's fast path: FlashInfer, Triton kernels and CUDA graphs, in bfloat16."""

import asyncio
import random

import pytest
import torch

from mstar.config.schema import parse_config
from mstar.deployment import Deployment
from mstar.engine.download import fetch
from mstar.scheduler.dataflow import Dataflow
from mstar.scheduler.scheduler import Scheduler
from mstar.transport import messages as wire
from mstar.worker.loader import load_rank
from tests.support.checkpoints import VOCAB, WHISPER, write_tiny_decoder
from tests.support.engines import engine_for, reply_to, wait_until_idle
from tests.support.http import client_of
from tests.support.samples import words

pytestmark = pytest.mark.gpu

FLASHINFER = {"backend": "flashinfer"}
# Each is a prompt length and a number of steps, so that batches shrink through several buckets.
SHAPES = [(1, 40), (15, 3), (16, 30), (17, 9), (140, 20), (300, 14), (5, 1), (64, 25), (31, 6)]


@torch.inference_mode()
def forced_logprobs(folder, texts, **config):
    """Per text, the whole distribution at each step that follows its prompt."""
    config = parse_config({"model": "llama", "max_concurrent_requests": 16} | config)
    loaded, sent = load_rank(Deployment(config, fetch(str(folder), None)), 0, folder, print), []
    dataflow = Dataflow(0, loaded.pools, lambda _, message: sent.append(message))
    scheduler = Scheduler(dataflow, loaded.limits, 128)
    for request, (prompt, following) in enumerate(texts):
        calls = [
            wire.Call(
                result=10 + index, node="LLM", forward=None, seed=0, inputs={}, refs={},
                segments=[wire.SegmentUse(1, "kv_cache", len(ids), True, True, len(ids), None)],
                tokens=ids, sampling=wire.Sampling(logprobs=VOCAB), emit=2, first_index=index,
            )
            for index, ids in enumerate([prompt, *([token] for token in following)])
        ]  # fmt: skip
        dataflow.handle(wire.Submit(request, [*calls, wire.RouteStream(2, [-1], None)]))
    while plan := scheduler.schedule():
        scheduler.update_from_output(loaded.runner.collect(loaded.runner.launch(plan)))
    sent.sort(key=lambda items: (items.request, items.index))
    rows = [[value for _, value in sorted(items.logprobs[0].top)] for items in sent]
    return torch.tensor(rows), loaded.runner.captured_steps


def relative_error(logprobs, expected):
    """Per step. Logits are log-probabilities up to a constant, so each row is centred."""
    actual, expected = (x - x.mean(1, keepdim=True) for x in (logprobs, expected))
    return (actual - expected).norm(dim=1) / expected.norm(dim=1)


@pytest.mark.parametrize("backend", ["flashinfer", "triton"])
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_captured_logits_match_the_eager_path(tmp_path, family, backend):
    reference = write_tiny_decoder(tmp_path, family, head_dim=128)
    ids = random.Random(0)
    texts = [[ids.choices(range(VOCAB), k=count) for count in shape] for shape in SHAPES]
    exact = torch.cat([reference(torch.tensor([p + f])).logits[0, len(p) - 1 :] for p, f in texts])
    captured, replays = forced_logprobs(tmp_path, texts, resources={"attn": {"backend": backend}})
    eager, no_replays = forced_logprobs(tmp_path, texts, resources={"attn": {"backend": "dense"}})
    assert (replays >= 30, no_replays) == (True, 0)
    # The yardstick is what bfloat16 costs transformers itself.
    rounded = reference.to("cuda", torch.bfloat16)
    theirs = [rounded(torch.tensor([p + f]).cuda()).logits[0, len(p) - 1 :] for p, f in texts]
    tolerance = relative_error(torch.cat(theirs).float().cpu(), exact)
    errors = [relative_error(captured, other) for other in (eager, exact)]
    print(
        "worst errors: to eager, to float32, transformers'",
        *(e.max() for e in (*errors, tolerance)),
    )
    for error in errors:
        assert error.mean() < 1.25 * tolerance.mean()
        assert error.max() < 1.5 * tolerance.max()


async def test_running_ahead_in_graphs_feeds_back_the_right_tokens(tiny_llama):
    folder, reference = tiny_llama
    prompts = [random.Random(length).choices(range(VOCAB), k=length) for length, _ in SHAPES]
    options = {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.2, "ignore_eos": True}
    async with engine_for("llama", folder, device="cuda", resources={"attn": FLASHINFER}) as engine:
        replies = await asyncio.gather(
            *(
                reply_to(engine, raw=ids, max_output_tokens=8 * steps, logprobs=0, **options)
                for ids, (_, steps) in zip(prompts, SHAPES, strict=True)
            )
        )
        assert (await wait_until_idle(engine)).workers[0].captured_steps > 300
    for ids, reply in zip(prompts, replies, strict=True):
        logits = reference(torch.tensor([ids + reply.token_ids])).logits[0, len(ids) - 1 : -1]
        expected = logits.log_softmax(1).gather(1, torch.tensor(reply.token_ids)[:, None])[:, 0]
        assert [entry.chosen for entry in reply.logprobs] == pytest.approx(
            expected.tolist(), abs=0.3
        )


@pytest.mark.slow
async def test_whisper_transcribes_over_http(clips):
    resources = dict.fromkeys(("attn", "cross_attn", "encoder_attn"), FLASHINFER)
    engine = engine_for("whisper", WHISPER, device="cuda", resources=resources)
    async with engine, client_of(engine) as client:

        async def transcribe(path):
            response = await client.post(
                "/v1/audio/transcriptions", files={"file": path.read_bytes()}
            )
            return words(response.json()["text"])

        expected = [words(transcript) for _, transcript in clips]
        assert [await transcribe(path) for path, _ in clips] == expected
        assert await asyncio.gather(*(transcribe(path) for path, _ in clips * 4)) == expected * 4
        assert (await wait_until_idle(engine)).workers[0].captured_steps > 30
