from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from mstar.config.schema import AttentionSettings
from mstar.errors import StartupError
from mstar.graph import Attention, PagedCache
from mstar.kv_cache.pool import Span
from mstar.layers import Rotary
from mstar.layers.attention import backends, dense
from mstar.layers.attention.backends import build_paged, build_ragged
from mstar.layers.attention.base import GraphMode
from mstar.layers.storage import KVStorage

CACHE = PagedCache(name="kv", layers=1, kv_heads=2, head_dim=64, max_seq_len=400, position_axes=3)
ATTENTION = Attention(name="attn", heads=6, head_dim=64, cache=CACHE)
BACKENDS = ["dense", *(pytest.param(b, marks=pytest.mark.gpu) for b in ("flashinfer", "triton"))]


def hardware(backend):
    if backend == "dense":
        return torch.device("cpu"), torch.float32, 1e-5
    return torch.device("cuda"), torch.bfloat16, 0.03


def plain(q, k, v, causal):
    mask = torch.ones(len(q), len(k), dtype=torch.bool).tril(len(k) - len(q)) if causal else None
    heads_first = (x.float().cpu().transpose(0, 1) for x in (q, k, v))
    return (
        F.scaled_dot_product_attention(*heads_first, mask, enable_gqa=True)
        .transpose(0, 1)
        .flatten(1)
    )


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("backend", BACKENDS)
def test_paged_attention_over_scattered_pages(backend, causal):
    device, dtype, tolerance = hardware(backend)
    storage = KVStorage(CACHE, 100, 16, device, dtype)
    storage.tensor.fill_(torch.nan)
    attention = build_paged(ATTENTION, AttentionSettings(backend), storage, 4, 400)
    pages = np.random.default_rng(0).permutation(100).astype(np.int32).reshape(4, 25) + 1
    rows = [torch.randn(400, 10, 64).to(device, dtype).split([6, 2, 2], 1) for _ in pages]
    pasts = np.zeros(4, int)
    for lengths in ([15, 1, 300, 16], [1, 33, 1, 1], [1, 1, 1, 1]):
        ends = pasts + lengths
        spans = [
            Span("kv", own[: -(-end // 16)].tobytes(), past, end - past, past)
            for own, past, end in zip(pages, pasts, ends, strict=True)
        ]
        attention.plan(spans, lengths, causal)
        steps = list(zip(rows, pasts, ends, strict=True))
        packed = (torch.cat([row[part][past:end] for row, past, end in steps]) for part in range(3))
        expected = torch.cat([plain(q[p:e], k[:e], v[:e], causal) for (q, k, v), p, e in steps])
        actual = attention(0, *packed).float().cpu()
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)
        pasts = ends


def capped(q, k, v, window, scale, cap):
    q, k, v = (x.float().cpu().repeat_interleave(4 // x.shape[1], 1) for x in (q, k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * scale
    scores = cap * (scores / cap).tanh() if cap else scores
    behind = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    weights = scores.masked_fill((behind < 0) | (behind >= window), -torch.inf).softmax(2)
    return torch.einsum("hqk,khd->qhd", weights, v).flatten(1)


@pytest.mark.parametrize(
    ("backend", "dim", "cap"),
    [
        ("dense", 24, None),
        ("dense", 24, 2.0),
        ("triton", 80, 2.0),
        *(pytest.param("triton", dim, None, marks=pytest.mark.gpu) for dim in (96, 192, 256)),
        pytest.param("flashinfer", 128, 2.0, marks=pytest.mark.gpu),
    ],
)
def test_windows_soft_caps_and_scales(monkeypatch, backend, dim, cap):
    """Without a GPU, the Triton kernels run in the interpreter."""
    device, dtype, tolerance = hardware(backend if torch.cuda.is_available() else "dense")
    monkeypatch.setattr(backends, "find_obstacle", lambda *_: None)
    windows = (None, 70) if backend == "dense" or device.type == "cuda" else (70,)
    windows = (70, 70) if backend == "flashinfer" else windows
    cache = replace(CACHE, layers=len(windows), head_dim=dim, windows=windows)
    groups, scale = len(cache.groups), 0.7 * dim**-0.5
    storage = KVStorage(cache, 64, 16, device, dtype)
    storage.tensor.fill_(torch.nan)
    declared = Attention(name="attn", heads=4, head_dim=dim, cache=cache, scale=scale, softcap=cap)
    attention = build_paged(declared, AttentionSettings(backend), storage, 2, 400)
    pages = np.random.default_rng(0).permutation(64).astype(np.int32).reshape(2, 32) + 1
    rows = torch.randn(len(windows), 2, 200, 8, dim).to(device, dtype)
    pasts = np.zeros(2, int)
    for lengths in ([140, 3], [33, 1], [1, 1]):
        ends = pasts + lengths
        spans = [
            Span("kv", own[: -(-end // 16) * groups].tobytes(), past, end - past, past)
            for own, past, end in zip(pages, pasts, ends, strict=True)
        ]
        whole = lengths == [1, 1] and attention.capturable
        attention.plan(spans, lengths, True, GraphMode(whole))
        for layer, window in enumerate(windows):
            steps = list(zip(rows[layer], pasts, ends, strict=True))
            packed = torch.cat([row[past:end] for row, past, end in steps]).split([4, 2, 2], 1)
            expected = [
                capped(row[p:e, :4], row[:e, 4:6], row[:e, 6:], window or 400, scale, cap)
                for row, p, e in steps
            ]
            actual = attention(layer, *packed).float().cpu()
            torch.testing.assert_close(actual, torch.cat(expected), atol=tolerance, rtol=0)
        pasts = ends


@pytest.mark.parametrize("lengths", [[40, 40], [1, 300, 17]])
@pytest.mark.parametrize("backend", BACKENDS)
def test_ragged_attention_stays_within_segments(backend, lengths):
    device, dtype, tolerance = hardware(backend)
    attention = build_ragged(ATTENTION, AttentionSettings(backend), device, dtype)
    qkv = torch.randn(sum(lengths), 18, 64).to(device, dtype)
    attention.plan(lengths)
    expected = torch.cat([plain(*part.split(6, 1), causal=False) for part in qkv.split(lengths)])
    actual = attention(*qkv.split(6, 1)).float().cpu()
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


def test_positions_on_three_axes_drive_their_own_frequencies():
    storage = KVStorage(CACHE, 2, 16, torch.device("cpu"), torch.float32)
    attention = build_paged(ATTENTION, AttentionSettings(), storage, 2, 16)
    one, two = (np.int32(page).tobytes() for page in (1, 2))
    spans = [Span("kv", one, 3, 2, 10, [[0, 0], [0, 1], [2, 0]]), Span("kv", two, 0, 1, 7)]
    attention.plan(spans, [2, 1], causal=True)
    assert attention.positions.tolist() == [[10, 10, 7], [10, 11, 7], [12, 10, 7]]
    rotation = Rotary(6, {"rope_theta": 1.0}, axes=[2, 0, 1])(attention.positions)
    torch.testing.assert_close(rotation.sin[0], torch.tensor([12.0, 10, 10]).sin())


def test_asking_for_flashinfer_where_it_cannot_run_is_an_error():
    with pytest.raises(StartupError, match="there is no GPU"):
        build_ragged(ATTENTION, AttentionSettings("flashinfer"), torch.device("cpu"), torch.float32)


@pytest.mark.parametrize(
    ("lengths", "calls"),
    [([37, 37], [(2, False)]), ([2048, 2048], [(1, True)] * 2), ([2049], [(1, False)])],
)
def test_cudnn_is_asked_only_for_shapes_that_recur(monkeypatch, lengths, calls):
    seen = []

    def attend(q, k, v):
        seen.append((len(q), torch.backends.cuda.cudnn_sdp_enabled()))
        return v

    monkeypatch.setattr(dense, "_cudnn_is_faster", lambda device: True)
    monkeypatch.setattr(dense.F, "scaled_dot_product_attention", attend)
    (attention := dense.DenseRaggedAttention()).plan(lengths)
    x = torch.randn(sum(lengths), 2, 4)
    assert torch.equal(attention(x, x, x), x.flatten(1))
    assert seen == calls
