"""Layers that load a quantized checkpoint, against plain ones with the values that it stands for.

With no GPU, Triton's interpreter runs the kernels.
"""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from mstar.config.schema import ExpertSettings
from mstar.distributed.parallel import Group, Parallel, building_for
from mstar.errors import StartupError
from mstar.graph import Checkpoint
from mstar.layers import (
    FusedLinear,
    Linear,
    MixtureOfExperts,
    OutputHead,
    Weights,
    mark_as_decoder,
    ops,
)
from mstar.layers.kernels import gemm, gemv
from mstar.layers.quantization import fp8, packed_method
from mstar.layers.quantization.base import LinearBase, unquantized, using_method
from mstar.layers.quantization.fp8_method import Fp8LinearMethod
from mstar.layers.quantization.packed import Codes, pack
from mstar.layers.quantization.packed_method import PackedLinearMethod
from mstar.worker.estimate import tensor_bytes
from tests.layers.test_experts import assert_rows_close
from tests.layers.test_kernels import DEVICE, DTYPE, random, there
from tests.layers.test_linear_method import LoneRank, process
from tests.support.quantized import SCHEMES, write_quantized

# Neither is a multiple of 128, and nor is a rank's half of either.
WIDTH, INNER = 192, 64
WHOLE = Parallel(Group())
SECOND_OF_TWO = Parallel(LoneRank(1, 2))


@pytest.fixture(autouse=True)
def packing(monkeypatch):
    monkeypatch.setattr(PackedLinearMethod, "packs_on_cpu", True)


def dense():
    layers = {
        "both": FusedLinear(WIDTH, {"gate_proj": 40, "up_proj": 40}, True, split_unit=4),
        "down_proj": Linear(WIDTH, 72, split="inputs"),
        "lm_head": OutputHead(104, WIDTH),
    }
    mark_as_decoder(layers := nn.ModuleDict(layers))
    return layers


def load(build, folder, method=PackedLinearMethod, parallel=WHOLE, device=DEVICE, random=False):
    dtype = torch.float32 if device == "cpu" else DTYPE
    weights = Weights(Checkpoint(folder, random), torch.device(device), dtype)
    with weights.as_default(), using_method(method), building_for(parallel):
        return process(weights.load(build()))


def write(build, folder, scheme, pattern=r"_proj|lm_head"):
    """Gives the folder of the plain twin."""
    with using_method(unquantized):
        layers = [pair for pair in build().named_modules() if isinstance(pair[1], LinearBase)]
    shapes = {key: shard.shape for path, layer in layers for key, shard in layer.shards(path)}
    tensors = {key: random(*shape) / 16 for key, shape in shapes.items()}
    meant = write_quantized(folder, tensors, scheme, pattern)
    (folder / "plain").mkdir()
    save_file(meant, folder / "plain/model.safetensors")
    return folder / "plain"


def assert_same(ours, theirs, tokens):
    for name, layer in ours.items():
        x = random(tokens, layer.own_shape[1] if name != "mlp" else WIDTH)
        call = "swiglu" if name == "both" else "forward"
        assert_rows_close(getattr(layer, call)(*there(x)), getattr(theirs[name], call)(x))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_dense_layers_stay_packed_and_multiply_by_the_stored_values(tmp_path, scheme):
    plain = write(dense, tmp_path, scheme)
    for parallel, tokens in ((WHOLE, 1), (SECOND_OF_TWO, 5)):
        ours = load(dense, tmp_path, parallel=parallel)
        assert [name for name, _ in ours.named_parameters()] == ["both.bias"]
        assert_same(ours, load(dense, plain, unquantized, parallel, "cpu"), tokens)
        sized = load(dense, tmp_path, parallel=parallel, device="meta")
        # The estimate cannot know how an order divides the groups among the ranks.
        if "order" not in scheme:
            assert tensor_bytes(sized.down_proj) == tensor_bytes(ours.down_proj)


