"""The scheduler against a runner that only counts: a token is the length of its sequence."""

import itertools

import numpy as np
import pytest

from mstar.kv_cache.attention import FullAttentionManager
from mstar.kv_cache.pool import HostPool
from mstar.scheduler.calls import NodeLimits
from mstar.scheduler.dataflow import Dataflow
from mstar.scheduler.output import ModelRunnerOutput, RowOutput
from mstar.scheduler.scheduler import Scheduler
from mstar.transport import messages as wire

PAGE = 4


class Rig:
    def __init__(self, pages=100, budget=8, samples_frames=False):
        self.pool, self.sent, self.steps = FullAttentionManager("kv", pages, PAGE, 1000), [], []
        self.dataflow = Dataflow(0, {"kv": self.pool}, lambda _, message: self.sent.append(message))
        llm = NodeLimits(4, 16, 1000, samples_frames=samples_frames)
        limits = {"LLM": llm, "codec": NodeLimits(1)}
        self.scheduler = Scheduler(self.dataflow, limits, budget)
        self.running = None

    def ask(self, request, prompt, limit, stop=None, then=(), piece=0, priority=0):
        first = 10 * piece

        def call(result, tokens, **rest):
            use = wire.SegmentUse(first + 1, "kv", len(tokens), True, True, len(tokens), None)
            sampling = wire.Sampling(stop_tokens=frozenset([stop]))
            return wire.Call(
                result=first + result, node="LLM", forward=None, seed=0, segments=[use], inputs={},
                refs={}, tokens=tokens, sampling=sampling, emit=first + 2, **rest,
            )  # fmt: skip

        loop = call(4, [-first - 3], loop=wire.Loop(limit, None), first_index=1)
        operations = [call(3, [0] * prompt), loop, *then, wire.RouteStream(first + 2, [-1], None)]
        self.dataflow.handle(wire.Submit(request, operations, priority=priority))

    def play(self, request, seconds_per_item, items):
        loop = wire.Call(
            result=1, node="codec", forward="chunk", seed=0, segments=[], refs={}, emit=2,
            inputs={"carry": 0}, loop=wire.Loop(items, None),
        )  # fmt: skip
        route = wire.RouteStream(2, [-1], round(100 / seconds_per_item))
        self.dataflow.handle(wire.Submit(request, [loop, route]))

    def step(self):
        scheduled = self.scheduler.schedule()
        if self.running:
            results = [self._result(row) for row in self.running.rows]
            self.scheduler.update_from_output(ModelRunnerOutput(results, []))
        busy, self.running = bool(self.running or scheduled), scheduled
        if scheduled and scheduled.rows:
            self.steps.append(scheduled)
        return busy

    def run(self):
        while self.step():
            pass

    def tokens(self, request):
        messages = [m for m in self.sent if isinstance(m, wire.Items) and m.request == request]
        return [item for message in messages for item in message.items]

    def _result(self, row):
        value = row.spans[0].past + row.spans[0].length if row.spans else np.zeros(100)
        return RowOutput(value, value)


FREE = [wire.FreeSequence(1, "kv")]


def test_a_call_that_shares_no_step_keeps_its_place_in_the_queue():
    rig, shared = Rig(), {"seed": 0, "segments": [], "inputs": {}, "refs": {}}
    for request, shares in enumerate([False, True, False, True, False]):
        call = wire.Call(result=1, node="LLM", forward="encode", shares_steps=shares, **shared)
        rig.dataflow.handle(wire.Submit(request, [call]))
    rig.run()
    assert [len(scheduled.rows) for scheduled in rig.steps] == [1, 2, 1, 1]


def test_prefill_is_chunked_beside_running_streams():
    rig = Rig(budget=8)
    rig.ask(0, prompt=2, limit=20)
    for _ in range(3):
        rig.step()
    rig.ask(1, prompt=20, limit=0)
    rig.run()
    lengths = [[row.spans[0].length for row in scheduled.rows] for scheduled in rig.steps]
    assert [step for step in lengths if len(step) > 1] == [[1, 8], [1, 8], [1, 4]]
    assert (rig.tokens(0), rig.tokens(1)) == (list(range(2, 23)), [20])


def test_the_step_past_a_stop_is_dropped_and_rolled_back():
    rig = Rig()
    rig.ask(0, prompt=5, limit=20, stop=8)
    rig.run()
    assert rig.steps[-1].rows[0].spans[0].past == 8
    assert rig.tokens(0) == [5, 6, 7]
    sequence = rig.dataflow.requests[0].sequences[1]
    assert (sequence.length, sequence.position, rig.pool.used) == (8, 8, 2)


def test_requests_enter_a_full_pool_in_order_of_arrival():
    rig = Rig(pages=5, budget=100)
    for request, prompt in enumerate((12, 12, 2)):
        rig.ask(request, prompt, limit=2, then=FREE)
    rig.run()
    order = [message.request for message in rig.sent if message.index == 0]
    assert (order, rig.pool.used) == ([0, 1, 2], 0)


def test_when_all_wait_for_pages_the_youngest_is_recomputed():
    rig = Rig(pages=6)
    for request in range(2):
        rig.ask(request, prompt=4, limit=18, then=FREE)
    rig.run()
    assert rig.tokens(0) == rig.tokens(1) == list(range(4, 23))
    assert [message.request for message in rig.sent if message.end] == [0, 1]
    assert (rig.scheduler.counters["recomputes"], rig.pool.used) == (1, 0)


