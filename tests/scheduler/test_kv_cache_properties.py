"""Random traffic against a runner whose pages hold the tokens themselves.

Each next token is a hash of everything that the row's pages hold, so one wrong page changes it.
"""

import random
import zlib
from array import array
from collections import Counter

import pytest

from mstar.kv_cache.attention import FullAttentionManager
from mstar.kv_cache.offload import HostPool
from mstar.kv_cache.ops import CopyPage, GatherPages, ScatterPages
from mstar.scheduler.calls import NodeLimits
from mstar.scheduler.dataflow import Dataflow
from mstar.scheduler.output import ModelRunnerOutput, RowOutput
from mstar.scheduler.scheduler import Scheduler
from mstar.transport import messages as wire

PAGE, VOCAB, STOP = 4, 30, 0


def next_token(tokens):
    return zlib.crc32(bytes(tokens)) % VOCAB


def continuation(prompt, count):
    tokens = list(prompt)
    while len(tokens) < len(prompt) + count and (token := next_token(tokens)) != STOP:
        tokens.append(token)
    return tokens[len(prompt) :]


class TokenRunner:
    def __init__(self):
        self.pages, self.host, self.latest = {}, {}, {}

    def run(self, scheduled):
        gathered = [
            data for cache_op in scheduled.cache_ops for data in self._run_cache_op(cache_op)
        ]
        rows = [self._row(row) for row in scheduled.rows]
        return ModelRunnerOutput([RowOutput(token, token) for token in rows], gathered)

    def _run_cache_op(self, cache_op):
        if isinstance(cache_op, GatherPages):
            yield [dict(self.pages[page]) for page in cache_op.pages]
        elif isinstance(cache_op, ScatterPages):
            self.pages.update(zip(cache_op.pages, cache_op.data, strict=True))
        elif isinstance(cache_op, CopyPage):
            self.pages[cache_op.target] = dict(self.pages[cache_op.source])
        else:
            for page, host_page in zip(cache_op.pages, cache_op.host_pages, strict=True):
                if cache_op.to_host:
                    self.host[host_page] = dict(self.pages[page])
                else:
                    self.pages[page] = dict(self.host[host_page])

    def _row(self, row):
        [span] = row.spans
        pages = array("i", span.pages)
        assert span.position == span.past
        for index, token in enumerate(row.tokens or [self.latest[row.slot]], span.past):
            self.pages.setdefault(pages[index // PAGE], {})[index % PAGE] = token
        held = [self.pages[pages[i // PAGE]][i % PAGE] for i in range(span.past + span.length)]
        self.latest[row.slot] = next_token(held)
        return self.latest[row.slot]


def program(chance):
    """Operations for one request, and the tokens that each of its streams should carry."""
    reuses = chance.random() < 0.8

    def call(sequence, result, tokens, **rest):
        use = wire.SegmentUse(sequence, "kv", len(tokens), True, True, len(tokens), None)
        return wire.Call(
            result=result, node="LLM", forward=None, seed=0, segments=[use], inputs={}, refs={},
            tokens=tokens, reuses_prefixes=reuses, **rest,
        )  # fmt: skip

    shared = [chance.randrange(1, 4)] * chance.randrange(1, 14)
    operations, expected = [call(1, 3, shared)], {}
    sequences = [1, 2] if chance.random() < 0.4 else [1]
    operations += [wire.Fork(1, fork, "kv") for fork in sequences[1:]]
    for sequence in sequences:
        stream, own = 10 * sequence, chance.choices((1, 2), k=chance.randrange(1, 7))
        count, shape = (
            chance.randrange(1, 14),
            {"sampling": wire.Sampling(stop_tokens=frozenset([STOP])), "emit": stream},
        )
        operations.append(call(sequence, stream + 1, own, **shape))
        if chance.random() < 0.2:
            operations += [kind(sequence, "kv", stream + 3) for kind in (wire.MoveOut, wire.MoveIn)]
        loop = wire.Loop(count - 1, None)
        operations += [
            call(sequence, stream + 2, [-stream - 1], loop=loop, first_index=1, **shape),
            wire.FreeSequence(sequence, "kv"),
            wire.RouteStream(stream, [-1], None),
        ]
        expected[stream] = continuation(shared + own, count)
    return operations, expected


def simulate(seed, slots=64):
    chance, sent, runner = random.Random(seed), [], TokenRunner()
    pool = FullAttentionManager("kv", chance.randrange(16, 40), PAGE, 1000)
    pool.prefix_salt = chance.choice([None, "", ""])
    if host_pages := chance.choice([0, 5, 60]):
        pool.host = HostPool("kv", host_pages)
    dataflow = Dataflow(0, {"kv": pool}, lambda _, message: sent.append(message))
    scheduler = Scheduler(dataflow, {"LLM": NodeLimits(4, slots, VOCAB)}, chance.randrange(1, 30))
    expected, aborted, running = {}, set(), None
    for _ in range(20_000):
        if len(expected) < 30 and chance.random() < 0.5:
            request = len(expected)
            operations, expected[request] = program(chance)
            dataflow.handle(wire.Submit(request, operations))
        if expected and chance.random() < 0.03:
            aborted.add(victim := chance.randrange(len(expected)))
            dataflow.cancel(victim)
        scheduled = scheduler.schedule()
        launched = runner.run(scheduled) if scheduled else None
        if running:
            scheduler.update_from_output(running)
        if not (running or launched) and len(expected) == 30:
            break
        running = launched
    else:
        pytest.fail(f"seed {seed} never went idle")

    failed = {message.request for message in sent if isinstance(message, wire.Failed)}
    assert slots < 64 or not failed, seed
    aborted |= failed
    for request in expected.keys() - aborted:
        for stream, tokens in expected[request].items():
            own = [m for m in sent if (m.request, getattr(m, "stream", 0)) == (request, stream)]
            assert ([item for m in own for item in m.items], bool(own[-1].end)) == (tokens, True), (
                seed
            )
    for tier in (pool, pool.host):
        assert sorted(tier.allocate(tier.total)) == list(range(1, tier.total + 1)), seed
    return scheduler.counters


def test_every_request_is_right_and_every_page_comes_back():
    totals = sum(map(simulate, range(300)), Counter())
    assert min(totals[name] for name in ("offloads", "recomputes", "prefix_hit_tokens")) > 100


def test_nothing_hangs_when_sampler_slots_run_out_too():
    assert sum((simulate(seed, slots=3) for seed in range(100)), Counter())["recomputes"]
