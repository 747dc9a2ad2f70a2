"""Captured tensor walks give what eager ones do. On a CPU the graphs are stand-ins."""

import pytest
import torch

from mstar.config.schema import parse_config
from mstar.deployment import Deployment
from mstar.graph import Checkpoint
from mstar.layers.attention.dense import DensePagedAttention
from mstar.scheduler.dataflow import Dataflow
from mstar.scheduler.scheduler import Scheduler
from mstar.transport import messages as wire
from mstar.worker.loader import load_rank
from tests.support.engines import DEVICES
from tests.support.graphs import CapturableAttention, stand_in_for_cuda_graphs
from tests.toys.captured import FLOW_TOKENS, WIDTH

pytestmark = [
    pytest.mark.parametrize("device", DEVICES),
    pytest.mark.parametrize("backend", ["auto", "dense"]),
]

SEQUENCES = {"kv": 1, "context": 2, "total": 3}
LARGEST_BUCKET = 8


def use(resource, length=0, causal=True, commit=True):
    return wire.SegmentUse(SEQUENCES[resource], resource, length, causal, commit, length, None)


@pytest.fixture
def serve(device, backend, tmp_path, monkeypatch):
    """Runs programs, each a list of (function, shape, *segments). Gives results and replays."""
    if device == "cpu":
        attention = DensePagedAttention if backend == "dense" else CapturableAttention
        stand_in_for_cuda_graphs(monkeypatch.setattr, attention)

    @torch.inference_mode()
    def serve(programs, cuda_graphs):
        resources = {name: {"max_num_pages": 32} for name in ("kv", "context")}
        resources |= {name: {"backend": backend} for name in ("attn", "cross")}
        config = {
            "model": "tests.toys.captured:Captured",
            "device": device,
            "cuda_graphs": cuda_graphs,
            "max_concurrent_requests": LARGEST_BUCKET,
            "max_batch_tokens": 64,
            "resources": resources | {"total": {"max_num_slots": 16}},
        }
        deployment = Deployment(parse_config(config), Checkpoint(tmp_path))
        loaded, sent = load_rank(deployment, 0, tmp_path, print), []
        dataflow = Dataflow(0, loaded.pools, lambda _, message: sent.append(message))
        scheduler, runner = Scheduler(dataflow, loaded.limits, 64), loaded.runner
        generator = torch.Generator().manual_seed(0)
        dtype = torch.float32 if device == "cpu" else torch.bfloat16
        for request, program in enumerate(programs):
            calls = [
                wire.Call(
                    result=10 + index, node="node", forward="run", seed=0, refs={}, emit=9,
                    segments=segments, first_index=index,
                    inputs={
                        "function": function,
                        "x": torch.randn(*shape, WIDTH, generator=generator).to(device, dtype),
                    },
                )
                for index, (function, shape, *segments) in enumerate(program)
            ]  # fmt: skip
            dataflow.handle(wire.Submit(request, [*calls, wire.RouteStream(9, [-1], None)]))
        while plan := scheduler.schedule():
            scheduler.update_from_output(runner.collect(runner.launch(plan)))
        assert [message for message in sent if not isinstance(message, wire.Items)] == []
        # Read only now, when every graph has long overwritten its outputs.
        results = [m.items[0].float() for m in sorted(sent, key=lambda m: (m.request, m.index))]
        assert len(results) == sum(map(len, programs))
        return results, runner.captured_steps, runner.steps

    def compare(programs):
        eager, no_replays, _ = serve(programs, cuda_graphs=False)
        captured, replays, steps = serve(programs, cuda_graphs=True)
        assert no_replays == 0
        tolerance = 1e-5 if device == "cpu" else 0.1
        torch.testing.assert_close(captured, eager, atol=tolerance, rtol=tolerance)
        return replays, steps

    return compare


def test_caches_and_contexts_through_shrinking_batches(serve):
    encode = ("_encode", [FLOW_TOKENS], use("context", FLOW_TOKENS))
    attend = ("_attend", [], use("kv", 1), use("context"))
    flow = ("_flow", [FLOW_TOKENS], use("kv", FLOW_TOKENS, causal=False, commit=False))
    replays, steps = serve(
        [
            [encode, ("_prefill", [prompt], use("kv", prompt)), *[attend] * count, flow, attend]
            for prompt, count in [(1, 7), (15, 1), (16, 2), (17, 4), (3, 4), (2, 6), (5, 3)]
        ]
    )
    assert replays == steps > 10


def test_slots_keep_each_rows_state_and_padding_touches_none(serve):
    step = ("_accumulate", [], use("total"))
    assert serve([[step] * count for count in (7, 1, 2, 3, 4, 5, 6)]) == (7, 7)


@pytest.mark.parametrize(
    "programs",
    [
        [[("_accumulate", [], use("total"))]] * (LARGEST_BUCKET + 1),
        [[("_prefill", [40], use("kv", 40))]] * 2,
        [[("_flow", [FLOW_TOKENS + 1], use("kv", FLOW_TOKENS + 1))]],
    ],
    ids=["too many rows", "too many tokens", "another shape"],
)
def test_a_step_that_fits_no_graph_runs_eagerly(serve, programs):
    assert serve(programs) == (0, 1)


def test_a_capture_that_fails_warns_and_runs_eagerly(serve, caplog):
    for function in ("_waits", "_peeks", "_late"):
        assert serve([[(function, [])]] * 3) == (0, 1)
    warnings = {message.split()[0]: message for message in caplog.messages if "eagerly" in message}
    assert warnings.keys() == {"_waits", "_peeks", "_sums", "_late"}
    assert "pass them in as tensors" in warnings["_peeks"]
    assert "rows first" in warnings["_sums"]
    assert warnings["_late"] == "_late of 'node' runs eagerly, as its capture failed: not now"
