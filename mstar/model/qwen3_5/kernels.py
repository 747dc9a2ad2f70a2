"""Gated DeltaNet on a GPU. `delta.mix_on_host` is the same in PyTorch.

A row of one token takes one kernel, which reads and writes its state once. Longer rows take three:
all blocks are solved side by side, then the state passes through them in order, then the norm.
Each kernel loops over the entries of a `Recurrence` table, so its grid suits any mix of rows.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mstar.layers.kernels.pdl import has_pdl, pdl_sync
from mstar.layers.recurrence import BLOCK
from mstar.model.qwen3_5.mixer import L2_EPS, Mixer

_BLOCK, _LEVELS = tl.constexpr(BLOCK), tl.constexpr(BLOCK.bit_length() - 1)
_L2_EPS = tl.constexpr(L2_EPS)
# In a step with prompts, so that few programs start only to find that they have no row.
_MOST_SINGLES, _MOST_LONGER = 32, 8
_VALUE_SLICE = 64
# Four warps use Hopper's wgmma, to which ptxas 12.8 gives bad addresses for narrower tiles.
_LEAST_FOR_FOUR_WARPS = 64


@triton.jit
def _silu(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x)


@triton.jit
def _unit(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, axis=-1, keep_dims=True) + _L2_EPS)


@triton.jit
def _gated_norm(x: tl.tensor, gate: tl.tensor, scale: tl.tensor, eps: float) -> tl.tensor:
    squares = tl.sum(x * x, axis=-1, keep_dims=True) / x.shape[-1]
    return x * tl.rsqrt(squares + eps) * scale.to(tl.float32) * _silu(gate.to(tl.float32))


@triton.jit
def _log_decay(rate: tl.tensor, log_rate: tl.tensor, bias: tl.tensor) -> tl.tensor:
    x = rate.to(tl.float32) + tl.load(bias)
    small = tl.exp(-tl.abs(x))
    # The series keeps the slowest decays, which 1 + small would round away.
    excess = tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    return -tl.exp(tl.load(log_rate)) * (tl.maximum(x, 0.0) + excess)


@triton.jit
def _read_tail(
    row: tl.tensor,
    tail: tl.tensor,
    length: tl.tensor,
    q_at: tl.tensor,
    k_at: tl.tensor,
    v_at: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """What the tail is to hold once a row of `length` tokens has run."""
    TAIL: tl.constexpr = 2 * K + V
    cells = tl.arange(0, TAPS * 4 * max(K, V))
    tokens, channels = cells // TAIL + length - (TAPS - 1), cells % TAIL
    starts = tl.where(channels < K, q_at, tl.where(channels < 2 * K, k_at - K, v_at - 2 * K))
    is_new = (tokens >= 0) & (tokens < length)
    new = tl.load(row + tokens * WIDTH + starts + channels, is_new, other=0.0)
    return new.to(tl.float32) + tl.load(tail + cells + length * TAIL, tokens < 0, other=0.0)


@triton.jit
def _write_tail(tail: tl.tensor, kept: tl.tensor, TAIL: tl.constexpr, TAPS: tl.constexpr) -> None:
    cells = tl.arange(0, kept.shape[0])
    # No thread may write what another has yet to read.
    tl.debug_barrier()
    tl.store(tail + cells, kept, cells < (TAPS - 1) * TAIL)


@triton.jit
def _convolve_token(
    new: tl.tensor,
    tail: tl.tensor,
    weights: tl.tensor,
    CHANNELS: tl.constexpr,
    TAIL: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    total = tl.load(new).to(tl.float32) * tl.load(weights + (TAPS - 1) * CHANNELS).to(tl.float32)
    for tap in tl.static_range(TAPS - 1):
        total += tl.load(tail + tap * TAIL) * tl.load(weights + tap * CHANNELS).to(tl.float32)
    return _silu(total)


@triton.jit
def _convolve_block(
    rows: tl.tensor,
    tail: tl.tensor,
    weights: tl.tensor,
    first: tl.tensor,
    inside: tl.tensor,
    DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    TAIL: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """Inputs from before `first`, which counts from the block's start, are in the tail."""
    channels, total = tl.arange(0, DIM)[None, :], tl.zeros([_BLOCK, DIM], tl.float32)
    for tap in range(TAPS):
        tokens = tl.arange(0, _BLOCK)[:, None] - (TAPS - 1) + tap
        new = tl.load(rows + tokens * WIDTH + channels, inside & (tokens >= first), other=0.0)
        kept = tail + (tokens - first + TAPS - 1) * TAIL + channels
        x = new.to(tl.float32) + tl.load(kept, inside & (tokens < first), other=0.0)
        total += x * tl.load(weights + tap * CHANNELS + channels).to(tl.float32)
    return _silu(total)


