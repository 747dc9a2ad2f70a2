"""Which adapters share a step, against a runner that only counts."""

import itertools

from msgspec import structs

from mstar.scheduler.calls import NodeLimits
from mstar.scheduler.scheduler import Scheduler
from mstar.transport import messages as wire
from tests.scheduler.test_scheduler import FREE, Rig


def rig_with(adapters, steps, mixes, pages=1000, nodes=("LLM",)):
    """Request n has the nth of `adapters`."""
    rig = Rig(pages)
    limits = NodeLimits(4, 64, 1000, max_loras=2, mixes_adapters=frozenset(mixes))
    rig.scheduler, handle = Scheduler(rig.dataflow, {"LLM": limits}, 64), rig.dataflow.handle

    def with_adapter(message):
        number = adapters[message.request]
        adapter = wire.Adapter(number, str(number), "", frozenset(nodes)) if number else None
        handle(structs.replace(message, adapter=adapter))

    rig.dataflow.handle = with_adapter
    for request in range(len(adapters)):
        rig.ask(request, 3, steps, then=FREE)
    rig.run()
    assert [len(rig.tokens(request)) for request in range(len(adapters))] == [steps + 1] * len(
        adapters
    )
    return rig, [{row.adapter for row in step.rows} for step in rig.steps]


def test_adapters_take_turns_in_the_slots_and_the_base_never_waits():
    _, steps = rig_with([1, 2, 3, 4, 5, 0, 1], 100, ["forward"])
    assert max(len(adapters - {0}) for adapters in steps) == 2
    assert all(0 in adapters for adapters in steps[2:100])
    for adapter in range(1, 6):
        turns = [-1, *(n for n, adapters in enumerate(steps) if adapter in adapters)]
        assert max(after - before for before, after in itertools.pairwise(turns)) <= 26
    page_ins = sum(len(after - before) for before, after in itertools.pairwise(steps))
    assert page_ins < len(steps) / 5


def test_adapters_that_wait_for_pages_hold_no_slot():
    rig, _ = rig_with([1, 2, 3, 4, 5], 30, ["forward"], pages=12)
    assert rig.scheduler.counters["recomputes"]


def test_a_module_that_cannot_mix_adapters_gets_one_at_a_time():
    rig, steps = rig_with([1, 2, 0, 1], 5, [])
    assert {len(adapters) for adapters in steps} == {1}
    assert max(len(step.rows) for step in rig.steps) == 2


def test_an_adapter_for_other_nodes_counts_as_the_base():
    _, steps = rig_with([1, 2, 3, 0], 5, [], nodes=["encoder"])
    assert steps == [{0}] * 6
