"""The random traffic of `test_kv_cache_properties`, on layers with windows."""

import functools
import random
from array import array
from collections import Counter

import pytest

from mstar.graph import PagedCache
from mstar.kv_cache.sliding_window import SlidingWindowManager
from mstar.scheduler.calls import NodeLimits
from mstar.scheduler.dataflow import Dataflow
from mstar.scheduler.scheduler import Scheduler
from mstar.transport import messages as wire
from tests.scheduler.test_kv_cache_properties import (
    PAGE,
    VOCAB,
    DraftRunner,
    TokenRunner,
    program,
    simulate,
)


def with_windows(base, windows):
    class Runner(base):
        """A slot holds its group and all the tokens up to its own, so none can pass for another."""

        def _write(self, row, tokens):
            [span] = row.spans
            pages, before = array("i", span.pages), []
            for group, window in enumerate(windows):

                def page(index, group=group):
                    number = pages[index // PAGE * len(windows) + group]
                    assert number
                    return self.pages.setdefault(number, {})

                if span.past and not group:
                    before = page(span.past - 1)[(span.past - 1) % PAGE][1]
                held = [*before, *tokens]
                for index in range(max(0, span.past - (window or 999) + 1), span.past):
                    assert page(index)[index % PAGE] == (group, held[: index + 1])
                for index in range(span.past, len(held)):
                    page(index)[index % PAGE] = group, held[: index + 1]
            return held

    return Runner


@pytest.mark.parametrize(
    ("windows", "runner", "drafts"),
    [([22], TokenRunner, 0), ([None, 5, 16], TokenRunner, 0), ([None, 4], DraftRunner, 3)],
)
def test_every_window_holds_the_right_tokens_and_every_page_comes_back(windows, runner, drafts):
    def pool(chance):
        pages = sum(chance.randrange(4) + (window or 50) // 2 + 8 for window in windows)
        return SlidingWindowManager("kv", pages, PAGE, 1000, windows, chance.randrange(1, 12))

    arguments = 64, with_windows(runner, windows), functools.partial(program, longest=30), pool
    totals = sum((simulate(n, *arguments, draft_tokens=drafts) for n in range(14)), Counter())
    assert min(totals[name] for name in ("offloads", "recomputes", "prefix_hit_tokens")) > 2, totals


def test_a_sequence_may_be_far_longer_than_the_pool_and_is_found_again():
    pool, sent = SlidingWindowManager("kv", 12, PAGE, 1000, [8], 512), []
    pool.prefix_salt, runner = "", with_windows(TokenRunner, [8])()
    dataflow = Dataflow(0, {"kv": pool}, lambda _, message: sent.append(message))
    scheduler = Scheduler(dataflow, {"LLM": NodeLimits(4, 4, VOCAB)}, 512)
    prompt = random.Random(0).choices(range(VOCAB), k=301)
    use = wire.SegmentUse(1, "kv", len(prompt), True, True, len(prompt), None)
    call = wire.Call(
        result=2, node="LLM", forward=None, seed=0, segments=[use], inputs={}, refs={},
        tokens=prompt, reuses_prefixes=True,
    )  # fmt: skip
    for request in range(2):
        dataflow.handle(wire.Submit(request, [call]))
        while scheduled := scheduler.schedule():
            scheduler.update_from_output(runner.run(scheduled))
        assert (sent, pool.used) == ([], 3)
        dataflow.cancel(request)
    assert (pool.max_length, scheduler.counters["prefix_hit_tokens"]) == (1000, 300)


@pytest.mark.parametrize(
    ("windows", "sizes"),
    [
        ((), [6]),
        ((64, None) * 3, [3, 3]),
        ((*(64,) * 5, None) * 5 + (64,) * 4, [5] * 6 + [4]),
        ((4096,) * 6, [6]),
    ],
)
def test_layers_are_grouped_by_their_windows(windows, sizes):
    shape = {"kv_heads": 1, "head_dim": 8, "max_seq_len": 4096}
    cache = PagedCache(name="kv", layers=len(windows) or 6, windows=windows, **shape)
    assert [len(group.layers) for group in cache.groups] == sizes
    assert cache.groups[0].window is None
