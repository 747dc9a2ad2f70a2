"""Each Triton kernel against its PyTorch twin. With no GPU, Triton's interpreter runs it."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from mstar.graph import Sampling
from mstar.layers import Rotary, Rotation, ops
from mstar.layers.kernels import decode_attention, fused, prefill_attention
from mstar.model.common.codec import kernels as convolution
from mstar.sampling import kernels as sampling_kernels
from mstar.sampling import metadata
from mstar.sampling.sampler import sample_on_host

ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)


def random(*shape):
    """Float32 values that the kernels' dtype holds exactly."""
    return torch.randn(shape).to(DTYPE).float()


def there(*tensors):
    return [None if tensor is None else tensor.to(DEVICE, DTYPE, copy=True) for tensor in tensors]


def assert_close(actual, expected):
    tolerance = 0.01 if ON_GPU else 1e-5
    torch.testing.assert_close(actual.float().cpu(), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("adds", [False, True])
def test_add_rms_norm(adds):
    inputs = (random(3, 576), random(3, 576) if adds else None, random(576))
    results = fused.add_rms_norm(*there(*inputs), 1e-5)
    for actual, expected in zip(results, ops.add_rms_norm(*inputs, 1e-5), strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize(
    ("inputs", "outputs", "taps", "dilation"), [(40, 20, 3, 9), (64, 1, 7, 1), (96, 144, 1, 1)]
)
def test_convolve(inputs, outputs, taps, dilation):
    x, weight, bias = random(2, 90, inputs), random(outputs, taps, inputs) / 16, random(outputs)
    expected = torch.conv1d(x.mT, weight.mT, bias, dilation=dilation).mT
    assert_close(convolution.convolve(*there(x, weight, bias), dilation), expected)


@pytest.mark.parametrize(
    ("lengths", "heads", "kv_heads", "dim"),
    [([150], 6, 2, 128), ([1, 64, 65, 0], 2, 2, 64), ([1100, 17], 5, 1, 256)],
)
def test_attention_of_one_query_a_row(lengths, heads, kv_heads, dim):
    counts = torch.tensor([-(-length // 16) for length in lengths])
    pages, starts = torch.randperm(int(counts.sum())), counts.cumsum(0) - counts
    # The queries are a view, as when they come straight from a fused projection.
    q, cache = (
        random(len(lengths), heads + 2, dim),
        torch.full((2, len(pages), 16, kv_heads, dim), torch.nan),
    )
    expected = torch.zeros(len(lengths), heads, dim)
    for row, length in enumerate(lengths):
        if length:
            tokens = torch.arange(length)
            k, v = cache[:, pages[starts[row] + tokens // 16], tokens % 16] = random(
                2, length, kv_heads, dim
            )
            heads_first = (x.transpose(0, 1) for x in (q[row, None, :heads], k, v))
            expected[row] = F.scaled_dot_product_attention(*heads_first, enable_gqa=True)[:, 0]
    finished = torch.zeros(len(lengths) * kv_heads)
    numbers = (torch.tensor(lengths), starts, pages, finished)
    tables = decode_attention.PageTables(*(x.to(DEVICE, torch.int32) for x in numbers))
    q, cache = there(q, cache)
    assert_close(decode_attention.attend(q[:, :heads], *cache, tables), expected)
    assert not tables.finished.any()


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(
    ("rows", "heads", "kv_heads", "dim"),
    [([(0, 70), (130, 1), (0, 0), (61, 5)], 6, 2, 64), ([(40, 33)], 1, 1, 256)],
)
def test_attention_of_many_queries_a_row(rows, heads, kv_heads, dim, causal):
    pasts, news = torch.tensor(rows).T
    counts = -(-(pasts + news) // 16)
    pages, starts = torch.randperm(int(counts.sum())), counts.cumsum(0) - counts
    q = random(int(news.sum()), heads + 2, dim)
    cache, expected = torch.full((2, len(pages), 16, kv_heads, dim), torch.nan), []
    for (past, new), start, queries in zip(rows, starts, q.split(news.tolist()), strict=True):
        tokens = torch.arange(past + new)
        k, v = random(2, past + new, kv_heads, dim)
        cache[:, pages[start + tokens // 16], tokens % 16] = torch.stack([k, v])
        mask = torch.ones(new, past + new).tril(past if causal else past + new).bool()
        heads_first = (x.transpose(0, 1) for x in (queries[:, :heads], k, v))
        expected.append(F.scaled_dot_product_attention(*heads_first, mask, enable_gqa=True))
    blocks = torch.tensor(prefill_attention.list_blocks(news.numpy(), heads // kv_heads).copy())
    numbers = (pasts + news, starts, pages, F.pad(news.cumsum(0), (1, 0)), blocks)
    tables = prefill_attention.PrefillTables(*(x.to(DEVICE, torch.int32) for x in numbers))
    q, cache = there(q, cache)
    prefill_attention.attend(
        q[:, :heads], *cache, tables, causal, out := q.new_empty(len(q), heads, dim)
    )
    assert_close(out, torch.cat(expected, 1).transpose(0, 1))


def test_snake():
    x, frequency, gain = random(2, 30, 96), random(96), random(96)
    expected = x + gain * (x * frequency).sin() ** 2
    assert_close(convolution.snake(*there(x, frequency, gain)), expected)


def test_swiglu():
    both = random(3, 2 * 1536)
    assert_close(fused.swiglu(*there(both)), ops.swiglu(both))


@pytest.mark.parametrize(
    ("head_dim", "normed", "share"),
    [(64, False, 1), (128, True, 1), (80, True, 1), (256, True, 0.25), (80, False, 0.5)],
)
@pytest.mark.parametrize("heads", [(8, 2, 2), (18, 3, 3)])
def test_rotate_and_store(head_dim, normed, share, heads):
    qkv, cache = random(3, sum(heads), head_dim), random(2, 9, heads[1], head_dim)
    scales = random(2, head_dim)
    rotary = Rotary(head_dim, {"rope_theta": 1e4, "partial_rotary_factor": share})
    rotation = rotary(torch.tensor([[0, 17, 5000]]))

    def run(function, qkv, cache, scales):
        norms = ops.HeadNorms(*scales, 1e-6) if normed else None
        angles = Rotation(*(part.to(qkv.device) for part in rotation))
        slots = torch.tensor([7, 0, 3], dtype=torch.int32, device=qkv.device)
        q, k, v = qkv.split(heads, 1)
        # Of the 18, every other one is a gate.
        return function(q[:, :: 1 + (heads[0] == 18)], k, v, angles, norms, *cache, slots), cache

    results = run(fused.rotate_and_store, *there(qkv, cache, scales))
    for actual, expected in zip(
        results, run(ops.rotate_and_store, qkv, cache, scales), strict=True
    ):
        assert_close(actual, expected)


def test_store_kv():
    kv, cache, slots = random(3, 12, 64), random(2, 9, 6, 64), torch.tensor([7, 0, 3]).int()
    device_kv, device_cache = there(kv, cache)
    fused.store_kv(*device_kv.split(6, 1), *device_cache, slots.to(DEVICE))
    ops.store_kv(*kv.split(6, 1), *cache, slots)
    assert_close(device_cache, cache)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("vocab", "steps"),
    [(300, 8), (3072, 8), (156_940, 8)]
    if ON_GPU
    else [(300, 1), pytest.param(9001, 2, marks=pytest.mark.slow)],
)
def test_sampling_picks_the_tokens_that_sorting_does(vocab, steps):
    torch.manual_seed(0)
    penalties = {"repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.2}
    settings = [
        Sampling(
            temperature=0.7, top_k=top_k, top_p=top_p, min_p=min_p, **penalties if top_k else {}
        )
        for top_k, top_p, min_p in itertools.product((0, 1, 50, 10**6), (1, 0.8, 0.05), (0, 0.1))
    ] + [Sampling(), Sampling(**penalties), *[Sampling(temperature=1.0, top_k=5, top_p=0.5)] * 2]
    size = len(settings)
    rows = torch.from_numpy(
        np.stack(
            [
                metadata.describe(s, size - 1 - i, 2**62 + i * 77, i % 2)
                for i, s in enumerate(settings)
            ]
        )
    )
    banned = torch.stack([torch.zeros(vocab), torch.rand(vocab) < 0.5]).to(torch.int8)
    host = [banned, torch.randint(6, (size, vocab)).short(), torch.zeros(size, dtype=torch.int32)]
    device = [table.to(DEVICE, copy=True) for table in host]
    for step in range(steps):
        rows[:, metadata.POSITION] = step
        # Rounding to bfloat16 makes many scores equal, as it does in service.
        logits = (torch.randn(size, vocab) * (1 + 3 * (step % 2))).bfloat16().float()
        logits[-1], logits[-2, 3:5] = torch.nan, torch.tensor([-torch.inf, torch.inf])
        actual = sampling_kernels.sample(*there(logits), rows.to(DEVICE), *device)
        expected = sample_on_host(logits, rows, *host)
        assert actual[0, :-2].tolist() == expected[0, :-2].tolist()
        assert actual[1].tolist() == expected[1].tolist() == [1] * (size - 2) + [0, 0]
        assert 0 <= actual.min() <= actual.max() < vocab
    # The first two slots are those of the broken rows, which may hold any token.
    for ours, theirs in zip(device[1:], host[1:], strict=True):
        assert torch.equal(ours[2:].cpu(), theirs[2:])
