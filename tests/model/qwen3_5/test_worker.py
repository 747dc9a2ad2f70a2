"""A worker with a recurrent state, in process: captured steps, failed steps and memory."""

import contextlib
import math
import random

import pytest
import torch

from mstar.config.schema import parse_config
from mstar.deployment import Deployment
from mstar.distributed.parallel import ALONE
from mstar.graph import Checkpoint
from mstar.model.qwen3_5 import delta
from mstar.scheduler.dataflow import Dataflow
from mstar.scheduler.scheduler import Scheduler
from mstar.transport import messages as wire
from mstar.worker import memory
from mstar.worker.loader import load_rank
from tests.support.graphs import _as_one_kernel, stand_in_for_cuda_graphs

# Each is a prompt length and a number of steps, so that batches shrink through the buckets.
SHAPES = [(1, 9), (15, 2), (90, 6), (3, 4), (33, 8)]


@contextlib.contextmanager
def capturing(graph, pool):
    graph.capture_begin(pool)
    yield
    graph.capture_end()


@pytest.fixture
def worker(tiny, monkeypatch):
    stand_in_for_cuda_graphs(monkeypatch.setattr)
    monkeypatch.setattr(torch.cuda, "graph", capturing)
    monkeypatch.setattr(delta, "mix_on_host", _as_one_kernel(delta.mix_on_host))
    settings = {"model": "qwen3_5", "device": "cpu", "cuda_graphs": False}
    config = parse_config(settings | {"resources": {"kv_cache": {"max_num_pages": 64}}})
    with torch.inference_mode():
        yield load_rank(Deployment(config, Checkpoint(tiny[0])), 0, tiny[0], print)


def generate(worker, prompts):
    """Per request, its tokens or the message that it failed."""
    sent = []
    dataflow = Dataflow(0, worker.pools, lambda _, message: sent.append(message))
    scheduler = Scheduler(dataflow, worker.limits, 40)

    def call(result, tokens, **rest):
        segments = [
            wire.SegmentUse(1, "kv_cache", len(tokens), True, True, len(tokens), None),
            wire.SegmentUse(2, "recurrent_state", 0, True, True, 0, None),
        ]
        return wire.Call(
            result=result, node="LLM", forward=None, seed=0, inputs={}, refs={}, emit=5,
            segments=segments, tokens=tokens, sampling=wire.Sampling(), **rest,
        )  # fmt: skip

    for request, (ids, steps) in enumerate(prompts):
        loop = call(4, [-3], loop=wire.Loop(steps, None), first_index=1)
        dataflow.handle(wire.Submit(request, [call(3, ids), loop, wire.RouteStream(5, [-1], None)]))
    while plan := scheduler.schedule():
        scheduler.update_from_output(worker.runner.collect(worker.runner.launch(plan)))
    replies = [[] for _ in prompts]
    for message in sent:
        replies[message.request] += getattr(message, "items", [type(message)])
    return replies


def test_captured_steps_of_any_mix_match_transformers(worker, tiny):
    worker.runner._autoregressive["LLM"].capture([1, 4, 8], [16, 48])
    prompts = [(random.Random(n).choices(range(500), k=n), steps) for n, steps in SHAPES]
    for (ids, steps), reply in zip(prompts, generate(worker, prompts), strict=True):
        logits = tiny[1](torch.tensor([ids + reply])).logits[0, len(ids) - 1 : -1]
        assert (len(reply), reply) == (steps + 1, logits.argmax(1).tolist())
    assert worker.runner.captured_steps == worker.runner.steps


def test_a_step_that_raises_is_not_run_again_on_the_changed_state(worker, monkeypatch):
    module = worker.runner._autoregressive["LLM"]._module
    prompts = [([1] * 20, 2), ([2] * 20, 2), ([3] * 20, 2)]
    logits = module.logits

    def fail_once(hidden):
        monkeypatch.setattr(module, "logits", logits)
        raise RuntimeError("out of luck")

    monkeypatch.setattr(module, "logits", fail_once)
    *failed, spared = generate(worker, prompts)
    assert (failed, len(spared)) == ([[wire.Failed]] * 2, 3)


def test_slots_of_no_set_count_take_at_most_half_of_the_memory(tiny, monkeypatch):
    config = parse_config({"model": "qwen3_5", "device": "cpu"})
    deployment = Deployment(config, Checkpoint(tiny[0]))
    state = deployment.model.resources["recurrent_state"]
    monkeypatch.setattr(memory, "_memory_budget", lambda *_: 21 * 4 * math.prod(state.shape))
    place = torch.device("cpu"), torch.float32, {state.name: ALONE.whole}
    pools, _ = memory.allocate_state(deployment, 0, [state], *place)
    assert pools[state.name].total == 10
