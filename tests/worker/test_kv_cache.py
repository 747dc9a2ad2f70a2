"""The prefix cache, offload and recomputation, through the engine."""

import asyncio
import random

import pytest

from mstar.protocol import Media
from tests.support.checkpoints import VOCAB, greedy
from tests.support.engines import DEVICES, engine_for, reply_to, wait_until_idle
from tests.support.samples import circle, encoded, recording, tone

TP2 = {
    "node_groups": [{"node_names": ["LLM"], "ranks": [0, 1], "tp_size": 2}],
    "rank_devices": {1: 0},
}
SP2 = TP2 | {"node_groups": [{"node_names": ["LLM"], "ranks": [0, 1], "sp_size": 2}]}
SAMPLED = {"temperature": 0.9, "repetition_penalty": 1.2, "ignore_eos": True, "seed": 1}


def prompt(seed, length):
    return random.Random(seed).choices(range(VOCAB - 1), k=length)


async def hit_tokens(engine):
    return (await engine.stats()).workers[0].counters.get("prefix_hit_tokens", 0)


async def ask_crowd(engine):
    """Each request ends up holding four pages."""
    asked = (reply_to(engine, raw=prompt(n, 9), max_output_tokens=55, **SAMPLED) for n in range(32))
    return await asyncio.gather(*asked)


@pytest.fixture(scope="module")
async def unconstrained(tiny_llama):
    async with engine_for("llama", tiny_llama[0]) as engine:
        return await ask_crowd(engine)


@pytest.mark.parametrize(
    ("layout", "cache", "relief"),
    [
        ({}, {}, {"recomputes"}),
        ({}, {"cpu_offload_pages": 128}, {"offloads"}),
        ({"layout": ["LLM:prefill", "LLM:decode"]}, {"prefix_cache": False}, {"recomputes"}),
        (TP2, {"cpu_offload_pages": 4}, {"offloads", "recomputes"}),
        pytest.param(
            {"device": "cuda", "dtype": "float32"},
            {"cpu_offload_pages": 4},
            {"offloads", "recomputes"},
            marks=pytest.mark.gpu,
        ),
        pytest.param(
            {"device": "cuda", "dtype": "float32", "layout": ["LLM:prefill", "LLM:decode"]},
            {},
            {"recomputes"},
            marks=pytest.mark.gpu,
        ),
    ],
    ids=["no host pool", "host pool", "split", "tp with a small host pool", "gpu", "gpu split"],
)
@pytest.mark.slow
async def test_32_requests_in_a_pool_that_holds_4(tiny_llama, unconstrained, layout, cache, relief):
    resources = {"kv_cache": {"max_num_pages": 16} | cache}
    async with engine_for("llama", tiny_llama[0], resources=resources, **layout) as engine:
        assert await ask_crowd(engine) == unconstrained
        workers = (await wait_until_idle(engine)).workers.values()
    assert {name for w in workers for name in w.counters if not name.startswith("prefix")} == relief
    assert not any(used for worker in workers for used in worker.host_pages_used.values())


@pytest.mark.parametrize(
    ("layout", "cache", "caches"),
    [
        ({}, {"prefix_cache_salt": "a"}, True),
        ({}, {"prefix_cache": False}, False),
        (TP2, {"prefix_cache_tp": False}, False),
        (TP2, {}, True),
        (SP2, {}, True),
    ],
    ids=["on", "off", "tp off", "tp", "sp"],
)
async def test_a_shared_prefix_is_reused_and_changes_nothing(tiny_llama, layout, cache, caches):
    folder, reference = tiny_llama
    start, private = prompt(0, 48), prompt(1, 40)
    answer = greedy(reference, start, 20)
    async with engine_for("llama", folder, resources={"kv_cache": cache}, **layout) as engine:
        for ids, options, hits in [
            (start, {}, 0),
            (start, {}, 32),
            ([*start, 1], {}, 48),
            ([*start, *answer, 1], {}, 64),
            ([1, *start], {}, 0),
            (start, {"prefix_cache": False}, 0),
            (private, {"prefix_cache": False}, 0),
            (private, {}, 0),
        ]:
            before = await hit_tokens(engine)
            reply = await reply_to(engine, raw=ids, max_output_tokens=20, **options)
            assert reply.token_ids == greedy(reference, ids, 20)
            assert await hit_tokens(engine) - before == hits * caches
        # Every rank samples, so each must penalise the tokens of a hit as well.
        fresh, reused = [
            await reply_to(engine, raw=start, max_output_tokens=20, prefix_cache=on, **SAMPLED)
            for on in (False, True)
        ]
        assert reused.token_ids == fresh.token_ids


