"""Measures a worker's steps, and captures the CUDA graphs that its memory has room for."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from mstar.config.schema import EngineConfig
from mstar.errors import StartupError
from mstar.layers.parallel import Group
from mstar.worker.buckets import Ladder, choose, decode_sizes, prefill_sizes
from mstar.worker.memory import room_on_gpu
from mstar.worker.token_steps import TokenSteps

log = logging.getLogger(__name__)

# A pool's first segments, and the cuBLAS workspace of the stream that captures.
_POOL_BYTES = 64 << 20
# A pool also keeps outputs and the buffers between pieces, and cannot give back what fragments.
_POOL_GROWTH = 2
# Allowed per bucket for the graphs themselves, and what FlashInfer keeps per decode plan.
_GRAPH_BYTES = _PLAN_BYTES = 8 << 20
# Allowed for the steps that cannot be rehearsed without a request, such as an encoder's.
_UNMEASURED_STEP_BYTES = 1 << 30


@dataclass
class Capturable:
    steps: TokenSteps
    paged_attentions: int
    # The ranks that run it in lockstep.
    group: Group


def capture_graphs(
    nodes: Mapping[str, Capturable],
    has_other_nodes: bool,
    config: EngineConfig,
    max_batch_tokens: int,
    device: torch.device,
    report: Callable[[str], None],
) -> None:
    rows = config.max_concurrent_requests
    tokens = max_batch_tokens + rows
    eager_bytes = _UNMEASURED_STEP_BYTES * has_other_nodes
    ladders: list[Ladder] = []
    for name, node in nodes.items():
        measure = functools.partial(_step_bytes, name, node.steps, device)
        eager_bytes = max(eager_bytes, measure(tokens, rows))
        decode, prefill = decode_sizes(rows), prefill_sizes(tokens)
        per_row = _POOL_GROWTH * measure(decode[-1], decode[-1]) / decode[-1]
        per_token = _POOL_GROWTH * measure(prefill[-1], 1) / prefill[-1]
        plans = _PLAN_BYTES * node.paged_attentions
        ladders.append(Ladder(decode, _POOL_BYTES, per_row, _GRAPH_BYTES + plans))
        ladders.append(Ladder(prefill, _POOL_BYTES, per_token, _GRAPH_BYTES))
    counts = choose(ladders, room_on_gpu(config, device), eager_bytes)
    for index, (name, node) in enumerate(nodes.items()):
        own = slice(2 * index, 2 * index + 2)
        agreed = agree(counts[own], node.group, device)
        chosen = [list(ladder.sizes[:n]) for ladder, n in zip(ladders[own], agreed, strict=True)]
        wanted = sum(len(ladder.sizes) for ladder in ladders[own])
        if node.group.rank == 0:
            report(f"capturing {sum(agreed)} of the {wanted} CUDA graph buckets of {name}")
            if sum(agreed) < wanted:
                log.warning(
                    "Memory is short, so the larger steps of %r run eagerly; "
                    "raise gpu_memory_fraction or lower max_num_pages",
                    name,
                )
        node.steps.capture(*chosen)
        torch.cuda.empty_cache()


def agree(counts: Sequence[int], group: Group, device: torch.device) -> list[int]:
    """The least that any rank can take. A graph pads its step, so all must replay or none."""
    return group.gather(torch.tensor([counts], device=device)).amin(0).tolist()


def _step_bytes(name: str, steps: TokenSteps, device: torch.device, tokens: int, rows: int) -> int:
    """The most that an eager step of `tokens`, which samples `rows`, holds at once."""
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    try:
        steps.warm_up(tokens, rows)
    except torch.OutOfMemoryError:
        raise StartupError(
            f"a step of {tokens} tokens of {name!r} does not fit on the GPU; "
            "lower max_num_pages, max_batch_tokens or max_concurrent_requests"
        ) from None
    return torch.cuda.max_memory_allocated(device) - before
