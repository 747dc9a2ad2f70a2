"""Pi0.5's captures and loading, with no worker process."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from mstar.errors import StartupError
from mstar.model.pi05 import flow, network, vision
from tests.model.pi05.oracle import Oracle
from tests.model.pi05.workers import Worker, save_random_weights
from tests.support.graphs import stand_in_for_cuda_graphs
from tests.support.robots import scene


def observation(seed, cameras, tokens):
    made = scene(seed, cameras)
    return made.cameras, list(range(seed, seed + tokens)), made.noise


def test_graphs_give_what_eager_steps_do(tmp_path, monkeypatch, caplog):
    save_random_weights(tmp_path)
    stand_in_for_cuda_graphs(monkeypatch.setattr)
    monkeypatch.setattr(network, "_CAPTURED_CHUNKS", (1, 4))
    monkeypatch.setattr(network, "_STEP", 100)
    monkeypatch.setattr(vision, "_CAPTURED_PICTURES", (2, 4))
    settings = {"model_kwargs": {"flow_steps": 3}}
    eager, captured = (Worker(tmp_path, cuda_graphs=on, **settings) for on in (False, True))
    three = [observation(1, 3, 9), observation(2, 1, 70), observation(3, 2, 33)]
    for batch in ([observation(0, 2, 200)], three, three[:1]):
        np.testing.assert_allclose(captured.act(*batch), eager.act(*batch), atol=1e-4)
    assert (captured.runner.captured_steps, eager.runner.captured_steps) == (10, 0)
    assert "eagerly" not in caplog.text


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU runs the kernels themselves")
def test_the_flows_kernels_fit_together_in_tritons_interpreter(tmp_path, monkeypatch):
    save_random_weights(tmp_path)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    worker = Worker(tmp_path, model_kwargs={"flow_steps": 2, "action_horizon": 3})
    batch = [(*asked[:2], asked[2][:3]) for asked in (observation(1, 3, 40), observation(2, 1, 9))]
    expected = worker.act(*batch)
    for predicate in ("_has_kernels", "_has_tensor_cores"):
        monkeypatch.setattr(flow, predicate, lambda x: True)
    monkeypatch.setattr(flow, "ops", None)
    np.testing.assert_allclose(worker.act(*batch), expected, atol=1e-5)


def test_half_precision_stays_near_float32(tmp_path):
    save_random_weights(tmp_path)
    exact, half = (
        Worker(tmp_path, dtype=dtype).act(observation(0, 2, 40))
        for dtype in ("float32", "bfloat16")
    )
    assert half.dtype == np.float32
    assert 0 < abs(half - exact).mean() < 0.005


def test_what_transformers_saves_loads_too(tmp_path):
    (published := tmp_path / "published").mkdir()
    Oracle(published).model.save_pretrained(saved := tmp_path / "saved", max_shard_size="1MB")
    asked = observation(0, 2, 12)
    np.testing.assert_array_equal(Worker(saved).act(asked), Worker(published).act(asked))


@pytest.mark.parametrize(
    ("removed", "added", "cause"),
    [
        ("expert.time_mlp_out.bias", None, "lacks weights: expert.time_mlp_out.bias"),
        (None, "state_proj.weight", "unexpected weights: state_proj.weight"),
        (None, "vision.head.probe", "unexpected weights: vision.head.probe"),
        ("expert.layers.0.input_layernorm.dense.weight", None, "not a Pi0.5"),
    ],
)
def test_a_checkpoint_of_another_model_is_refused(tmp_path, removed, added, cause):
    save_random_weights(tmp_path)
    weights = load_file(shutil.move(path := tmp_path / "model.safetensors", tmp_path / "old"))
    spare = weights.pop(removed, weights["projector.linear.bias"].clone())
    save_file(weights | ({added: spare} if added else {}), path)
    with pytest.raises(StartupError, match=cause):
        Worker(tmp_path)