@pytest.mark.slow
async def test_a_reply_that_ends_at_a_stop_string_is_reused(tiny_llama):
    folder, reference = tiny_llama
    start, options = prompt(0, 20), {"max_output_tokens": 900, "ignore_eos": True}
    async with engine_for("llama", folder) as engine:
        whole = await reply_to(engine, raw=start, prefix_cache=False, **options)
        stop = whole.text[len(whole.text) // 12 :][:20]
        reply = await reply_to(engine, raw=start, stop=[stop], **options)
        await wait_until_idle(engine)
        assert 40 < len(reply.token_ids) < 100
        turn = [*start, *reply.token_ids, 1]
        reply = await reply_to(engine, raw=turn, max_output_tokens=8)
        assert reply.token_ids == greedy(reference, turn, 8)
        assert await hit_tokens(engine) >= len(turn) - 18


@pytest.mark.parametrize("layout", [{}, TP2], ids=["one rank", "tp"])
@pytest.mark.parametrize("device", DEVICES)
async def test_an_evicted_prefix_comes_back_from_the_host(tiny_llama, device, layout):
    folder, reference = tiny_llama
    resources = {"kv_cache": {"max_num_pages": 6, "cpu_offload_pages": 32}}
    async with engine_for(
        "llama", folder, resources=resources, device=device, dtype="float32", **layout
    ) as engine:
        for seed in (0, 1, 2, 0):
            assert await hit_tokens(engine) == 0
            reply = await reply_to(engine, raw=prompt(seed, 70), max_output_tokens=8)
            assert reply.token_ids == greedy(reference, prompt(seed, 70), 8)
        assert await hit_tokens(engine) == 64


@pytest.mark.slow
async def test_the_same_text_with_another_picture_shares_nothing_past_the_picture():
    async def ask(colour, **options):
        parts = (
            "Look closely at this: ",
            Media("image", encoded(circle(colour, (60, 60)))),
            "What is it?" * 4,
        )
        reply = await reply_to(
            engine, *parts, logprobs=0, ignore_eos=True, **{"max_output_tokens": 5} | options
        )
        return reply.token_ids, [pytest.approx(entry.chosen, abs=1e-4) for entry in reply.logprobs]

    resources = {"kv_cache": {"max_num_pages": 14}}
    async with engine_for("smolvlm", "tiny", resources=resources) as engine:
        uncached = {colour: await ask(colour, prefix_cache=False) for colour in ("red", "blue")}
        assert uncached["red"] != uncached["blue"]
        for colour, hits in (("red", 0), ("blue", 16), ("red", 96), ("blue", 176)):
            assert (await ask(colour), await hit_tokens(engine)) == (uncached[colour], hits)

        # Two long replies do not fit together, so one is recomputed, picture and all.
        long = {"max_output_tokens": 100, "prefix_cache": False}
        alone = [await ask(colour, **long) for colour in uncached]
        assert await asyncio.gather(*(ask(colour, **long) for colour in uncached)) == alone
        assert (await wait_until_idle(engine)).workers[0].counters["recomputes"]


@pytest.mark.parametrize(
    "layout", [[], ["audio_encoder decoder:prefill", "decoder:decode"]], ids=["colocated", "split"]
)
@pytest.mark.slow
async def test_whisper_finishes_a_crowd_though_it_cannot_be_recomputed(layout):
    def ask(number):
        sound = Media("audio", recording(tone(hertz=200 + 50 * (number % 4))))
        return reply_to(engine, sound, max_output_tokens=60, **SAMPLED)

    resources = {"kv_cache": {"max_num_pages": 8}, "cross_kv_cache": {"max_num_pages": 3 * 94}}
    async with engine_for("whisper", "tiny", layout, resources=resources) as engine:
        alone = [await ask(number) for number in range(4)]
        assert await asyncio.gather(*map(ask, range(12))) == alone * 3
        await wait_until_idle(engine)
