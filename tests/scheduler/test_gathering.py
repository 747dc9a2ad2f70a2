"""A walk that gathers waits for a full batch, but never idles the worker or waits for ever."""

import time

import pytest

from mstar.transport import messages as wire
from tests.scheduler.test_scheduler import Rig


def ask(rig, request, gathers=True):
    """One call on the node that takes a row at a time, then one on the node that takes four."""
    shared = {"seed": 0, "segments": [], "inputs": {}}
    first = wire.Call(result=1, node="codec", forward="encode", refs={}, **shared)
    last = wire.Call(result=2, node="LLM", forward="act", refs={"x": 1}, gathers=gathers, **shared)
    rig.dataflow.handle(wire.Submit(request, [first, last]))


def batches(rig):
    return [len(scheduled.rows) for scheduled in rig.steps if scheduled.forward == "act"]


def test_it_runs_once_it_is_full_or_nothing_else_can():
    rigs = {gathers: Rig() for gathers in (True, False)}
    for gathers, rig in rigs.items():
        for request in range(6):
            ask(rig, request, gathers)
        rig.run()
    assert batches(rigs[True]) == [4, 2]
    assert max(batches(rigs[False])) < 4


def test_endless_other_work_delays_it_only_so_long():
    rig = Rig()
    rig.play(0, seconds_per_item=100, items=None)
    ask(rig, 1)
    for _ in range(50):
        rig.step()
    assert batches(rig) == [1]


@pytest.mark.parametrize(("seconds_in_hand", "expected"), [(60, [2]), (0, [1, 1])])
def test_loops_wait_for_each_other_unless_a_listener_starves(seconds_in_hand, expected):
    rig, loop = Rig(), wire.Loop(None, wire.Feed(9, 1, 1, False))
    rig.play(0, seconds_per_item=100, items=None)
    for request in (1, 2):
        call = wire.Call(
            result=1, node="LLM", forward="act", seed=0, segments=[], inputs={}, refs={},
            loop=loop, gathers=True,
        )  # fmt: skip
        rig.dataflow.handle(wire.Submit(request, [call]))
        rig.dataflow.requests[request].plays_until = time.monotonic() + seconds_in_hand
    for request in (1, 2):
        rig.dataflow.handle(wire.Items(request, 9, 0, ["frame"]))
        for _ in range(5):
            rig.step()
    assert batches(rig) == expected
