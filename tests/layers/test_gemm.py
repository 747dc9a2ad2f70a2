"""The kernel for a few tokens, and FP8 arithmetic for many, against PyTorch's GEMM."""

import pytest
import torch
import torch.nn.functional as F

from mstar.layers import FusedLinear, mark_as_decoder, ops
from mstar.layers.kernels import fp8 as fp8_kernels
from mstar.layers.kernels import gemm as kernels
from mstar.layers.quantization import fp8
from mstar.layers.quantization.base import unquantized, using_method
from mstar.layers.quantization.fp8_method import Fp8LinearMethod
from mstar.layers.quantization.packed import PackedWeight
from tests.layers import test_fp8
from tests.layers.test_experts import assert_rows_close
from tests.layers.test_fp8 import uneven
from tests.layers.test_kernels import ON_GPU, random, there

PACKING = pytest.mark.parametrize("packed", [False, True], ids=["plain", "packed"])


def weights(packed, *shape):
    """Values that both forms hold exactly, and the form that the kernel gets."""
    matrix = fp8.fake_quantize(uneven(*shape))
    return matrix, test_fp8.packed(matrix) if packed else there(matrix)[0]


def layer_of(matrix, packed, bias=None):
    with using_method(Fp8LinearMethod if packed else unquantized):
        layer = FusedLinear(matrix.shape[1], {"both": len(matrix)}, bias is not None)
    layer.weight.data = there(matrix)[0]
    if bias is not None:
        layer.bias.data = there(bias)[0]
    layer.method.process_weights_after_loading(layer)
    return layer


# Each tiling, with the inputs whole and in parts.
@PACKING
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs", "biased"),
    [(1, 1120, 80, 0), (16, 96, 70, 1), (20, 576, 64, 1), (70, 320, 144, 0)],
)
def test_the_kernel_matches_pytorch(tokens, inputs, outputs, biased, gated, packed):
    x, bias = random(tokens, inputs), random(outputs) / 8 if biased else None
    matrix, held = weights(packed, outputs, inputs)
    expected = ops.swiglu(F.linear(x, matrix, bias)) if gated else F.linear(x, matrix, bias)
    x, bias = there(x, bias)
    # The second finds the counters as the first left them.
    for upcoming in (None, held.words if packed else held):
        assert_rows_close(kernels.multiply(x, held, bias, gated, upcoming), expected)


@pytest.mark.parametrize("tokens", [(2, 3), (260,)], ids=["short", "long"])
def test_layers_with_packed_weights(tokens, monkeypatch):
    monkeypatch.setattr(Fp8LinearMethod, "packs_on_cpu", True)
    x, (matrix, _) = random(*tokens, 64), weights(True, 64, 64)
    layers = torch.nn.Sequential(layer_of(matrix, True), layer_of(matrix, True))
    mark_as_decoder(layers)
    assert not hasattr(layers[0], "weight")
    actual = layers[0](*there(x))
    assert_rows_close(actual.flatten(0, -2), F.linear(x, matrix).flatten(0, -2))
    assert actual.shape == x.shape


@pytest.mark.parametrize("tokens", [3, 40])
def test_the_kernel_reads_integers(tokens):
    x, [matrix] = random(tokens, 320), there(uneven(144, 320))
    expected = F.linear(x, fp8.fake_quantize(matrix.float().cpu(), integers=True))
    actual = kernels.multiply(*there(x), test_fp8.packed(matrix, integers=True), None, False)
    assert_rows_close(actual, expected)


def as_the_kernel_rounds(x):
    values, scales = fp8_kernels.quantize_tokens(*there(x))
    return (
        PackedWeight("e4m3", values.view(torch.int16), scales[:, None], x.shape[1])
        .dequantize()
        .cpu()
    )


@pytest.mark.parametrize("inputs", [96, 1120])
def test_tokens_are_packed_in_the_order_of_weights(inputs):
    x = uneven(200 if ON_GPU else 20, inputs)
    x[0] = 0
    same = (
        torch.isclose(as_the_kernel_rounds(x), fp8.fake_quantize_tokens(x), atol=0).float().mean()
    )
    # A tie may fall either way, and Triton's interpreter loses the carry when it rounds up.
    assert same > (0.99 if ON_GPU else 0.9)


@pytest.mark.gpu
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs", "biased"), [(513, 96, 32, 1), (2048, 8192, 3072, 0)]
)
def test_fp8_arithmetic_matches_pytorch(tokens, inputs, outputs, biased, gated):
    x, bias = uneven(tokens, inputs) * 64, random(outputs) / 8 if biased else None
    matrix, _ = weights(True, outputs, inputs)
    if not fp8_kernels.has_fp8_tensor_cores(torch.device("cuda", 0)):
        pytest.skip("needs a Hopper card")
    expected, layer = F.linear(as_the_kernel_rounds(x), matrix, bias), layer_of(matrix, True, bias)
    layer.quantizes_inputs = True
    actual = layer.swiglu(*there(x)) if gated else layer(*there(x))
    assert_rows_close(actual, ops.swiglu(expected) if gated else expected)


@pytest.mark.gpu
@PACKING
@pytest.mark.parametrize("tokens", [1, 16, 32, 200, 300])
def test_a_chain_of_real_size_repeats_exactly(tokens, packed):
    """Each GEMM starts while the one before it runs."""
    gate_up, down = fp8.fake_quantize(uneven(8192, 3072)), fp8.fake_quantize(uneven(3072, 4096))
    first, second = layer_of(gate_up, packed), layer_of(down, packed)
    mark_as_decoder(torch.nn.ModuleList([first, second]))
    [x] = there(random(tokens, 3072))

    def chain():
        inner = first.swiglu(x)
        return inner, second(inner)

    (inner, out), *others = (chain() for _ in range(50))
    assert_rows_close(inner, ops.swiglu(F.linear(x.float().cpu(), gate_up)))
    assert_rows_close(out, F.linear(inner.float().cpu(), down))
    assert all(torch.equal(out, other) for _, other in others)