def test_a_busy_codec_does_not_hold_up_preemption():
    rig = Rig(pages=6)
    for request in range(2):
        rig.ask(request, prompt=4, limit=18, then=FREE)
    rig.play(2, seconds_per_item=1, items=500)
    rig.run()
    assert rig.tokens(0) == rig.tokens(1) == list(range(4, 23))
    assert [message.request for message in rig.sent if message.end] == [0, 1, 2]


def test_a_busy_codec_does_not_hide_a_deadlock():
    rig = Rig(pages=6)
    rig.play(2, seconds_per_item=1, items=500)
    assert without_history(rig, limit=None) == [(1, 503)]
    assert [m.request for m in rig.sent if isinstance(m, wire.Items) and m.end] == [0, 2]


def without_history(rig, limit):
    for request in range(2):
        rig.ask(request, prompt=4, limit=limit, then=FREE)
        rig.dataflow.requests[request].sequences[1].history = None
    rig.run()
    return [(m.request, m.status) for m in rig.sent if isinstance(m, wire.Failed)]


def test_a_sequence_that_cannot_be_preempted_reserves_its_whole_length():
    rig = Rig(pages=6)
    assert without_history(rig, limit=18) == []
    assert (rig.tokens(1), rig.pool.used) == (list(range(4, 23)), 0)


def test_one_that_has_no_known_length_either_fails_alone():
    rig = Rig(pages=6)
    assert without_history(rig, limit=None) == [(1, 503)]
    assert (rig.tokens(0), rig.pool.used) == (list(range(4, 25)), 0)


def test_an_idle_younger_request_makes_way_for_an_older_one():
    rig = Rig(pages=6)
    rig.ask(1, prompt=12, limit=0)
    rig.run()
    rig.ask(0, prompt=20, limit=2, then=FREE)
    rig.run()
    assert (rig.tokens(0), rig.dataflow.requests[1].sequences[1].length) == ([20, 21, 22], 12)


def test_a_loop_ends_when_its_sequence_is_full():
    rig = Rig(pages=2)
    rig.ask(0, prompt=5, limit=None)
    rig.run()
    assert (rig.tokens(0), rig.sent[-1].end.reason) == ([5, 6, 7, 8], "length")


def test_a_cancelled_request_frees_its_pages_and_stays_dead():
    rig = Rig()
    rig.ask(0, prompt=5, limit=50)
    for _ in range(5):
        rig.step()
    rig.dataflow.cancel(0)
    sent = len(rig.sent)
    rig.ask(0, prompt=5, limit=50)
    rig.run()
    assert (len(rig.sent), rig.pool.used) == (sent, 0)


def test_a_starving_listener_goes_before_one_that_is_ahead():
    rig = Rig()
    rig.play(0, seconds_per_item=60, items=10)
    rig.play(1, seconds_per_item=0.001, items=10)
    rig.run()
    order = [message.request for message in rig.sent if message.items]
    assert [(r, len(list(run))) for r, run in itertools.groupby(order)] == [(0, 2), (1, 10), (0, 8)]


def test_starving_work_jumps_the_turn_of_other_nodes_but_not_for_ever():
    rig = Rig()
    rig.ask(0, prompt=1, limit=100)
    rig.play(1, seconds_per_item=0.0001, items=30)
    rig.run()
    nodes = [scheduled.node for scheduled in rig.steps[:30]]
    assert 4 <= nodes.count("LLM") <= 10


def test_requests_that_wait_for_a_step_are_pending():
    rig = Rig()
    for request in range(3):
        rig.play(request, seconds_per_item=1, items=5)
    rig.step()
    assert len(rig.scheduler.pending_requests()["codec"]) == 2
    rig.run()
    assert not rig.scheduler.pending_requests()


@pytest.mark.parametrize("host_pages", [0, 100])
@pytest.mark.parametrize("pages", [8, 9, 13, 20])
def test_a_request_whose_pieces_fill_the_pool_runs_them_in_turn(pages, host_pages):
    rig = Rig(pages=pages)
    rig.pool.host = HostPool("kv", host_pages)
    for request, piece in itertools.product(range(2), range(1, 6)):
        rig.ask(request, 2 + piece, 20, then=[wire.FreeSequence(1 + 10 * piece, "kv")], piece=piece)
    rig.run()
    assert not [message for message in rig.sent if isinstance(message, wire.Failed)]
    expected = sorted(n for piece in range(1, 6) for n in range(2 + piece, 23 + piece))
    assert sorted(rig.tokens(0)) == sorted(rig.tokens(1)) == expected
    assert rig.pool.used == 0


def test_a_sequence_that_awaits_another_worker_is_not_stuck():
    def call(result, sequence, **refs):
        use = wire.SegmentUse(sequence, "kv", PAGE // 2, True, True, PAGE // 2, None)
        return wire.Call(
            result=result, node="codec", forward="chunk", seed=0, segments=[use], inputs={},
            refs=refs,
        )  # fmt: skip

    rig = Rig(pages=1)
    rig.dataflow.handle(wire.Submit(0, [call(10, 1), call(11, 1, sent=99), *FREE, call(12, 2)]))
    rig.run()
    rig.dataflow.handle(wire.Deliver(0, 99, 0))
    rig.run()
    assert (rig.sent, len(rig.steps)) == ([], 3)


def test_a_frame_nodes_prompts_go_first_but_do_not_starve_its_loops():
    rig = Rig(samples_frames=True)
    rig.ask(0, prompt=1, limit=100)
    for _ in range(5):
        rig.step()
    rig.steps.clear()
    rig.ask(1, prompt=8 * 9, limit=2)
    rig.run()
    kinds = "".join("P" if step.rows[0].spans[0].length > 1 else "d" for step in rig.steps)
    assert kinds.count("P") == 9
    assert 3 <= max(map(len, kinds.split("d"))) <= 4
