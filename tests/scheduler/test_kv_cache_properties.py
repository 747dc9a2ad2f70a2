"""Random traffic against a runner whose pages hold the tokens themselves.

Each next token is a hash of everything that the row's pages hold, so one wrong page changes it.
"""

import random
import zlib
from array import array
from collections import Counter

import pytest

from mstar.kv_cache.attention import FullAttentionManager
from mstar.kv_cache.ops import CopyPage, GatherPages, ScatterPages
from mstar.kv_cache.pool import HostPool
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
        self.pages, self.host, self.latest, self.counters = {}, {}, {}, Counter()

    def run(self, scheduled):
        gathered = [
            data for cache_op in scheduled.cache_ops for data in self._run_cache_op(cache_op)
        ]
        rows = [self._output(row) if row.spans else RowOutput() for row in scheduled.rows]
        return ModelRunnerOutput(rows, gathered)

    def _output(self, row):
        token = self._row(row)
        return RowOutput(token, token)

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
        self.latest[row.slot] = next_token(self._write(row, row.tokens or [self.latest[row.slot]]))
        return self.latest[row.slot]

    def _write(self, row, tokens):
        """Gives all that the row's pages then hold."""
        [span] = row.spans
        pages = array("i", span.pages)
        assert (span.position, span.length) == (span.past, len(tokens))
        for index, token in enumerate(tokens, span.past):
            self.pages.setdefault(pages[index // PAGE], {})[index % PAGE] = token
        return [self.pages[pages[i // PAGE]][i % PAGE] for i in range(span.past + span.length)]


class DraftRunner(TokenRunner):
    """Three drafts follow each step. About one in four is wrong."""

    def __init__(self):
        super().__init__()
        self.speculating = set()

    def _output(self, row):
        if row.start and row.start.speculates:
            self.speculating.add(row.task)
        if row.task not in self.speculating:
            return super()._output(row)
        held = self._write(row, row.tokens)
        start = row.spans[0].past + 1
        right = [*held[:start], next_token(held[:start])]
        while right == held[: len(right)]:
            right.append(next_token(right))
        accepted = right[start:]
        self.counters.update(accepted=len(accepted) - 1, rejected=len(held) - len(right) + 1)
        for _ in range(3):
            right.append(next_token(right) if next_token(right[1:]) % 4 else 1)
        return RowOutput(accepted=accepted, drafts=right[-3:])


class FrameRunner(TokenRunner):
    """A frame has two codes."""

    def _output(self, row):
        if row.slot < 0:
            self._write(row, row.tokens)
            return RowOutput()
        codes = row.tokens[0] if row.tokens else self.latest[row.slot]
        self.latest[row.slot] = next_frame(self._write(row, [(*codes, row.condition)]))
        return RowOutput(self.latest[row.slot], list(self.latest[row.slot]))


def next_frame(positions):
    flat = [code for position in positions for code in position]
    return next_token(flat), next_token(flat[1:])


def frame_program(chance):
    """The loop's conditions are those of its feed, then 7, and then 8 for good."""

    def call(result, tokens, **rest):
        use = wire.SegmentUse(1, "kv", len(tokens), True, True, len(tokens), None)
        return wire.Call(
            result=result, node="LLM", forward=None, seed=0, segments=[use], inputs={}, refs={},
            tokens=tokens, reuses_prefixes=True, **rest,
        )  # fmt: skip

    prompt = [(1, 1, chance.randrange(1, 3))] * chance.randrange(1, 20)
    fed, limit = chance.choices((1, 2), k=chance.randrange(1, 8)), chance.randrange(1, 20)
    loop = wire.Loop(limit, wire.Feed(9, 1, 1, False, endless=True), [7, 8])
    sampling = wire.Sampling(stop_tokens=frozenset([STOP]))
    operations = [
        call(2, prompt),
        call(3, [(5, 5)], loop=loop, sampling=sampling, emit=10),
        wire.FreeSequence(1, "kv"),
        wire.RouteStream(10, [-1], None),
    ]
    held, codes, frames = list(prompt), (5, 5), []
    for condition in [*fed, 7, *[8] * limit][:limit]:
        held.append((*codes, condition))
        if (codes := next_frame(held))[0] == STOP:
            break
        frames.append(list(codes))
    feed = [(9, index, [item]) for index, item in enumerate(fed)]
    return operations, {10: frames}, [*feed, (9, len(fed), [], None, wire.End("stop"))]


def program(chance, longest=14):
    """Operations for one request, the tokens that each stream should carry, and what is fed."""
    reuses = chance.random() < 0.8

    def call(sequence, result, tokens, **rest):
        use = wire.SegmentUse(sequence, "kv", len(tokens), True, True, len(tokens), None)
        return wire.Call(
            result=result, node="LLM", forward=None, seed=0, segments=[use], inputs={}, refs={},
            tokens=tokens, reuses_prefixes=reuses, **rest,
        )  # fmt: skip

    shared = [chance.randrange(1, 4)] * chance.randrange(1, longest)
    operations, expected = [call(1, 3, shared)], {}
    sequences = [1, 2] if chance.random() < 0.4 else [1]
    operations += [wire.Fork(1, fork, "kv") for fork in sequences[1:]]
    for sequence in sequences:
        stream, own = 10 * sequence, chance.choices((1, 2), k=chance.randrange(1, 7))
        count, shape = (
            chance.randrange(1, longest),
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
    return operations, expected, []


def full_pool(chance):
    return FullAttentionManager("kv", chance.randrange(16, 40), PAGE, 1000)


def priority_of(seed, request):
    """Every third simulation has mixed priorities."""
    return 0 if seed % 3 else zlib.crc32(f"{seed}/{request}".encode()) % 3 - 1


def simulate(seed, slots=64, runner_type=TokenRunner, program=program, pool=full_pool, **limits):
    chance, sent, runner, unfed = random.Random(seed), [], runner_type(), []
    pool = pool(chance)
    pool.prefix_salt = chance.choice([None, "", ""])
    if host_pages := chance.choice([0, 5, 60]):
        pool.host = HostPool("kv", host_pages)
    dataflow = Dataflow(0, {"kv": pool}, lambda _, message: sent.append(message))
    node = NodeLimits(4, slots, VOCAB, **limits)
    scheduler = Scheduler(dataflow, {"LLM": node, "codec": NodeLimits(1)}, chance.randrange(1, 30))
    if seed % 4 == 0:
        # Preemption then happens while another node has a step in flight.
        busy = wire.Call(
            result=1, node="codec", forward="chunk", seed=0, segments=[], inputs={}, refs={},
            loop=wire.Loop(150, None),
        )  # fmt: skip
        dataflow.handle(wire.Submit(99, [busy]))
    expected, aborted, running = {}, set(), None
    for _ in range(20_000):
        if len(expected) < 30 and chance.random() < 0.5:
            request = len(expected)
            operations, expected[request], feed = program(chance)
            dataflow.handle(wire.Submit(request, operations, priority=priority_of(seed, request)))
            unfed += [wire.Items(request, *items) for items in feed]
        for _ in range(min(2, len(unfed))):
            dataflow.handle(unfed.pop(chance.randrange(len(unfed))))
        if expected and chance.random() < 0.03:
            aborted.add(victim := chance.randrange(len(expected)))
            dataflow.cancel(victim)
        scheduled = scheduler.schedule()
        launched = runner.run(scheduled) if scheduled else None
        if running:
            scheduler.update_from_output(running)
        if not (running or launched or unfed) and len(expected) == 30:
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
    return scheduler.counters + runner.counters


@pytest.mark.slow
def test_every_request_is_right_and_every_page_comes_back():
    totals = sum(map(simulate, range(300)), Counter())
    assert min(totals[name] for name in ("offloads", "recomputes", "prefix_hit_tokens")) > 100


def test_nothing_hangs_when_sampler_slots_run_out_too():
    assert sum((simulate(seed, slots=3) for seed in range(100)), Counter())["recomputes"]


def test_rejected_drafts_leave_no_trace_in_replies_or_cached_pages():
    runs = (simulate(seed, runner_type=DraftRunner, draft_tokens=3) for seed in range(60))
    totals = sum(runs, Counter())
    seen = ("accepted", "rejected", "offloads", "recomputes", "prefix_hit_tokens")
    assert min(totals[name] for name in seen) > 20


def test_frames_keep_their_conditions_through_preemption_and_the_prefix_cache():
    runs = (simulate(n, 64, FrameRunner, frame_program, samples_frames=True) for n in range(60))
    totals = sum(runs, Counter())
    assert min(totals[name] for name in ("offloads", "recomputes", "prefix_hit_tokens")) > 20
