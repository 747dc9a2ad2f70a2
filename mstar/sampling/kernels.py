"""The sampling of `mstar.sampling.sampler` in two kernels, with no sort.

The first spreads over the vocabulary and finds the best noisy score. The second tests whether
truncation keeps that token. If not, no lower score is kept either, so it tries the best noisy score
among the higher ones, looking again only at the tile that lost its winner. That ends on the token
that sorting would give, mostly in one round.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mstar.sampling import metadata

_TILE, _SWEEP = 2048, 8192
# One processor sweeps a row, so it must have several reads under way.
_UNROLL = tl.constexpr(4)

_SLOT, _POSITION = tl.constexpr(metadata.SLOT), tl.constexpr(metadata.POSITION)
_KEY_LOW, _KEY_HIGH = tl.constexpr(metadata.KEY_LOW), tl.constexpr(metadata.KEY_HIGH)
_MASK, _PENALISED = tl.constexpr(metadata.MASK), tl.constexpr(metadata.PENALISED)
_TOP_K, _TOP_P = tl.constexpr(metadata.TOP_K), tl.constexpr(metadata.TOP_P)
_TEMPERATURE, _LOG_MIN_P = tl.constexpr(metadata.TEMPERATURE), tl.constexpr(metadata.LOG_MIN_P)
_PRESENCE, _FREQUENCY = tl.constexpr(metadata.PRESENCE), tl.constexpr(metadata.FREQUENCY)
_REPETITION, _WIDTH = tl.constexpr(metadata.REPETITION), tl.constexpr(metadata.WIDTH)
_HASH_FIRST, _HASH_SECOND = tl.constexpr(metadata.HASH_FIRST), tl.constexpr(metadata.HASH_SECOND)
_MAX_SEEN, _MAX_SCORE = tl.constexpr(metadata.MAX_SEEN), tl.constexpr(metadata.MAX_SCORE)
_NEVER, _INFINITY = tl.constexpr(float("-inf")), tl.constexpr(float("inf"))
# The noise spans less than this, so a token further below the best score can never win.
_REACH = tl.constexpr(30.0)


@triton.jit
def _load_float(address: tl.tensor) -> tl.tensor:
    return tl.load(address).to(tl.float32, bitcast=True)


@triton.jit
def _load_word(address: tl.tensor) -> tl.tensor:
    return tl.load(address).to(tl.uint32, bitcast=True)


@triton.jit
def _hash(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * _HASH_FIRST
    x = (x ^ (x >> 15)) * _HASH_SECOND
    return x ^ (x >> 16)


@triton.jit
def _gumbel(params: tl.tensor, ids: tl.tensor) -> tl.tensor:
    inner = _hash(_load_word(params + _KEY_LOW) ^ _hash(_load_word(params + _POSITION)))
    outer = _hash(_load_word(params + _KEY_HIGH) + inner)
    bits = _hash(_hash(ids.to(tl.uint32) ^ inner) + outer)
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.3283064365386963e-10, 0.99999994)
    # -log(1 - u), by its series where the subtraction would lose the small values that win.
    exponential = tl.where(u < 0.01, u * (1 + u * (0.5 + u * 0.33333334)), -tl.log(1 - u))
    return -tl.log(exponential)


@triton.jit
def _score(
    logits: tl.tensor,
    rows: tl.tensor,
    banned: tl.tensor,
    seen: tl.tensor,
    scores: tl.tensor,
    tile_tops: tl.tensor,
    tile_bests: tl.tensor,
    tile_winners: tl.tensor,
    LOGITS_STRIDE: tl.constexpr,
    VOCAB: tl.constexpr,
    PADDED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    params = rows + row * _WIDTH
    ids = tile * TILE + tl.arange(0, TILE)
    allowed = ids < VOCAB
    x = tl.load(logits + row * LOGITS_STRIDE + ids, allowed, other=0.0).to(tl.float32)
    broken = (x != x) | (x == _INFINITY)
    x = tl.where(x == x, x, -_MAX_SCORE)
    if tl.load(params + _PENALISED) != 0:
        slot = tl.load(params + _SLOT).to(tl.int64)
        times = tl.load(seen + slot * VOCAB + ids, allowed, other=0).to(tl.int32)
        repetition = _load_float(params + _REPETITION)
        x = tl.where(times > 0, tl.where(x > 0, x / repetition, x * repetition), x)
        x -= tl.where(times > 1, _load_float(params + _PRESENCE), 0.0)
        x -= (times >> 1).to(tl.float32) * _load_float(params + _FREQUENCY)
    mask = tl.load(params + _MASK)
    if mask != 0:
        allowed &= tl.load(banned + mask * VOCAB + ids, allowed, other=1) == 0
    temperature = _load_float(params + _TEMPERATURE)
    x /= tl.where(temperature > 0, temperature, 1.0)
    x = tl.where(allowed, tl.minimum(tl.maximum(x, -_MAX_SCORE), _MAX_SCORE), _NEVER)
    summary = row * (PADDED // TILE) + tile
    tl.store(tile_tops + summary, tl.max(x))
    if temperature > 0:
        tl.store(scores + row * PADDED + ids, x)
        x += _gumbel(params, ids)
    # Scores are clamped, so only a broken logit can make a tile's best infinite.
    best, winner = tl.max(tl.where(broken, _INFINITY, x), axis=0, return_indices=True)
    tl.store(tile_bests + summary, best)
    tl.store(tile_winners + summary, tile * TILE + winner)


@triton.jit
def _kth_score(
    scores: tl.tensor,
    k: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    PADDED: tl.constexpr,
    SWEEP: tl.constexpr,
) -> tl.tensor:
    """Bisects, snapping both bounds to actual scores so that ties end the search too."""
    while low < high:
        middle = (low + high) * 0.5
        middle = tl.where(middle > low, middle, high)
        count = tl.zeros([SWEEP], tl.int32)
        least_above = tl.full([SWEEP], _MAX_SCORE, tl.float32)
        most_below = tl.full([SWEEP], _NEVER, tl.float32)
        for start in range(0, PADDED, SWEEP):
            x = tl.load(scores + start + tl.arange(0, SWEEP))
            count += (x >= middle).to(tl.int32)
            least_above = tl.minimum(least_above, tl.where(x >= middle, x, _MAX_SCORE))
            most_below = tl.maximum(most_below, tl.where(x >= middle, _NEVER, x))
        above = tl.sum(count)
        low = tl.where(above >= k, tl.min(least_above), low)
        high = tl.where(above > k, high, tl.where(above == k, low, tl.max(most_below)))
    return low


@triton.jit
def _share_above(
    scores: tl.tensor,
    score: tl.tensor,
    kth: tl.tensor,
    top: tl.tensor,
    PADDED: tl.constexpr,
    SWEEP: tl.constexpr,
) -> tl.tensor:
    """The probability of all scores over `score`, among those from `kth` up."""
    total, above = tl.zeros([SWEEP], tl.float32), tl.zeros([SWEEP], tl.float32)
    for start in tl.range(0, PADDED, SWEEP, loop_unroll_factor=_UNROLL):
        x = tl.load(scores + start + tl.arange(0, SWEEP))
        weight = tl.where(x >= kth, tl.exp(x - top), 0.0)
        total += weight
        above += tl.where(x > score, weight, 0.0)
    return tl.sum(above) / tl.sum(total)


@triton.jit
def _best_in_tile(
    scores: tl.tensor,
    params: tl.tensor,
    tile: tl.tensor,
    rejected: tl.tensor,
    floor: tl.tensor,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    ids = tile * TILE + tl.arange(0, TILE)
    x = tl.load(scores + ids)
    eligible = tl.where((x > rejected) & (x >= floor), x + _gumbel(params, ids), _NEVER)
    best, winner = tl.max(eligible, axis=0, return_indices=True)
    return best, tile * TILE + winner


@triton.jit
def _pick(
    rows: tl.tensor,
    scores: tl.tensor,
    tile_tops: tl.tensor,
    tile_bests: tl.tensor,
    tile_winners: tl.tensor,
    seen: tl.tensor,
    latest: tl.tensor,
    tokens: tl.tensor,
    VOCAB: tl.constexpr,
    PADDED: tl.constexpr,
    TILES: tl.constexpr,
    TILES_BLOCK: tl.constexpr,
    TILE: tl.constexpr,
    SWEEP: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    params = rows + row * _WIDTH
    scores += row * PADDED
    tiles = tl.arange(0, TILES_BLOCK)
    bests = tl.load(tile_bests + row * TILES + tiles, tiles < TILES, other=_NEVER)
    winners = tl.load(tile_winners + row * TILES + tiles, tiles < TILES, other=0)
    token = tl.sum(tl.where(tiles == tl.argmax(bests, axis=0), winners, 0))
    is_sound = tl.max(bests) < _INFINITY
    if is_sound & (_load_float(params + _TEMPERATURE) > 0):
        tops = tl.load(tile_tops + row * TILES + tiles, tiles < TILES, other=_NEVER)
        top = tl.max(tops)
        kth, top_k, top_p = top - _REACH, tl.load(params + _TOP_K), _load_float(params + _TOP_P)
        if top_k > 0:
            # The k-th highest of the tiles' tops is a lower bound, and nearly always a close one.
            ranks = tl.sum((tops[None, :] >= tops[:, None]).to(tl.int32), axis=1)
            kth = tl.maximum(kth, tl.max(tl.where(ranks >= top_k, tops, _NEVER)))
            kth = _kth_score(scores, top_k, kth, top, PADDED, SWEEP)
        floor = tl.maximum(kth, top + _load_float(params + _LOG_MIN_P))
        rejected, score = tl.full([], _NEVER, tl.float32), tl.load(scores + token)
        undecided = score < top
        while undecided:
            kept = (score > rejected) & (score >= floor)
            if kept & (top_p < 1):
                kept = _share_above(scores, score, kth, top, PADDED, SWEEP) < top_p
            if not kept:
                rejected = tl.maximum(rejected, score)
                best, winner = _best_in_tile(scores, params, token // TILE, rejected, floor, TILE)
                bests = tl.where(tiles == token // TILE, best, bests)
                winners = tl.where(tiles == token // TILE, winner, winners)
                token = tl.sum(tl.where(tiles == tl.argmax(bests, axis=0), winners, 0))
                score = tl.load(scores + token)
            undecided = (not kept) & (score < top)
    slot = tl.load(params + _SLOT).to(tl.int64)
    tl.store(tokens + row, token)
    tl.store(tokens + tl.num_programs(0) + row, is_sound.to(tl.int32))
    tl.store(latest + slot, token)
    if tl.load(params + _PENALISED) != 0:
        times = tl.load(seen + slot * VOCAB + token)
        tl.store(seen + slot * VOCAB + token, times + 2, times < _MAX_SEEN)


def sample(logits: Tensor, rows: Tensor, banned: Tensor, seen: Tensor, latest: Tensor) -> Tensor:
    size, vocab = logits.shape
    sweep = min(max(triton.next_power_of_2(vocab), _TILE), _SWEEP)
    padded = triton.cdiv(vocab, sweep) * sweep
    tiles, scores = padded // _TILE, rows.new_empty(size, padded, dtype=torch.float32)
    tops, bests = (rows.new_empty(size, tiles, dtype=torch.float32) for _ in range(2))
    winners, tokens = rows.new_empty(size, tiles), rows.new_empty(2, size)
    _score[(size, tiles)](
        logits, rows, banned, seen, scores, tops, bests, winners,
        logits.stride(0), vocab, padded, _TILE, num_warps=8,
    )  # fmt: skip
    _pick[(size,)](
        rows, scores, tops, bests, winners, seen, latest, tokens,
        vocab, padded, tiles, triton.next_power_of_2(tiles), _TILE, sweep, num_warps=sweep // 256,
    )  # fmt: skip
    return tokens
