"""On a CPU the toy raises PyTorch's error. On a GPU it asks for twice the card."""

import asyncio

import psutil
import pytest

from mstar.errors import RequestError
from tests.support.engines import DEVICES, engine_for, reply_to, streaming, wait_until_idle
from tests.toys import glutton

PAGE, PLAIN = 16, [1, 2, 3]
GREEDY = {"temperature": 0, "ignore_eos": True, "max_output_tokens": 8}
LONG = GREEDY | {"max_output_tokens": 150}


def engine_on(device, *groups):
    placed = [
        {"node_names": ["LLM"], "ranks": ranks, "graph_walks": walks, "tp_size": len(ranks)}
        for ranks, walks in groups
    ]
    config = {"node_groups": placed, "rank_devices": {r: 0 for g in groups for r in g[0]}}
    config |= {"resources": {"kv_cache": {"max_num_pages": 300}}, "dist_timeout_s": 120}
    return engine_for(
        "tests.toys.glutton:Glutton", "tiny", device=device, dtype="float32", **config
    )


@pytest.fixture(scope="module", params=DEVICES)
async def alone(request):
    async with engine_on(request.param, ([0], None)) as engine:
        yield engine


@pytest.fixture(scope="module", params=DEVICES)
async def pair(request):
    """Two tensor-parallel ranks, whose prompts then move to a third."""
    async with engine_on(request.param, ([0, 1], ["prefill"]), ([2], ["decode"])) as engine:
        yield engine


async def outcome(engine, ids, **options):
    try:
        return (await reply_to(engine, raw=ids, **GREEDY | options)).token_ids
    except RequestError as error:
        return error.status, str(error)


async def in_one_step(engine, *prompts):
    """The workers stand still until all the requests have reached them."""
    leader = psutil.Process(engine.worker_pids[0])
    leader.suspend()
    asking = asyncio.gather(*(outcome(engine, ids) for ids in prompts))
    while engine._started.running < len(prompts):  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    await asyncio.sleep(0.05)
    leader.resume()
    return await asking


NO_MEMORY = (503, "the GPU ran out of memory; retry later")


async def test_a_batch_that_does_not_fit_is_run_row_by_row(alone):
    prompts = PLAIN, [glutton.IN_COMPANY] * 12
    expected = [await outcome(alone, ids) for ids in prompts]
    assert await in_one_step(alone, *prompts, [glutton.ON_ALL] * 12) == [*expected, NO_MEMORY]
    await wait_until_idle(alone)


async def test_a_step_that_fails_after_its_draw_is_not_drawn_again(alone):
    """A running stream would otherwise take its new token for the one before."""
    endless = GREEDY | {"max_output_tokens": 4000}
    async with streaming(alone, raw=PLAIN, **endless) as chunks:
        assert await outcome(alone, [glutton.AFTER_THE_DRAW] * 12, logprobs=0) == NO_MEMORY
        with pytest.raises(RequestError, match="out of memory"):
            _ = [chunk async for chunk in chunks]
    await wait_until_idle(alone)


async def test_a_running_stream_outlives_the_failures_beside_it(alone):
    expected = await outcome(alone, PLAIN, **LONG)
    stream = asyncio.create_task(outcome(alone, PLAIN, **LONG))
    size = psutil.Process(alone.worker_pids[0]).memory_info().vms
    for _ in range(8):
        assert await outcome(alone, [glutton.ON_ALL] * 12) == NO_MEMORY
    assert await stream == expected
    assert psutil.Process(alone.worker_pids[0]).memory_info().vms < size + (1 << 30)
    await wait_until_idle(alone)


@pytest.mark.parametrize(
    ("fault", "error"),
    [(glutton.ON_ALL, NO_MEMORY), (glutton.BUG, (500, "node 'LLM' failed: ValueError: a bug"))],
)
async def test_an_error_on_every_rank_fails_only_its_request(pair, fault, error):
    expected, ids = await outcome(pair, PLAIN), [fault] * 12
    assert await in_one_step(pair, PLAIN, ids) == [expected, error]
    # This one has further chunks scheduled when its first fails.
    assert await outcome(pair, ids + list(range(300)) * 3) == error
    # No rank wrote the pages of a failed step, so they must not give a prefix hit.
    assert await outcome(pair, ids + list(range(300)) * 3) == error
    assert await outcome(pair, PLAIN) == expected
    await wait_until_idle(pair)


async def test_ranks_that_fail_differently_give_up_the_step_together(pair):
    expected = await outcome(pair, PLAIN)
    ids = [glutton.ON_LEADER, glutton.BUG_ON_FOLLOWER] * 12
    assert await in_one_step(pair, PLAIN, ids) == [NO_MEMORY] * 2
    assert await outcome(pair, PLAIN) == expected
    await wait_until_idle(pair)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("walks", "ids"),
    [
        ([None], [glutton.ON_LEADER] * 12),
        # No collective follows in that launch, so the leader could go on with a wrong cache.
        ([["decode"], ["prefill"]], list(range(glutton.NO_SCATTER_ON_FOLLOWER * PAGE))),
    ],
    ids=["a step on the leader", "a move on the follower"],
)
async def test_an_error_on_only_one_rank_stops_the_engine(device, walks, ids, capfd):
    async with engine_on(device, *zip(([0, 1], [2]), walks, strict=False)) as engine:
        status, reason = await asyncio.wait_for(outcome(engine, ids), 60)
    assert (status, "worker" in reason) == (503, True)
    assert "out of memory" in capfd.readouterr().err.partition("cannot give up this step")[2]


@pytest.mark.parametrize("pages", [glutton.NO_GATHER, glutton.NO_SCATTER])
async def test_a_cache_that_finds_no_memory_to_move_fails_alone(pair, pages):
    expected = await outcome(pair, PLAIN)
    assert await in_one_step(pair, list(range(pages * PAGE)), PLAIN) == [NO_MEMORY, expected]
    await wait_until_idle(pair)
