"""The kernels of Gated DeltaNet, and their twin, against transformers' token-by-token rule."""

from array import array

import pytest
import torch
import torch.nn.functional as F

from mstar.kv_cache.pool import Span
from mstar.layers.attention.base import GraphMode
from mstar.layers.recurrence import Recurrence
from mstar.model.qwen3_5 import kernels
from mstar.model.qwen3_5.delta import Mixer, mix_on_host

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
KEY_HEADS, HEADS, K, V = (2, 4, 128, 128) if ON_GPU else (1, 2, 32, 16)
CHANNELS = 2 * KEY_HEADS * K + HEADS * V
# Per step, the tokens of each slot's row. They cross blocks, and undercut the convolution's reach.
STEPS = [{3: 70, 1: 1, 2: 2}, {1: 2, 3: 1, 2: 64}, {2: 1, 1: 1, 3: 1}, {1: 1, 3: 3, 2: 1}]


def in_kernels(projected, recurrence, mixer):
    state, table = recurrence.state[:, 1], recurrence.table
    return kernels.mix(projected, state, table, mixer, recurrence.only_decodes)


def on_host(projected, recurrence, mixer):
    return mix_on_host(projected, recurrence.state[:, 1], recurrence.table, mixer)


def by_transformers(projected, mixer):
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

    inputs, gates, b, a = projected[None].split([CHANNELS, HEADS * V, HEADS, HEADS], -1)
    weights = mixer.convolution.T[:, None]
    mixed = F.silu(F.conv1d(F.pad(inputs.mT, (3, 0)), weights, groups=CHANNELS)).mT
    q, k, v = mixed.split([KEY_HEADS * K, KEY_HEADS * K, HEADS * V], -1)
    q, k = (x.unflatten(2, (-1, K)).repeat_interleave(HEADS // KEY_HEADS, 2) for x in (q, k))
    read, _ = torch_recurrent_gated_delta_rule(
        q,
        k,
        v.unflatten(2, (-1, V)),
        g=-mixer.log_rate.exp() * F.softplus(a + mixer.rate_bias),
        beta=b.sigmoid(),
        initial_state=None,
        output_final_state=False,
        use_qk_l2norm_in_kernel=True,
    )
    return F.rms_norm(read[0], (V,), mixer.norm, mixer.eps).flatten(1) * F.silu(gates[0])


@pytest.mark.parametrize(
    ("mix", "dtype", "tolerance", "sameness"),
    [
        (on_host, torch.float32, 1e-4, 0),
        (in_kernels, torch.float32, 1e-4, 0),
        # The interpreter has no bfloat16. Keys that are nearly equal make the hardest systems.
        (in_kernels, *((torch.bfloat16, 0.04) if ON_GPU else (torch.half, 0.005)), 3),
    ],
)
def test_rows_of_any_length_go_on_from_their_slots(mix, dtype, tolerance, sameness, monkeypatch):
    # So that one program has several rows, as under load.
    monkeypatch.setattr(kernels, "_MOST_LONGER", 1)
    monkeypatch.setattr(kernels, "_MOST_SINGLES", 1)
    torch.manual_seed(0)
    device = DEVICE if mix is in_kernels else "cpu"
    convolution, norm = torch.randn(4, CHANNELS).to(dtype), torch.randn(V).to(dtype)
    rates = torch.linspace(-6, 2.5, HEADS), torch.randn(HEADS)
    exact = Mixer(KEY_HEADS, K, convolution.float(), *rates, norm.float(), 1e-6)
    mixer = Mixer(KEY_HEADS, K, *(x.to(device) for x in (convolution, *rates, norm)), 1e-6)
    width, lengths = CHANNELS + HEADS * (V + 2), {1: 5, 2: 68, 3: 75}
    texts = {
        slot: (torch.randn(length, width) + sameness * torch.randn(width)).to(dtype)
        for slot, length in lengths.items()
    }
    state = torch.full((5, 2, HEADS, K * V + 3 * (2 * K + V)), torch.nan, device=device)
    recurrence, outputs = Recurrence(state), {slot: torch.empty(0, HEADS * V) for slot in texts}
    for step in STEPS:
        done = {slot: len(outputs[slot]) for slot in step}
        spans = [Span("", array("i", [s]).tobytes(), int(done[s] > 0), 0, 0) for s in step]
        padding = 0 if max(step.values()) == 1 else 5
        tokens = [texts[slot][done[slot] :][:count] for slot, count in step.items()]
        tokens = torch.cat([*tokens, torch.full((padding, width), torch.nan, dtype=dtype)])
        replay = GraphMode(padded_tokens=len(tokens)) if padding else GraphMode(whole=True)
        recurrence.plan(spans, list(step.values()), replay)
        out = mix(tokens.to(device), recurrence, mixer).float().cpu()
        for slot, rows in zip(step, out.split([*step.values(), padding]), strict=False):
            outputs[slot] = torch.cat([outputs[slot], rows])
    for slot, text in texts.items():
        expected = by_transformers(text.float(), exact)
        errors = (outputs[slot] - expected).norm(dim=1) / expected.norm(dim=1)
        print(f"worst relative error: {errors.max():.1e}")
        assert errors.max() < tolerance
    assert state[[0, 4]].isnan().all()
    assert not state[1:4, 0].any()
