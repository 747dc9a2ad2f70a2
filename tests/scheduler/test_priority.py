import itertools

import pytest

from mstar.kv_cache.pool import HostPool
from mstar.scheduler.priority import AGEING_STEPS
from mstar.transport import messages as wire
from tests.scheduler.test_scheduler import FREE, Rig

# A marked prompt's length, by which its first row is found.
MARKED = 7
FULL = {
    "token budget": {"budget": 8, "pages": 1000, "prompt": 24},
    "rows": {"budget": 100, "pages": 1000, "prompt": 2},
    "pages": {"budget": 100, "pages": 30, "prompt": 16},
}


def steps_until_it_starts(rig, request, priority):
    before = len(rig.steps)
    rig.ask(request, MARKED, limit=5, then=FREE, priority=priority)
    while not any(row.start and len(row.start.tokens) == MARKED for row in rig.steps[-1].rows):
        assert rig.step()
    waited = len(rig.steps) - before
    rig.steps.append(rig.steps[0])
    return waited


def crowded(budget, pages, prompt, host_pages=0, priority=0):
    rig = Rig(pages, budget)
    rig.pool.host = HostPool("kv", host_pages)
    for request in range(40):
        rig.ask(request, prompt, limit=60, then=FREE, priority=priority)
    for _ in range(6):
        rig.step()
    return rig


def has_ended(rig, request):
    return any(message.request == request and message.end for message in rig.sent)


@pytest.mark.parametrize(("usual", "urgent"), [(0, -1), (1000, 999)])
@pytest.mark.parametrize("host_pages", [0, 100])
@pytest.mark.parametrize("full", FULL)
def test_urgent_requests_start_within_two_steps(full, host_pages, usual, urgent):
    rig = crowded(**FULL[full], host_pages=host_pages, priority=usual)
    for request in range(40, 50):
        assert steps_until_it_starts(rig, request, urgent) <= 2
        for _ in range(9):
            rig.step()
    assert steps_until_it_starts(rig, 50, usual) > 10
    rig.run()
    prompt = FULL[full]["prompt"]
    assert all(rig.tokens(n) == list(range(prompt, prompt + 61)) for n in range(40))
    assert rig.pool.used == 0


def test_a_half_prefilled_prompt_that_fills_the_pool_begins_again():
    rig = Rig(pages=51, budget=8)
    rig.ask(0, prompt=200, limit=2, then=FREE)
    for _ in range(5):
        rig.step()
    assert steps_until_it_starts(rig, 1, priority=-1) <= 2
    rig.run()
    assert (rig.tokens(0), rig.pool.used) == ([200, 201, 202], 0)


def test_an_urgent_request_takes_its_turn_before_other_nodes():
    rig = Rig()
    rig.ask(0, prompt=1, limit=100)
    rig.play(1, seconds_per_item=60, items=100)
    rig.ask(2, prompt=1, limit=100, priority=-1)
    for _ in range(40):
        rig.step()
    assert 4 <= [step.node for step in rig.steps].count("codec") <= 14


def test_the_least_urgent_request_is_the_one_preempted():
    rig = Rig(pages=12, budget=100)
    for request, priority in enumerate([5, 0, 1]):
        rig.ask(request, prompt=4, limit=18, then=FREE, priority=priority)
    rig.run()
    assert [message.request for message in rig.sent if message.end] == [1, 2, 0]
    assert rig.scheduler.counters["recomputes"] == 1


@pytest.mark.parametrize("full", FULL)
def test_the_least_urgent_finish_under_endless_urgent_load(full):
    budget, pages, prompt = FULL[full].values()
    rig, numbers, open_urgent = Rig(pages, budget), itertools.count(3), set()
    for request in range(3):
        rig.ask(request, prompt, limit=20, then=FREE, priority=2**62)
    for _ in range(3 * (AGEING_STEPS + 60)):
        while len(open_urgent) < 24:
            open_urgent.add(request := next(numbers))
            rig.ask(request, prompt, limit=8, then=FREE, priority=-(2**62))
        seen = len(rig.sent)
        rig.step()
        open_urgent -= {message.request for message in rig.sent[seen:] if message.end}
    assert all(has_ended(rig, request) for request in range(3))
    ends = [message.request for message in rig.sent if message.end]
    assert ends.index(0) > 8
    assert not [message for message in rig.sent if isinstance(message, wire.Failed)]
