import pytest
import torch

from mstar.config.schema import parse_config
from mstar.deployment import Deployment
from mstar.graph import Checkpoint
from mstar.worker.cuda_graph.generic import CapturedFunction
from mstar.worker.cuda_graph.sizes import decode_sizes, prefill_sizes
from mstar.worker.loader import load_rank
from tests.support.graphs import stand_in_for_cuda_graphs


@pytest.mark.parametrize("sizes", [decode_sizes, prefill_sizes])
def test_a_higher_level_adds_buckets_and_drops_none(sizes):
    coarse, usual, fine = (sizes(10_000, level) for level in range(3))
    assert set(coarse) < set(usual) < set(fine)
    assert all(candidate == sorted(set(candidate)) for candidate in (coarse, usual, fine))


@pytest.mark.parametrize(
    ("level", "rows", "tokens"),
    [
        (0, [1, 2, 4, 8, 16, 28], [16, 32, 64, 100]),
        (1, [1, 2, 4, 8, 16, 24, 28], [16, 32, 64, 96, 100]),
        (2, [*range(1, 9), 12, 16, 20, 24, 28], [8, 16, 32, 48, 64, 80, 96, 100]),
    ],
)
@torch.inference_mode()
def test_the_level_picks_what_a_worker_captures(tmp_path, monkeypatch, level, rows, tokens):
    stand_in_for_cuda_graphs(monkeypatch.setattr)
    recorded = {}
    monkeypatch.setattr(
        CapturedFunction,
        "record",
        lambda function, size, memory: recorded.setdefault(function.name, []).insert(0, size),
    )
    limits = {"max_concurrent_requests": 28, "max_batch_tokens": 100, "compile_level": level}
    config = parse_config({"model": "tests.toys.captured:Captured", "device": "cpu"} | limits)
    load_rank(Deployment(config, Checkpoint(tmp_path)), 0, tmp_path, print)
    assert (recorded["_accumulate"], recorded["_prefill"]) == (rows, tokens)
