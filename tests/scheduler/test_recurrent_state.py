"""Random traffic with a recurrent state, whose slots hold the tokens that went into them."""

import random
from array import array
from collections import Counter

import pytest

from mstar.kv_cache import slots as slot_managers
from mstar.kv_cache.attention import FullAttentionManager
from mstar.kv_cache.ops import CopyPage, GatherPages, ScatterPages
from mstar.kv_cache.pool import HostPool
from mstar.scheduler.calls import NodeLimits
from mstar.scheduler.dataflow import Dataflow
from mstar.scheduler.output import ScheduledRequest
from mstar.scheduler.scheduler import Scheduler
from mstar.transport import messages as wire
from tests.scheduler.test_kv_cache_properties import (
    PAGE,
    STOP,
    VOCAB,
    TokenRunner,
    continuation,
    priority_of,
)

KV, STATE, RESOURCES = 1, 2, {1: "kv", 2: "state"}


class StateRunner(TokenRunner):
    """A row's state must hold just the tokens that its pages do."""

    def __init__(self):
        super().__init__()
        self.states = {}

    def _run_cache_op(self, cache_op):
        if cache_op.resource == "kv":
            yield from super()._run_cache_op(cache_op)
        elif isinstance(cache_op, CopyPage):
            self.states[cache_op.target] = self.states[cache_op.source]
        elif isinstance(cache_op, GatherPages):
            yield self.states[cache_op.pages[0]]
        elif isinstance(cache_op, ScatterPages):
            self.states[cache_op.pages[0]] = cache_op.data

    def _row(self, row):
        cache, state = row.spans
        [slot], pages = array("i", state.pages), array("i", cache.pages)
        before = self.states[slot] if state.past else ()
        assert list(before) == [self.pages[pages[i // PAGE]][i % PAGE] for i in range(cache.past)]
        self.states[slot] = (*before, *(row.tokens or [self.latest[row.slot]]))
        return super()._row(
            ScheduledRequest(row.task, row.slot, row.step, [cache], row.tokens, True)
        )


def program(chance):
    def call(result, tokens, **rest):
        segments = [
            wire.SegmentUse(KV, "kv", len(tokens), True, True, len(tokens), None),
            wire.SegmentUse(STATE, "state", 0, True, True, 0, None),
        ]
        return wire.Call(
            result=result, node="LLM", forward=None, seed=0, segments=segments, inputs={}, refs={},
            tokens=tokens, reuses_prefixes=reuses, **rest,
        )  # fmt: skip

    reuses, count = chance.random() < 0.8, chance.randrange(1, 20)
    prompt = [chance.randrange(1, 3)] * chance.randrange(1, 20)
    prompt += chance.choices((1, 2), k=chance.randrange(1, 9))
    # Some prompts come in two calls.
    cut = chance.choice([0, 0, chance.randrange(len(prompt))])
    shape = {"sampling": wire.Sampling(stop_tokens=frozenset([STOP])), "emit": 10}
    operations = [call(3, prompt[:cut])] if cut else []
    operations.append(call(4, prompt[cut:], **shape))
    if chance.random() < 0.2:
        for sequence, name in RESOURCES.items():
            operations += [k(sequence, name, 6 + sequence) for k in (wire.MoveOut, wire.MoveIn)]
    operations.append(call(5, [-4], loop=wire.Loop(count - 1, None), first_index=1, **shape))
    operations += [wire.FreeSequence(*entry) for entry in RESOURCES.items()]
    return [*operations, wire.RouteStream(10, [-1], None)], continuation(prompt, count)


def simulate(seed):
    chance, sent, runner = random.Random(seed), [], StateRunner()
    pool = FullAttentionManager("kv", chance.randrange(12, 40), PAGE, 1000)
    pool.prefix_salt = chance.choice([None, "", "", ""])
    if host_pages := chance.choice([0, 0, 5, 60]):
        pool.host = HostPool("kv", host_pages)
    slots = slot_managers.RecurrentStateManager("state", chance.choice([1, 2, 4, 12, 40]))
    dataflow = Dataflow(0, {"kv": pool, "state": slots}, lambda _, message: sent.append(message))
    scheduler = Scheduler(dataflow, {"LLM": NodeLimits(4, 64, VOCAB)}, chance.randrange(1, 30))
    expected, aborted, running, pace = [], set(), None, chance.choice([0.1, 0.5])
    for _ in range(20_000):
        if len(expected) < 25 and chance.random() < pace:
            operations, tokens = program(chance)
            priority = priority_of(seed, len(expected))
            dataflow.handle(wire.Submit(len(expected), operations, priority=priority))
            expected.append(tokens)
        if expected and chance.random() < 0.03:
            aborted.add(victim := chance.randrange(len(expected)))
            dataflow.cancel(victim)
        scheduled = scheduler.schedule()
        launched = runner.run(scheduled) if scheduled else None
        if running:
            scheduler.update_from_output(running)
        if not (running or launched) and len(expected) == 25:
            break
        running = launched
    else:
        pytest.fail(f"seed {seed} never went idle")

    assert not [message for message in sent if isinstance(message, wire.Failed)], seed
    for request in set(range(25)) - aborted:
        own = [message for message in sent if message.request == request]
        assert [item for message in own for item in message.items] == expected[request], seed
        assert own[-1].end, seed
    for tier in (pool, pool.host, slots):
        assert sorted(tier.allocate(tier.total)) == list(range(1, tier.total + 1)), seed
    return scheduler.counters


def test_every_state_is_right_and_every_slot_comes_back(monkeypatch):
    monkeypatch.setattr(slot_managers, "_LEAST_GAIN", PAGE)
    monkeypatch.setattr(slot_managers, "_TURN_OPENING", 2)
    totals = sum(map(simulate, range(200)), Counter())
    assert min(totals[name] for name in ("offloads", "recomputes", "prefix_resumed_tokens")) > 25
    assert totals["prefix_resumed_tokens"] < totals["prefix_hit_tokens"]
