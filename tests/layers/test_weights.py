import pytest
import torch
from safetensors.torch import save_file

from mstar.errors import StartupError
from mstar.graph import Checkpoint
from mstar.layers import FusedLinear, Weights

GOOD = {"m.a.weight": torch.ones(2, 3), "m.b.weight": torch.eye(3), "m.b.bias": torch.ones(3)}


def load(folder, tensors):
    save_file(tensors, folder / "model.safetensors")
    module = torch.nn.ModuleDict({"fused": FusedLinear(3, {"a": 2, "b": 3}, bias=["b"])})
    weights = Weights(Checkpoint(folder), torch.device("cpu"), torch.float32)
    return weights.load(module, {"^": "m."}, ignore=("other.",))["fused"]


def test_parts_are_fused_and_other_nodes_weights_ignored(tmp_path):
    fused = load(tmp_path, GOOD | {"other.weight": torch.ones(1)})
    assert fused(torch.tensor([[1.0, 2, 3]])).tolist() == [[6, 6, 2, 3, 4]]


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (dict(list(GOOD.items())[:2]), "lacks weights: m.b.bias"),
        (GOOD | {"m.a.bias": torch.ones(2)}, "unexpected weights: m.a.bias"),
        (GOOD | {"m.b.bias": torch.ones(1)}, r"shape \[1\], but the config implies \[3\]"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(tmp_path, tensors, message):
    with pytest.raises(StartupError, match=message):
        load(tmp_path, tensors)
