"""Experts in one tensor load as the same experts do when they are stored one by one."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from mstar.config.schema import ExpertSettings
from mstar.distributed.parallel import Group, Parallel, building_for
from mstar.errors import StartupError
from mstar.graph import Checkpoint
from mstar.layers import MixtureOfExperts, Weights
from mstar.layers.loading.stacked import unstack_experts
from mstar.layers.quantization.base import using_method
from mstar.layers.quantization.packed_method import PackedLinearMethod
from tests.checkpoints.folders import edit, fresh_model, ours, write_configs

GATE_UP, DOWN = "mlp.experts.gate_up_proj", "mlp.experts.down_proj"
FIRST = "mlp.experts.0.gate_proj.weight"


@pytest.mark.parametrize("mode", ["tp", "ep"])
@pytest.mark.parametrize("transposed", [False, True])
# At the last two, one of the tensors is square.
@pytest.mark.parametrize("inner", [12, 8, 16])
def test_each_rank_gets_its_part(tmp_path, mode, transposed, inner):
    gate_up, down = torch.randn(4, 2 * inner, 16), torch.randn(4, 16, inner)
    stored = {GATE_UP: gate_up, DOWN: down}
    files = {name: (w.mT if transposed else w).contiguous() for name, w in stored.items()}
    for number, (name, tensor) in enumerate(
        (files | {"mlp.gate.weight": torch.ones(4, 16)}).items()
    ):
        save_file({name: tensor}, tmp_path / f"model-{number + 1}-of-3.safetensors")
    for rank in range(2):
        with building_for(Parallel(Group(rank, 2), experts=ExpertSettings(mode))):
            module = nn.ModuleDict({"mlp": MixtureOfExperts(16, inner, 4, 2)})
        layer = Weights(Checkpoint(tmp_path), torch.device("cpu"), torch.float32).load(module).mlp
        own = gate_up.chunk(2)[rank], down.chunk(2)[rank]
        if mode == "tp":
            own = torch.cat(gate_up.chunk(4, 1)[rank::2], 1), down.chunk(2, 2)[rank]
        assert layer.gate_up.equal(own[0])
        assert layer.down.equal(own[1])


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_omni"])
def test_both_forms_that_transformers_saves_give_the_same_weights(tmp_path, family):
    write_configs(tmp_path, family, pad_token_id=0)
    model, loaded = fresh_model(tmp_path, family), []
    for one_by_one in (True, False):
        model.save_pretrained(tmp_path, save_original_format=one_by_one)
        assert (b"gate_up_proj" in (tmp_path / "model.safetensors").read_bytes()) != one_by_one
        weights = Weights(Checkpoint(tmp_path), torch.device("cpu"), torch.float32)
        with weights.as_default():
            loaded.append(
                [n.build(weights).state_dict() for n in ours(tmp_path, family).nodes.values()]
            )
    torch.testing.assert_close(*loaded, rtol=0, atol=0)


@pytest.mark.parametrize("rank", [0, 1])
def test_block_scales_follow_their_weights(tmp_path, rank):
    """As Qwen3-VL's FP8 checkpoints have them."""
    stored, exact = {"mlp.gate.weight": torch.ones(2, 384)}, []
    for name, blocks in ((GATE_UP, (3, 4)), (DOWN, (2, 3))):
        codes = stored[name] = torch.randn(2, *(128 * n for n in blocks)).to(torch.float8_e4m3fn)
        scales = stored[f"{name}_scale_inv"] = torch.rand(2, *blocks)
        exact.append((codes.float() * scales.kron(torch.ones(1, 128, 128))).mT)
    save_file(stored, tmp_path / "model.safetensors")
    edit(tmp_path, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    with building_for(Parallel(Group(rank, 2))), using_method(PackedLinearMethod):
        module = nn.ModuleDict({"mlp": MixtureOfExperts(384, 256, 2, 1)})
    layer = Weights(Checkpoint(tmp_path), torch.device("cpu"), torch.float32).load(module).mlp
    torch.testing.assert_close(layer.gate_up, torch.cat(exact[0].chunk(4, 1)[rank::2], 1))
    torch.testing.assert_close(layer.down, exact[1].chunk(2, 2)[rank])


@pytest.mark.parametrize(
    ("shapes", "cause"),
    [
        ({GATE_UP: (2, 8, 6)}, "but no mlp.experts.down_proj"),
        ({GATE_UP: (2, 8, 6), DOWN: (2, 4, 6)}, "does not fit"),
        ({GATE_UP: (2, 8, 6), DOWN: (2, 6, 4), FIRST: (4, 6)}, "both"),
        ({GATE_UP: (2, 192, 6), DOWN: (2, 6, 96), f"{GATE_UP}_scale_inv": (2, 2, 1)}, "spans"),
    ],
)
def test_stacks_that_do_not_fit_are_named(shapes, cause):
    with pytest.raises(StartupError, match=cause):
        unstack_experts({name: torch.empty(shape) for name, shape in shapes.items()}, [FIRST])
