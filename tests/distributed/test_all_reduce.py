"""The ranks of a group agree on their all-reduce and on their graphs."""

import logging
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from mstar.config.schema import parse_config
from mstar.distributed import custom_all_reduce
from mstar.distributed.custom_all_reduce import SymmetricAllReduce
from mstar.distributed.parallel import Group, Parallel
from tests.support.engines import engine_for, reply_to, wait_until_idle

CPU = torch.device("cpu")


def on_two_ranks(work):
    """Each rank is a thread. One that waits alone in a collective fails the test."""
    barrier, given = threading.Barrier(2, timeout=10), {}

    class ThreadGroup(Group):
        def gather(self, x, dim=0):
            given[self.rank] = x
            barrier.wait()
            joined = torch.cat([given[0], given[1]], dim)
            barrier.wait()
            return joined

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(work, [ThreadGroup(rank, 2) for rank in (0, 1)]))


def set_up(monkeypatch, failing, connected):
    """The ranks in `failing` cannot make their all-reduce."""

    class Gathering:
        def __init__(self, group, *_):
            self.group = group
            if group.rank in failing:
                raise RuntimeError(f"rank {group.rank} cannot build it")

        def connect(self):
            connected.append(self.group.rank)

        def __call__(self, x):
            return self.group.gather(x[None]).sum(0)

    monkeypatch.setattr(custom_all_reduce, "_make", Gathering)
    given = (0, 1), parse_config({"model": "llama", "tp_allreduce": "flashinfer"}), CPU, torch.float
    attach = custom_all_reduce.with_custom_all_reduce
    return lambda group: attach(Parallel(group, whole=group), *given).tensor


def test_an_all_reduce_that_every_rank_can_make_is_used(monkeypatch, caplog):
    attach = set_up(monkeypatch, (), connected := [])
    totals = on_two_ranks(lambda group: attach(group).all_reduce(torch.ones(1) + group.rank))
    assert ([total.item() for total in totals], caplog.messages) == ([3, 3], [])
    assert sorted(connected) == [0, 1]


@pytest.mark.parametrize("failing", [(1,), (0, 1)])
def test_a_fault_on_any_rank_makes_all_fall_back_with_one_warning(monkeypatch, caplog, failing):
    groups = on_two_ranks(set_up(monkeypatch, failing, connected := []))
    assert ([group.custom_all_reduce for group in groups], connected) == ([None, None], [])
    [warning] = caplog.messages
    assert warning.endswith(f"rank {failing[0]} cannot build it")


def test_ranks_capture_only_the_buckets_that_all_have_room_for():
    counts = [[5, 2], [3, 9]]
    assert on_two_ranks(lambda group: group.minimum(counts[group.rank], CPU)) == [[3, 2], [3, 2]]


@pytest.mark.gpu
@torch.inference_mode()
def test_the_symmetric_sum_replays_in_a_graph(tmp_path, monkeypatch):
    """A group of one is all that one GPU allows: it checks the calls, not the exchange."""
    device = torch.device("cuda", 0)
    store = dist.FileStore(str(tmp_path / "store"), 1)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", store=store, world_size=1, rank=0)
    try:
        all_reduce = SymmetricAllReduce(
            Group(0, 1, dist.group.WORLD), 4096, device, multicast=False
        )
        all_reduce.connect()
        for dtype in (torch.bfloat16, torch.float32):
            x = torch.randn(4, 96, dtype=dtype, device=device)
            assert torch.equal(all_reduce(x), x)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                total = all_reduce(x)
            x.normal_()
            graph.replay()
            assert torch.equal(total, x)
            assert [all_reduce(other) for other in (x.repeat(8, 1), x.T, x.half())] == [None] * 3
    finally:
        dist.destroy_process_group()


@pytest.mark.gpu
async def test_two_ranks_on_one_card_fall_back_and_capture_within_their_share(
    tiny_llama, caplog, capfd
):
    folder, reference = tiny_llama
    caplog.set_level(logging.INFO, "mstar")
    engine = engine_for(
        "llama",
        folder,
        device="cuda",
        node_groups=[{"node_names": ["LLM"], "ranks": [0, 1], "tp_size": 2}],
        rank_devices={1: 0},
        tp_allreduce="symm_multimem",
        gpu_memory_fraction=0.05,
        max_batch_tokens=128,
    )
    ids = list(range(40))
    async with engine:
        reply = await reply_to(engine, raw=ids, max_output_tokens=20, logprobs=0, ignore_eos=True)
        assert (await wait_until_idle(engine)).workers[0].captured_steps >= 20
    assert capfd.readouterr().err.count("two of the ranks share a GPU") == 1
    [(taken, wanted)] = re.findall(r"capturing (\d+) of the (\d+)", caplog.text)
    assert taken == wanted
    logits = reference(torch.tensor([ids + reply.token_ids])).logits[0, len(ids) - 1 : -1]
    expected = logits.log_softmax(1).gather(1, torch.tensor(reply.token_ids)[:, None])[:, 0]
    assert [entry.chosen for entry in reply.logprobs] == pytest.approx(expected.tolist(), abs=0.3)