@triton.jit
def _step(
    projected: tl.tensor,
    state: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    convolution: tl.tensor,
    log_rate: tl.tensor,
    rate_bias: tl.tensor,
    norm: tl.tensor,
    eps: float,
    SLOT: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    TAPS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Per head and row of one token: convolution, delta rule and gated norm."""
    TAIL: tl.constexpr = 2 * K + V
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * K + HEADS * V
    WIDTH: tl.constexpr = CHANNELS + HEADS * (V + 2)
    head = tl.program_id(0)
    q_at = head // (HEADS // KEY_HEADS) * K
    k_at, v_at = q_at + KEY_HEADS * K, 2 * KEY_HEADS * K + head * V
    sides, keys, values = tl.arange(0, 2)[:, None], tl.arange(0, K)[None, :], tl.arange(0, V)
    # As one tile, or the compiler has every warp work out all of both.
    qk_at = q_at + sides * (KEY_HEADS * K) + keys
    pdl_sync(OVERLAP)
    count = tl.load(table)
    for entry in tl.range(tl.program_id(1), count, tl.num_programs(1), disable_licm=True):
        token = tl.load(table + 4 * entry + 4).to(tl.int64)
        own = state + tl.load(table + 4 * entry + 6).to(tl.int64) * SLOT
        own += head * (K * V + (TAPS - 1) * TAIL)
        cells, tail = own + tl.arange(0, K)[:, None] * V + values[None, :], own + K * V
        matrix = tl.load(cells)
        row = projected + token * WIDTH
        qk = _convolve_token(
            row + qk_at, tail + sides * K + keys, convolution + qk_at, CHANNELS, TAIL, TAPS
        )
        v = _convolve_token(
            row + v_at + values, tail + 2 * K + values, convolution + v_at + values,
            CHANNELS, TAIL, TAPS,
        )  # fmt: skip
        gate, scale = tl.load(row + CHANNELS + head * V + values), tl.load(norm + values)
        scalars = row + CHANNELS + HEADS * V + head
        strength = tl.sigmoid(tl.load(scalars).to(tl.float32))
        decay = tl.exp(_log_decay(tl.load(scalars + HEADS), log_rate + head, rate_bias + head))
        kept = _read_tail(row, tail, 1, q_at, k_at, v_at, K, V, WIDTH, TAPS)
        q, k = tl.split(tl.trans(_unit(qk)))
        q *= K**-0.5
        correction = strength * (v - decay * tl.sum(matrix * k[:, None], axis=0))
        read = decay * tl.sum(matrix * q[:, None], axis=0) + tl.sum(q * k) * correction
        tl.store(cells, decay * matrix + k[:, None] * correction[None, :])
        _write_tail(tail, kept, 2 * K + V, TAPS)
        tl.store(out + (token * HEADS + head) * V + values, _gated_norm(read, gate, scale, eps))


@triton.jit
def _invert(lower: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """The inverse of the identity plus a strictly lower triangle, by doubling diagonal squares.

    A power series would take as few GEMMs, but its terms grow huge when keys are alike.
    """
    rows, columns = tl.arange(0, _BLOCK)[:, None], tl.arange(0, _BLOCK)[None, :]
    apart = rows ^ columns
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0))
    for level in range(1, _LEVELS):
        corners = tl.where(apart >> level == 1, lower, 0.0)
        left = tl.dot(inverse, corners, input_precision=PRECISION)
        inverse -= tl.dot(left, inverse, input_precision=PRECISION)
    return inverse


@triton.jit
def _solve_blocks(
    projected: tl.tensor,
    state: tl.tensor,
    table: tl.tensor,
    solved: tl.tensor,
    decays: tl.tensor,
    convolution: tl.tensor,
    log_rate: tl.tensor,
    rate_bias: tl.tensor,
    SLOT: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    TAPS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Per head and block, all that does not depend on the matrix.

    For each token, `solved` gets its query as of the block's start, its key as of the block's end,
    the key and the value that give its correction, and its attention within the block.
    """
    TAIL: tl.constexpr = 2 * K + V
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * K + HEADS * V
    WIDTH: tl.constexpr = CHANNELS + HEADS * (V + 2)
    head = tl.program_id(0)
    q_at = head // (HEADS // KEY_HEADS) * K
    k_at, v_at = q_at + KEY_HEADS * K, 2 * KEY_HEADS * K + head * V
    places, keys, values = tl.arange(0, _BLOCK), tl.arange(0, K)[None, :], tl.arange(0, V)[None, :]
    kind = solved.dtype.element_ty
    count, blocks = tl.load(table + 2), table + 4 * (1 + tl.load(table) + tl.load(table + 1))
    for entry in tl.range(tl.program_id(1), count, tl.num_programs(1), disable_licm=True):
        at = blocks + 4 * entry
        start, slot = tl.load(at).to(tl.int64), tl.load(at + 2).to(tl.int64)
        inside, first = places < tl.load(at + 1) - start, tl.load(at + 3) - tl.load(at)
        tail = state + slot * SLOT + head * (K * V + (TAPS - 1) * TAIL) + K * V
        rows = projected + start * WIDTH
        scalars = rows + places * WIDTH + CHANNELS + HEADS * V + head
        strengths = tl.sigmoid(tl.load(scalars, inside, other=0.0).to(tl.float32))[:, None]
        rates = tl.load(scalars + HEADS, inside, other=0.0)
        steps = tl.where(inside, _log_decay(rates, log_rate + head, rate_bias + head), 0.0)
        logs, whole = tl.cumsum(steps, axis=0), tl.sum(steps, axis=0)
        since_start, until_end = tl.exp(logs), tl.exp(tl.minimum(whole - logs, 0.0))
        tl.store(decays + start * HEADS + head, tl.exp(whole))
        records = solved + (start * HEADS + head) * (3 * K + V + _BLOCK)
        records += places[:, None] * (HEADS * (3 * K + V + _BLOCK))
        is_real = inside[:, None]

        k = _convolve_block(
            rows + k_at, tail + K, convolution + k_at, first, is_real,
            K, CHANNELS, WIDTH, TAIL, TAPS,
        )  # fmt: skip
        k = _unit(k)
        tl.store(records + K + keys, k * until_end[:, None], is_real)
        k = k.to(kind)
        q = _convolve_block(
            rows + q_at, tail, convolution + q_at, first, is_real,
            K, CHANNELS, WIDTH, TAIL, TAPS,
        )  # fmt: skip
        q = _unit(q) * K**-0.5
        tl.store(records + keys, q * since_start[:, None], is_real)

        between = tl.exp(tl.minimum(logs[:, None] - logs[None, :], 0.0))
        within = tl.dot(q.to(kind), tl.trans(k), input_precision=PRECISION) * between
        within = tl.where(places[:, None] >= places[None, :], within, 0.0)
        tl.store(records + 3 * K + V + places[None, :], within, is_real)
        overlaps = tl.dot(k, tl.trans(k), input_precision=PRECISION) * between * strengths
        overlaps = tl.where(places[:, None] > places[None, :], overlaps, 0.0)
        inverse = _invert(overlaps, PRECISION) * tl.trans(strengths)
        erased = tl.dot((inverse * since_start[None, :]).to(kind), k, input_precision=PRECISION)
        tl.store(records + 2 * K + keys, erased, is_real)
        v = _convolve_block(
            rows + v_at, tail + 2 * K, convolution + v_at, first, is_real,
            V, CHANNELS, WIDTH, TAIL, TAPS,
        )  # fmt: skip
        written = tl.dot(inverse.to(kind), v.to(kind), input_precision=PRECISION)
        tl.store(records + 3 * K + values, written, is_real)


@triton.jit
def _scan(
    state: tl.tensor,
    table: tl.tensor,
    solved: tl.tensor,
    decays: tl.tensor,
    out: tl.tensor,
    SLOT: tl.constexpr,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    TAPS: tl.constexpr,
    SLICE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Per head, longer row and slice of the values: carry the matrix through the row's blocks."""
    head = tl.program_id(0)
    places, keys = tl.arange(0, _BLOCK), tl.arange(0, K)
    values = (tl.program_id(2) * SLICE + tl.arange(0, SLICE))[None, :]
    kind = solved.dtype.element_ty
    count, longer = tl.load(table + 1), table + 4 * (1 + tl.load(table))
    for entry in tl.range(tl.program_id(1), count, tl.num_programs(1), disable_licm=True):
        at = longer + 4 * entry
        start, end = tl.load(at).to(tl.int64), tl.load(at + 1)
        own = state + tl.load(at + 2).to(tl.int64) * SLOT
        cells = own + head * (K * V + (TAPS - 1) * (2 * K + V)) + keys[:, None] * V + values
        matrix = tl.load(cells)
        while start < end:
            tokens = start + places[:, None]
            inside = tokens < end
            records = solved + (tokens * HEADS + head) * (3 * K + V + _BLOCK)
            erased = tl.load(records + 2 * K + keys[None, :], inside, other=0.0)
            written = tl.load(records + 3 * K + values, inside, other=0.0)
            q = tl.load(records + keys[None, :], inside, other=0.0)
            within = tl.load(records + 3 * K + V + places[None, :], inside, other=0.0)
            k = tl.load(records + K + keys[None, :], inside, other=0.0)
            before = matrix.to(kind)
            corrections = (written - tl.dot(erased, before, input_precision=PRECISION)).to(kind)
            read = tl.dot(q, before, input_precision=PRECISION)
            read = tl.dot(within, corrections, read, input_precision=PRECISION)
            tl.store(out + (tokens * HEADS + head) * V + values, read, inside)
            matrix *= tl.load(decays + start * HEADS + head)
            matrix = tl.dot(tl.trans(k), corrections, matrix, input_precision=PRECISION)
            start += _BLOCK
        tl.store(cells, matrix)


@triton.jit
def _finish_blocks(
    projected: tl.tensor,
    state: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    norm: tl.tensor,
    eps: float,
    SLOT: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    TAPS: tl.constexpr,
) -> None:
    """Per head and block, the gated norm. Per head and longer row, the new tail."""
    TAIL: tl.constexpr = 2 * K + V
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * K + HEADS * V
    WIDTH: tl.constexpr = CHANNELS + HEADS * (V + 2)
    head = tl.program_id(0)
    q_at = head // (HEADS // KEY_HEADS) * K
    k_at, v_at = q_at + KEY_HEADS * K, 2 * KEY_HEADS * K + head * V
    values = tl.arange(0, V)[None, :]
    longer, rows, count = table + 4 * (1 + tl.load(table)), tl.load(table + 1), tl.load(table + 2)
    for entry in tl.range(tl.program_id(1), count, tl.num_programs(1), disable_licm=True):
        at = longer + 4 * (rows + entry)
        tokens = tl.load(at).to(tl.int64) + tl.arange(0, _BLOCK)[:, None]
        inside, cells = tokens < tl.load(at + 1), out + (tokens * HEADS + head) * V + values
        gate = tl.load(projected + tokens * WIDTH + CHANNELS + head * V + values, inside, other=0.0)
        read = tl.load(cells, inside, other=0.0).to(tl.float32)
        tl.store(cells, _gated_norm(read, gate, tl.load(norm + values), eps), inside)
        # There are no fewer blocks than longer rows.
        if entry < rows:
            at = longer + 4 * entry
            row = projected + tl.load(at).to(tl.int64) * WIDTH
            tail = state + tl.load(at + 2).to(tl.int64) * SLOT
            tail += head * (K * V + (TAPS - 1) * TAIL) + K * V
            length = tl.load(at + 1) - tl.load(at)
            kept = _read_tail(row, tail, length, q_at, k_at, v_at, K, V, WIDTH, TAPS)
            _write_tail(tail, kept, TAIL, TAPS)


def mix(
    projected: Tensor, state: Tensor, table: Tensor, mixer: Mixer, only_decodes: bool
) -> Tensor:
    tokens, heads, slot = len(projected), len(mixer.log_rate), state.stride(0)
    key_dim, value_dim, taps = mixer.key_dim, len(mixer.norm), len(mixer.convolution)
    sizes = slot, mixer.key_heads, heads, key_dim, value_dim, taps
    weights = mixer.convolution, mixer.log_rate, mixer.rate_bias
    # No kernel writes the tokens that pad a step with prompts.
    out = (projected.new_empty if only_decodes else projected.new_zeros)(tokens, heads * value_dim)
    overlap = has_pdl(out.device)
    # With no more registers than these, one program's loads overlap another's arithmetic.
    _step[(heads, tokens if only_decodes else min(tokens, _MOST_SINGLES))](
        projected, state, table, out, *weights, mixer.norm, mixer.eps, *sizes, overlap,
        num_warps=8, maxnreg=128, launch_pdl=overlap,
    )  # fmt: skip
    if only_decodes:
        return out
    solved = out.new_empty(tokens, heads, 3 * key_dim + value_dim + BLOCK)
    decays = state.new_empty(tokens, heads)
    precision = "tf32x3" if out.dtype == torch.float32 else "tf32"
    blocks, part = triton.cdiv(tokens, BLOCK) + _MOST_LONGER, min(value_dim, _VALUE_SLICE)
    warps = 4 if min(key_dim, value_dim) >= _LEAST_FOR_FOUR_WARPS else 2
    launch = {"num_stages": 1, "num_warps": warps}
    _solve_blocks[(heads, blocks)](
        projected, state, table, solved, decays, *weights, *sizes, precision, **launch
    )
    _scan[(heads, _MOST_LONGER, value_dim // part)](
        state, table, solved, decays, out, slot, *sizes[2:], part, precision, **launch
    )
    _finish_blocks[(heads, blocks)](projected, state, table, out, mixer.norm, mixer.eps, *sizes)
    return out