@pytest.mark.parametrize(
    ("scheme", "pattern", "parallel"),
    [
        ("fp8 block", "_proj", SECOND_OF_TWO),
        ("gptq act-order", "_proj", SECOND_OF_TWO),
        ("awq", r"experts\.", WHOLE),
        (
            "compressed fp8 channel",
            "_proj",
            Parallel(LoneRank(1, 2), experts=ExpertSettings(parallel="ep")),
        ),
        ("gptq", r"experts.0.gate_proj|down_proj|mlp.gate", WHOLE),
    ],
    ids=["tp", "tp with orders", "plain shared expert", "ep", "mixed, and the router"],
)
def test_experts(tmp_path, scheme, pattern, parallel):
    def build():
        shared = 0 if "mlp.gate" in pattern or parallel.experts.parallel == "ep" else 2 * INNER
        return nn.ModuleDict({"mlp": MixtureOfExperts(WIDTH, INNER, 2, 2, shared=shared)})

    plain = write(build, tmp_path, scheme, pattern)
    ours = load(build, tmp_path, parallel=parallel)
    assert [name for name, _ in ours.named_parameters()] == ["mlp.gate.weight"]
    assert_same(ours, load(build, plain, unquantized, parallel, "cpu"), 3)


def test_a_fused_layer_with_a_plain_part(tmp_path):
    plain = write(dense, tmp_path, "fp8 block", "gate_proj")
    ours = load(dense, tmp_path)
    assert [tensor.dtype for tensor in ours.both.packed] == [torch.int16, torch.float32, DTYPE]
    assert_same(ours, load(dense, plain, unquantized, device="cpu"), 2)


@pytest.mark.parametrize("scheme", ["gptq act-order", "compressed fp8 block"])
def test_a_model_that_reads_a_matrix_while_it_is_built_gets_a_plain_one(tmp_path, scheme):
    meant = load_file(write(dense, tmp_path, scheme) / "model.safetensors")
    weights = Weights(Checkpoint(tmp_path), torch.device(DEVICE), torch.float32)
    with weights.as_default(), using_method(PackedLinearMethod):
        layers = dense()
        before = layers.down_proj.weight
        after = weights.load(layers).both.weight
    torch.testing.assert_close(before.cpu(), meant["down_proj.weight"])
    torch.testing.assert_close(after[40:].cpu(), meant["up_proj.weight"])


def test_fp8_never_holds_more_than_one_plain_matrix(tmp_path, monkeypatch):
    plain, alive = write(dense, tmp_path, "awq", "down_proj"), []
    meant = load_file(plain / "model.safetensors")

    def build():
        alive.append(layers := dense())
        return layers

    def pack_while_counting(codes):
        assert all(weight.ndim == 1 for weight in alive[0].parameters())
        return pack(codes)

    monkeypatch.setattr(packed_method, "pack", pack_while_counting)
    ours = load(build, tmp_path, Fp8LinearMethod)
    for name in ("gate_proj", "up_proj", "lm_head"):
        meant[f"{name}.weight"] = (
            fp8.fake_quantize(there(meant[f"{name}.weight"])[0], name == "lm_head").float().cpu()
        )
    save_file(meant, plain / "model.safetensors")
    assert_same(ours, load(dense, plain, unquantized, device="cpu"), 2)


