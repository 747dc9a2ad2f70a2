"""The LoRA kernels and their PyTorch twin, against each token's own matrices."""

import pytest
import torch
from torch import nn

from mstar.layers import ops
from mstar.layers.kernels import lora as kernels
from mstar.layers.lora.method import add_adapters
from mstar.layers.lora.slots import AdapterSlots
from mstar.layers.lora.targets import Target
from mstar.layers.lora.weights import Factors
from mstar.layers.quantization.base import Projection
from tests.layers.test_experts import assert_rows_close
from tests.layers.test_kernels import DEVICE, DTYPE, random, there

RANKS = {1: 5, 2: 16, 3: 24}


def filled_slots(inputs, widths):
    """Also each adapter's change to the whole matrix. The third leaves the last part alone."""
    starts = [sum(widths[:n]) for n in range(len(widths))]
    parts = [
        Projection(str(n), (width, inputs), place=(slice(start, start + width),))
        for n, (start, width) in enumerate(zip(starts, widths, strict=True))
    ]
    target = Target(nn.Identity(), (sum(widths), inputs), parts)
    slots = AdapterSlots([target], 3, 32, torch.device(DEVICE), DTYPE)
    changes = torch.zeros(1 + len(RANKS), sum(widths), inputs)
    for number, rank in RANKS.items():
        adapter = {}
        for part in parts[: max(1, len(parts) - (number == 3))]:
            a, b = random(rank, inputs) / 32, random(part.shape[0], rank)
            adapter[part.name], changes[number][part.place] = Factors(a, b, 0.5), b @ a / 2
        slots.add(number, slots.pack(adapter))
    return slots, target.layer, changes


@pytest.mark.parametrize(
    ("inputs", "widths", "gated", "lengths", "size", "runs"),
    [
        pytest.param(200, (264, 24, 24), False, [1, 1, 1, 1, 1], 8, 1, id="padded decode"),
        pytest.param(1100, (40, 40), True, [1, 18, 2, 1, 1], 24, 1, id="gated"),
        pytest.param(33, (7,), False, [1, 1, 1, 1, 1], None, 2, id="two runs, unaligned"),
        pytest.param(330, (48, 48), True, [150, 1, 70, 40, 3], None, 1, id="prefill"),
        pytest.param(64, (32,), False, None, None, 19, id="rows"),
    ],
)
def test_each_token_gets_its_adapter(inputs, widths, gated, lengths, size, runs):
    slots, layer, changes = filled_slots(inputs, widths)
    adapters = torch.tensor([2, 1, 0, 3, 1])
    mapping = slots.map(adapters.tolist(), lengths, size)
    if lengths:
        by_token = adapters.repeat_interleave(torch.tensor(lengths))
        by_token = nn.functional.pad(by_token, (0, (size or sum(lengths)) - sum(lengths)))
    by_token = by_token.repeat(runs) if lengths else adapters.repeat_interleave(runs)
    x, base = random(len(by_token), inputs), random(len(by_token), sum(widths))
    expected = base + (x @ changes.mT)[by_token, range(len(x))]
    expected, own = ops.swiglu(expected) if gated else expected, mapping.layers[layer]
    shrunk = kernels.shrink(*there(x), own, mapping)
    assert_rows_close(kernels.expand(*there(base), shrunk, own, mapping, gated), expected)
    assert_rows_close(add_adapters(*there(base, x), own, mapping, gated), expected)


def test_an_embedding_looks_its_tokens_up():
    slots, layer, changes = filled_slots(700, (48,))
    adapters, ids, base = [3, 0, 1], torch.tensor([699, 5, 0]), random(3, 48)
    mapping = slots.map(adapters, 1, None)
    own, column = mapping.layers[layer], ids.to(DEVICE, torch.int32)[:, None]
    actual = kernels.expand(*there(base), kernels.shrink(column, own, mapping), own, mapping, False)
    assert_rows_close(actual, base + changes[adapters, :, ids])
