"""`Mamba.mix` as two Triton kernels. Each reads and writes a row's state once, however long."""

# mypy: allow-untyped-decorators

from typing import Protocol

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from mstar.model.nemotron_duplex.config import LLMConfig

_CONV_BLOCK, _CHANNEL_BLOCK, _PROMPT_ROWS = 512, 16, 4


@triton.jit
def _convolve(
    inputs: tl.tensor,
    mixed: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    pool: tl.tensor,
    table: tl.tensor,
    TOKEN_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    row, rows = tl.program_id(1), tl.load(table) + tl.load(table + 1)
    while row < rows:
        entry = table + 4 * (row + 1)
        kept = pool + tl.load(entry + 2).to(tl.int64) * SLOT_STRIDE + columns
        third = tl.load(kept, inside)
        second = tl.load(kept + WIDTH, inside)
        last = tl.load(kept + 2 * WIDTH, inside)
        third_tap = tl.load(weight + 4 * columns, inside).to(tl.float32)
        second_tap = tl.load(weight + 4 * columns + 1, inside).to(tl.float32)
        last_tap = tl.load(weight + 4 * columns + 2, inside).to(tl.float32)
        new_tap = tl.load(weight + 4 * columns + 3, inside).to(tl.float32)
        offset = tl.load(bias + columns, inside).to(tl.float32)
        token, end = tl.load(entry).to(tl.int64), tl.load(entry + 1)
        while token < end:
            new = tl.load(inputs + token * TOKEN_STRIDE + columns, inside).to(tl.float32)
            total = (
                third * third_tap + second * second_tap + last * last_tap + new * new_tap + offset
            )
            tl.store(mixed + token * WIDTH + columns, total * tl.sigmoid(total), inside)
            third = second
            second = last
            last = new
            token += 1
        tl.store(kept, third, inside)
        tl.store(kept + WIDTH, second, inside)
        tl.store(kept + 2 * WIDTH, last, inside)
        row += tl.num_programs(1)


@triton.jit
def _scan(
    projected: tl.tensor,
    mixed: tl.tensor,
    out: tl.tensor,
    step_biases: tl.tensor,
    log_rates: tl.tensor,
    skips: tl.tensor,
    pool: tl.tensor,
    table: tl.tensor,
    SLOT_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    CHANNEL_BLOCK: tl.constexpr,
    SIZE_BLOCK: tl.constexpr,
) -> None:
    """One program holds some channels of one head's state in registers."""
    INNER: tl.constexpr = HEADS * HEAD_DIM
    MIXED: tl.constexpr = INNER + 2 * GROUPS * SIZE
    head = tl.program_id(1)
    within = tl.program_id(0) * CHANNEL_BLOCK + tl.arange(0, CHANNEL_BLOCK)
    channels, places = head * HEAD_DIM + within, tl.arange(0, SIZE_BLOCK)
    is_channel, is_place = within < HEAD_DIM, places < SIZE
    inside = is_channel[:, None] & is_place[None, :]
    row, rows = tl.program_id(2), tl.load(table) + tl.load(table + 1)
    while row < rows:
        entry = table + 4 * (row + 1)
        slot = tl.load(entry + 2).to(tl.int64)
        kept = pool + slot * SLOT_STRIDE + channels[:, None] * SIZE + places[None, :]
        state = tl.load(kept, inside, other=0.0)
        step_bias = tl.load(step_biases + head)
        rate = tl.exp(tl.load(log_rates + head))
        skip = tl.load(skips + head)
        group_places = INNER + head // (HEADS // GROUPS) * SIZE + places
        token, end = tl.load(entry).to(tl.int64), tl.load(entry + 1)
        while token < end:
            given, convolved = projected + token * (INNER + MIXED + HEADS), mixed + token * MIXED
            gate = tl.load(given + channels, is_channel, other=0.0).to(tl.float32)
            step = tl.load(given + INNER + MIXED + head).to(tl.float32) + step_bias
            step = tl.maximum(step, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(step)))
            x = tl.load(convolved + channels, is_channel, other=0.0)
            written = tl.load(convolved + group_places, is_place, other=0.0)
            read = tl.load(convolved + group_places + GROUPS * SIZE, is_place, other=0.0)
            state = state * tl.exp(-rate * step) + (step * x)[:, None] * written[None, :]
            y = tl.sum(state * read[None, :], axis=1) + skip * x
            tl.store(out + token * INNER + channels, y * gate * tl.sigmoid(gate), is_channel)
            token += 1
        tl.store(kept, state, inside)
        row += tl.num_programs(2)


class Layer(Protocol):
    config: LLMConfig
    conv1d: nn.Conv1d
    dt_bias: nn.Parameter
    A_log: nn.Parameter
    D: nn.Parameter


def mix(layer: Layer, projected: Tensor, pool: Tensor, table: Tensor, only_decodes: bool) -> Tensor:
    config, tokens = layer.config, len(projected)
    # A graph of prompts serves any number of rows, which its programs then take in turn.
    rows = tokens if only_decodes else min(tokens, _PROMPT_ROWS)
    inner, width, size = config.mamba_width, config.conv_width, config.ssm_state_size
    heads, head_dim = config.mamba_num_heads, config.mamba_head_dim
    mixed = projected.new_empty(tokens, width, dtype=torch.float32)
    out = projected.new_empty(tokens, inner)
    _convolve[(triton.cdiv(width, _CONV_BLOCK), rows)](
        projected[:, inner:], mixed, layer.conv1d.weight, layer.conv1d.bias,
        pool[:, inner * size :], table,
        projected.stride(0), pool.stride(0), width, _CONV_BLOCK,
    )  # fmt: skip
    _scan[(triton.cdiv(head_dim, _CHANNEL_BLOCK), heads, rows)](
        projected, mixed, out, layer.dt_bias, layer.A_log, layer.D, pool, table,
        pool.stride(0), heads, head_dim, config.n_groups, size,
        _CHANNEL_BLOCK, triton.next_power_of_2(size), num_warps=2,
    )  # fmt: skip
    return out