@pytest.mark.parametrize("scheme", ["gptq act-order", "fp8 block"])
def test_random_weights_have_the_usual_spread_and_are_the_same_on_every_layout(tmp_path, scheme):
    Checkpoint(tmp_path).write("config.json", {"quantization_config": SCHEMES[scheme][0]})
    whole, half = (load(dense, tmp_path, parallel=p, random=True) for p in (WHOLE, SECOND_OF_TWO))
    assert [name for name, _ in whole.named_parameters()] == ["both.bias", "lm_head.weight"]
    x = random(2, WIDTH) * (torch.arange(WIDTH) >= WIDTH // 2)
    expected = whole.down_proj(*there(x)).float().cpu()
    assert 0.3 < expected.std() < 1.2
    assert_rows_close(half.down_proj(*there(x[:, WIDTH // 2 :])), expected)


def with_nan(values):
    values.view(torch.uint8)[0, 0] = 0xFF
    return values


@pytest.mark.parametrize(
    ("scheme", "key", "change", "cause"),
    [
        ("awq", "qzeros", None, "lacks down_proj.qzeros"),
        ("awq", "scales", lambda t: t[:2], r"shape \[2, 72\], which does not fit 4-bit awq in"),
        ("awq", "scales", lambda t: t / 0, "not all finite"),
        ("gptq", "qweight", lambda t: t.T.contiguous(), r"the config implies \[24, 72\]"),
        ("gptq", "bias", lambda _: torch.ones(72), "unexpected weights: down_proj.bias"),
        ("gptq act-order", "g_idx", None, "lacks down_proj.g_idx"),
        ("gptq act-order", "g_idx", lambda t: t + 1, "a group that has no scale"),
        ("fp8 block", "weight_scale_inv", None, "has no scales"),
        ("fp8 block", "weight", lambda t: t.to(torch.float8_e5m2), "not E4M3"),
        ("fp8 block", "weight", with_nan, "holds NaN"),
        ("fp8 block", "qweight", lambda _: torch.ones(2), "does not describe"),
    ],
)
def test_tensors_that_do_not_fit_the_config_are_refused(tmp_path, scheme, key, change, cause):
    write(dense, tmp_path, scheme)
    tensors = {}
    for path in tmp_path.glob("*.safetensors"):
        tensors |= load_file(path)
    stored = tensors.pop(f"down_proj.{key}", None)
    save_file(
        tensors | ({f"down_proj.{key}": change(stored)} if change else {}),
        tmp_path / "model.safetensors",
    )
    with pytest.raises(StartupError, match=cause):
        load(dense, tmp_path)


def random_matrix(kind, outputs, inputs, group):
    values, groups = random(outputs, inputs), torch.arange(inputs) // group
    scales = (torch.rand(outputs, int(groups[-1]) + 1) + 0.5) / 64
    if kind == "e4m3":
        codes = values.to(torch.float8_e4m3fn).view(torch.uint8)
        return Codes(kind, codes.to(DEVICE), scales.to(DEVICE), groups)
    codes, zeros = (torch.randint(16, t.shape, dtype=torch.uint8) for t in (values, scales))
    return Codes(kind, codes.to(DEVICE), scales.to(DEVICE), groups, zeros.to(DEVICE))


@pytest.mark.parametrize("kind", ["int4", "e4m3"])
@pytest.mark.parametrize(
    ("tokens", "inputs", "group"),
    [(2, 1200, 128), (20, 576, 32), (70, 320, 64), (40, 704, 128), (300, 200, 32)],
)
def test_each_tiling(kind, tokens, inputs, group):
    matrix, x = random_matrix(kind, 12, inputs, group), random(tokens, inputs)
    expected = x @ matrix.dequantize().cpu().T
    assert_rows_close(gemm.multiply(*there(x), pack(matrix), None, False), expected)


@pytest.mark.parametrize(("inputs", "group", "gated"), [(3200, 128, 0), (576, 64, 1), (200, 32, 0)])
def test_one_token_errs_less_than_bfloat16_weights_would(inputs, group, gated):
    # With few rows, the largest product of a SwiGLU would decide both norms by itself.
    matrix, x, bias = random_matrix("int4", 90, inputs, group), random(1, inputs), random(90)
    x[0, 5] = 256
    finish, weight = ops.swiglu if gated else torch.clone, matrix.dequantize().cpu()
    expected, rounded = (finish(x @ w.T + bias) for w in (weight, weight.bfloat16().float()))
    # Float32 inputs keep the result from being rounded too.
    actual = gemv.multiply(x.to(DEVICE), pack(matrix), bias.to(DEVICE), bool(gated), None).cpu()
    assert (actual - expected).norm() < (rounded - expected).norm() / 4
    x[0, -1] = torch.nan
    assert gemv.multiply(x.to(DEVICE), pack(matrix), None, bool(gated), None).isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["int4", "e4m3"])
@pytest.mark.parametrize("tokens", [1, 16, 64, 384, 2048])
def test_a_chain_of_real_size_repeats_exactly(kind, tokens):
    """Each GEMM starts while the one before it runs."""
    matrices = random_matrix(kind, 8192, 3072, 128), random_matrix(kind, 3072, 4096, 128)
    (gate_up, down), [x] = map(pack, matrices), there(random(tokens, 3072))

    def chain():
        inner = gemm.multiply(x, gate_up, None, True, down.words)
        return inner, gemm.multiply(inner, down, None, False)

    (inner, out), *others = (chain() for _ in range(50))
    gate, up = (x.float() @ matrices[0].dequantize().T).cpu().chunk(2, dim=1)
    assert_rows_close(inner, nn.functional.silu(gate) * up)
    assert_rows_close(out, (inner.float() @ matrices[1].dequantize().T).cpu())
    assert all(torch.equal(out, other) for _, other in others)
