"""The rounding, and the kernels that read packed matrices against GEMMs with rounded ones."""

import pytest
import torch

from mstar.layers.kernels import experts as expert_kernels
from mstar.layers.kernels import gemm
from mstar.layers.moe import ops
from mstar.layers.moe.ops import HeldExperts, Routes
from mstar.layers.quantization import fp8
from mstar.layers.quantization.packed import join, pack
from tests.layers.test_experts import assert_rows_close
from tests.layers.test_kernels import DEVICE, random, there


def uneven(*shape):
    """Rows of very different sizes."""
    return random(*shape) * 2.0 ** torch.randint(-9, -2, (*shape[:-1], 1))


def packed(matrix, integers=False):
    [rows] = there(matrix.flatten(0, -2))
    return join([pack(fp8.quantize(rows, integers))], len(matrix) if matrix.ndim == 3 else 0)


def as_the_kernel_reads(weight):
    return gemm.multiply(*there(torch.eye(weight.inputs)), weight, None, False).T.float().cpu()


def test_a_weight_moves_by_at_most_a_sixteenth():
    matrix = uneven(40, 64)
    matrix[3] = 0
    smallest = matrix.abs().amax(1, keepdim=True) / 2**17
    assert ((fp8.fake_quantize(matrix) - matrix).abs() <= matrix.abs() / 16 + smallest).all()
    assert fp8.fake_quantize(matrix).ne(matrix).any()


def test_as_an_integer_it_moves_by_at_most_half_a_step():
    matrix = uneven(40, 64)
    matrix[3] = 0
    errors = (fp8.fake_quantize(matrix, integers=True) - matrix).abs()
    assert errors.any()
    assert (errors <= matrix.abs().amax(1, keepdim=True) / 253).all()


def test_a_tokens_largest_input_keeps_its_value():
    x = uneven(40, 64)
    x[3] = 0
    largest, rounded = x.abs().amax(1, keepdim=True), fp8.fake_quantize_tokens(x)
    assert torch.allclose(rounded.abs().amax(1, keepdim=True), largest, atol=0)
    assert ((rounded - x).abs() <= x.abs() / 16 + largest / 2**17).all()
    assert rounded.ne(x).any()


def test_a_ranks_part_of_a_row_rounds_as_the_whole():
    matrix = uneven(40, 64)
    matrix[matrix.abs() < matrix.abs().amax(1, keepdim=True) / 14_000] = 0
    parts = [fp8.fake_quantize(part) for part in matrix.chunk(2, dim=1)]
    assert torch.equal(torch.cat(parts, dim=1), fp8.fake_quantize(matrix))


def test_every_value_of_a_byte_survives_packing():
    values = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num()
    matrix = torch.stack([values, values.flip(0) / 1024, values.roll(1) * 8])
    assert packed(matrix).words.nbytes == matrix.numel()
    assert torch.equal(as_the_kernel_reads(packed(matrix)), matrix)


def test_every_integer_survives_packing():
    values = torch.arange(-128.0, 128).clamp(min=-127)
    matrix = torch.stack([values, values.flip(0) / 1024, values.roll(1) * 8])
    assert torch.allclose(as_the_kernel_reads(packed(matrix, integers=True)), matrix, 1e-6, 0)


@pytest.mark.parametrize("tokens", [3, 20, pytest.param(150, marks=pytest.mark.gpu)])
def test_experts(tokens):
    x, matrices = random(tokens, 160), (uneven(4, 192, 160), uneven(4, 160, 96))
    routes = ops.route(random(tokens, 4), 2, True)
    expected = ops.run_experts(x, routes, HeldExperts(*map(fp8.fake_quantize, matrices), 0, 4))
    actual = expert_kernels.run_experts(
        *there(x),
        Routes(*(part.to(DEVICE) for part in routes)),
        HeldExperts(*map(packed, matrices), 0, 4),
    )
    assert_rows_close(actual, expected)
