"""A further format of weights needs no change to the layers."""

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn

from mstar.distributed.parallel import Group, Parallel, building_for
from mstar.layers import FeedForward, FusedLinear, MixtureOfExperts, OutputHead, ops
from mstar.layers.loading.shard import Shard
from mstar.layers.moe.ops import HeldExperts, run_experts
from mstar.layers.quantization import fp8
from mstar.layers.quantization.base import (
    LinearBase,
    LinearMethod,
    UnquantizedLinearMethod,
    unquantized,
    using_method,
)
from mstar.layers.quantization.fp8_method import Fp8LinearMethod
from tests.layers.test_weights import weights_in

WIDTH = 32


class Bytes(LinearMethod):
    """Sixty-fourths as int8, under keys of its own. No float matrix ever exists."""

    def __init__(self, layer):
        self.held = {}

    def create_weights(self, layer, **shapes):
        self.held = {name: torch.zeros(shape, dtype=torch.int8) for name, shape in shapes.items()}

    def shards(self, layer, part):
        target = self.held[part.matrix][part.place]
        yield f"{part.name}.qweight", Shard(target, part.shape, part.dim, part.start)

    def process_weights_after_loading(self, layer):
        pass

    def apply(self, layer, x, bias, gated=False, prefetches=True):
        out = F.linear(x, self.held["weight"] / 64, bias)
        return ops.swiglu(out) if gated else out

    def apply_experts(self, layer, x, routes, first, total):
        matrices = (self.held[name] / 64 for name in ("gate_up", "down"))
        return run_experts(x, routes, HeldExperts(*matrices, first, total))

    def stored_weight(self, layer):
        return self.held["weight"]


class LoneRank(Group):
    def all_reduce(self, x):
        return x

    def gather(self, x, dim=0):
        return x


def network(method, group):
    with using_method(method), building_for(Parallel(group)):
        return nn.ModuleDict(
            {
                "mlp": FeedForward(WIDTH, 64, "gelu"),
                "qk": FusedLinear(WIDTH, {"q": 16, "k": 16}, ["q"], split_unit=8),
                "moe": MixtureOfExperts(WIDTH, 64, 4, 2),
                "head": OutputHead(100, WIDTH),
            }
        )


def process(module):
    for layer in module.modules():
        if isinstance(layer, LinearBase):
            layer.method.process_weights_after_loading(layer)
    return module


@pytest.mark.parametrize("group", [Group(), LoneRank(1, 2)], ids=["whole", "second of two"])
def test_a_format_of_its_own_loads_and_runs_in_every_kind_of_layer(tmp_path, group):
    plain, packed = {}, {}
    for path, layer in network(unquantized, Group()).named_modules():
        for name, shard in layer.shards(path) if isinstance(layer, LinearBase) else ():
            values = torch.randint(-20, 20, shard.shape, dtype=torch.int8)
            plain[name] = values / 64
            if name.endswith("weight") and layer.role != "router":
                packed[name.replace(".weight", ".qweight")] = values
            else:
                packed[name] = plain[name]
    loaded = []
    for method, saved in ((unquantized, plain), (Bytes, packed)):
        save_file(saved, tmp_path / "model.safetensors")
        loaded.append(process(weights_in(tmp_path).load(network(method, group))))
    x = torch.randn(5, WIDTH)
    for name, layer in loaded[1].items():
        torch.testing.assert_close(layer(x), loaded[0][name](x))
    assert [name for name, _ in loaded[1].named_parameters() if "bias" not in name] == [
        "moe.gate.weight"
    ]


def test_fp8_quantizes_once_and_spares_routers():
    module = network(Fp8LinearMethod, Group())
    for layer in module.modules():
        # Reading a matrix during the build gives a plain one.
        getattr(layer, "down" if isinstance(layer, MixtureOfExperts) else "weight", None)
    before = {name: weight.normal_().clone() for name, weight in module.named_parameters()}
    after = {name: w.to_dense() for name, w in process(process(module)).named_parameters()}
    assert len(before) == 10
    for name, weight in before.items():
        kept = name.endswith(("bias", "moe.gate.weight"))
        expected = weight if kept else fp8.fake_quantize(weight, integers=name == "head.weight")
        assert torch.equal(after[name], expected), name
    assert isinstance(module.moe.gate.method, UnquantizedLinearMethod)
    assert module.mlp.fc1.method.plain_weight(module.mlp.fc1) is None
