"""Qwen3.5 against transformers, through real workers."""

import asyncio

import pytest
import yaml

from mstar.errors import BadRequest
from tests.conftest import ROOT
from tests.support.engines import engine_for, streaming, wait_until_idle
from tests.support.http import client_of
from tests.support.qwen_views import CASES, LIMITS, Oracle, ask, check_alone_and_batched
from tests.support.samples import circle

MODEL = "qwen3_5"


@pytest.fixture(scope="module")
def oracle(tiny):
    return Oracle(*tiny)


@pytest.fixture(
    scope="module",
    params=["cpu-float32", "cpu-bfloat16", pytest.param("cuda-bfloat16", marks=pytest.mark.gpu)],
)
def precision(request):
    return dict(zip(("device", "dtype"), request.param.split("-"), strict=True))


@pytest.fixture(scope="module")
def exact(precision):
    return precision["dtype"] == "float32"


@pytest.fixture(scope="module")
async def engine(tiny, precision):
    resources = {"kv_cache": {"max_num_pages": 40, "page_size": 16}}
    async with engine_for(MODEL, tiny[0], resources=resources, **precision, **LIMITS) as engine:
        yield engine
        await wait_until_idle(engine)


async def counters(engine):
    return (await wait_until_idle(engine)).workers[0].counters


async def test_it_matches_transformers_alone_and_batched(engine, oracle, precision, exact):
    worker = await check_alone_and_batched(engine, oracle, exact)
    assert bool(worker.captured_steps) == (precision["device"] == "cuda")


async def test_a_prompt_with_a_picture_is_scored_whole_each_time(engine, oracle, exact):
    if not exact:
        pytest.skip("compared in float32")
    parts = [circle("white", (200, 130)), "s" * 100]
    ids, extra = oracle.inputs(parts)
    expected = oracle.logprobs(oracle.model, ids, extra)[range(len(ids) - 1), ids[1:]].tolist()
    for _ in range(2):
        scores = (await ask(engine, parts, prompt_logprobs=0)).metadata["prompt_logprobs"]
        found = [entry[str(t)]["logprob"] for t, entry in zip(ids[1:], scores[1:], strict=True)]
        assert found == pytest.approx(expected, abs=1e-3)


async def test_a_hit_is_cut_back_to_a_snapshot(engine, oracle, exact):
    # 6 tokens of template, 28 of picture and its marks, and 80 of text are common to all.
    shared = [circle("yellow", (200, 130)), "w" * 82]
    found = []
    for ending in ("x" * 90, "y" * 90, "z" * 20, "x" * 90 + "and more"):
        before = await counters(engine)
        oracle.check(await ask(engine, [*shared, ending]), *oracle.inputs([*shared, ending]), exact)
        after = await counters(engine)
        names = ("prefix_hit_tokens", "prefix_resumed_tokens")
        found.append(tuple(after[name] - before.get(name, 0) for name in names))
    # The second prompt leaves a snapshot where it parts from the first, and the third uses it.
    assert found == [(0, 0), (112, 0), (112, 112), (192, 192)]


async def test_another_picture_of_the_same_size_is_no_hit(engine, oracle, exact):
    for colour in ("purple", "orange"):
        parts = [circle(colour, (200, 130)), "v" * 100]
        oracle.check(await ask(engine, parts), *oracle.inputs(parts), exact)


async def test_a_preempted_request_is_recomputed_with_its_state(engine, oracle, exact):
    before = (await counters(engine)).get("recomputes", 0)
    cases = [[circle(colour, (200, 130)), "u" * 70] for colour in ("red", "blue", "green", "grey")]
    replies = await asyncio.gather(*(ask(engine, parts, max_output_tokens=70) for parts in cases))
    for parts, reply in zip(cases, replies, strict=True):
        oracle.check(reply, *oracle.inputs(parts), exact)
    assert (await counters(engine))["recomputes"] > before


async def test_a_slot_starts_clean_after_an_abort(engine, oracle, exact):
    async with streaming(engine, "Go on.", ignore_eos=True):
        pass
    await wait_until_idle(engine)
    oracle.check(await ask(engine, [], raw=[7]), [7], exact=exact)


@pytest.mark.parametrize("layout", ["qwen3_5_split", "qwen3_5_pd_disaggregated"])
async def test_each_shipped_layout_matches(tiny, oracle, layout):
    groups = yaml.safe_load((ROOT / "configs" / f"{layout}.yaml").read_text())["node_groups"]
    # Fewer slots than requests, so that some wait for one.
    settings = {"resources": {"recurrent_state": {"max_num_slots": 3}}, "node_groups": groups}
    async with engine_for(MODEL, tiny[0], rank_devices={1: 0}, **settings, **LIMITS) as engine:
        replies = [await ask(engine, CASES[-1])]
        replies += await asyncio.gather(*(ask(engine, parts) for parts in CASES))
        await wait_until_idle(engine)
    for parts, reply in zip(CASES[-1:] + CASES, replies, strict=True):
        oracle.check(reply, *oracle.inputs(parts))


async def test_both_end_tokens_stop_a_reply(engine):
    assert engine.model.end_tokens == engine.model.tokenizer.encode("<|endoftext|><|im_end|>")


async def test_thinking_reaches_the_template(engine):
    async def prompt_tokens(**options):
        body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1} | options
        response = await client.post("/v1/chat/completions", json=body)
        return response.json()["usage"]["prompt_tokens"]

    async with client_of(engine) as client:
        plain = await prompt_tokens()
        assert await prompt_tokens(enable_thinking=False) == plain
        assert await prompt_tokens(enable_thinking=True) == plain + len("<think>")
        nested = {"chat_template_kwargs": {"enable_thinking": True}}
        assert await prompt_tokens(**nested) == plain + len("<think>")


@pytest.mark.parametrize(
    ("parts", "options", "reason"),
    [
        ([], {"raw": "<|image_pad|>"}, "1 marks for 0 files"),
        ([circle()], {"raw": "<|video_pad|>"}, "each picture needs one"),
        ([circle()] * 11, {}, "may have 640|limit of 640"),
        ([], {"raw": "Hi", "enable_thinking": True}, "a raw prompt skips"),
        (["Hi"], {"chat_template_kwargs": {"enable_thinkin": True}}, "enable_thinking"),
        (
            ["Hi"],
            {"enable_thinking": True, "chat_template_kwargs": {"enable_thinking": False}},
            "disagree",
        ),
    ],
)
async def test_bad_requests_are_refused(engine, parts, options, reason):
    with pytest.raises(BadRequest, match=reason):
        await ask(engine, parts, **options)
