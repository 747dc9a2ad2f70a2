"""Measures a worker's steps, and captures the CUDA graphs that its memory has room for."""

import functools
import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import torch

from mstar.config.schema import EngineConfig
from mstar.distributed.parallel import Group
from mstar.errors import StartupError
from mstar.scheduler.calls import NodeLimits
from mstar.worker.cuda_graph.generic import CapturedFunction
from mstar.worker.cuda_graph.sizes import CaptureSizes, choose, decode_sizes, prefill_sizes
from mstar.worker.memory import room_on_gpu
from mstar.worker.runner.autoregressive import AutoregressiveRunner
from mstar.worker.runner.generic import GenericRunner

log = logging.getLogger(__name__)

# A pool's first segments, and the cuBLAS workspace of the stream that captures.
_POOL_BYTES = 64 << 20
# A pool also keeps outputs and the buffers between pieces, and cannot give back what fragments.
_POOL_GROWTH = 2
# Allowed per bucket for the graphs themselves, and for one that also holds attention.
_GRAPH_BYTES, _WHOLE_GRAPH_BYTES = 8 << 20, 16 << 20
# Allowed for the steps that cannot be measured without a request, such as an encoder's.
_UNMEASURED_STEP_BYTES = 1 << 30


class NodeRunners(NamedTuple):
    generic: GenericRunner
    autoregressive: AutoregressiveRunner | None
    limits: NodeLimits
    # The ranks that run the node together.
    group: Group


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def capture_graphs(
    runners: Mapping[str, NodeRunners],
    config: EngineConfig,
    max_batch_tokens: int,
    device: torch.device,
    report: Callable[[str], None],
) -> None:
    rows = config.max_concurrent_requests
    level = 1 if config.compile_level is None else config.compile_level
    nodes = {
        name: node.autoregressive
        for name, node in runners.items()
        if node.autoregressive and node.autoregressive.capturable
    }
    walks = {n: r for n, r in runners.items() if r.generic.graphs.functions and has_graphs(device)}
    eager_bytes = _UNMEASURED_STEP_BYTES * (len(nodes) < len(runners))
    if not (nodes or walks):
        return
    candidates: dict[Hashable, CaptureSizes] = {}
    for name, runner in nodes.items():
        max_rows, max_tokens = _largest_step(runners[name].limits, max_batch_tokens)
        measure = functools.partial(_step_bytes, name, runner, device)
        eager_bytes = max(eager_bytes, measure(max(max_tokens, max_rows), max_rows))
        decode, prefill = decode_sizes(max_rows, level), prefill_sizes(max_tokens, level)
        per_row = _POOL_GROWTH * measure(decode[-1], decode[-1]) / decode[-1]
        per_token = _POOL_GROWTH * measure(prefill[-1], 1) / prefill[-1]
        costs = _POOL_BYTES, per_row, _WHOLE_GRAPH_BYTES
        candidates[name, "decode"] = CaptureSizes(
            decode, *(runner.decode_variants * n for n in costs)
        )
        candidates[name, "prefill"] = CaptureSizes(prefill, _POOL_BYTES, per_token, _GRAPH_BYTES)
    for walk in walks.values():
        for function in walk.generic.graphs.functions:
            sizes = decode_sizes(min(rows, walk.limits.max_batch), level)
            sizes = prefill_sizes(max_batch_tokens, level) if function.capture.packed else sizes
            sizes = sorted(function.capture.sizes) or sizes
            candidates[function], peak = _measure_function(walk, function, sizes, device)
            eager_bytes = max(eager_bytes, peak)
    chosen = choose(list(candidates.values()), room_on_gpu(config, device), eager_bytes)
    counts = dict(zip(candidates, chosen, strict=True))

    def settle(name: str, keys: Sequence[Hashable]) -> list[list[int]]:
        group = runners[name].group
        # A graph pads its step, so all ranks must replay it or none.
        agreed = group.minimum([counts[key] for key in keys], device)
        wanted = sum(len(candidates[key].sizes) for key in keys)
        if group.rank == 0:
            report(f"capturing {sum(agreed)} of the {wanted} CUDA graph buckets of {name}")
            if sum(agreed) < wanted:
                log.warning(
                    "Memory is short, so the larger steps of %r run eagerly; "
                    "raise gpu_memory_fraction or lower max_num_pages",
                    name,
                )
        return [list(candidates[key].sizes[:n]) for key, n in zip(keys, agreed, strict=True)]

    for name, runner in nodes.items():
        runner.capture(*settle(name, [(name, "decode"), (name, "prefill")]))
        torch.cuda.empty_cache()
    for name, walk in walks.items():
        functions = walk.generic.graphs.functions
        settled = dict(zip(functions, settle(name, functions), strict=True))
        failed = walk.generic.graphs.record(settled)
        kept = walk.group.minimum([int(function not in failed) for function in functions], device)
        for function, by_all in zip(functions, kept, strict=True):
            if not by_all:
                function.discard()
        torch.cuda.empty_cache()


def _largest_step(limits: NodeLimits, max_batch_tokens: int) -> tuple[int, int]:
    """Its rows and its tokens. A step of frames never has both prompts and decodes."""
    tokens = min(max_batch_tokens, limits.max_prefill_tokens or max_batch_tokens)
    if limits.samples_frames:
        return min(limits.slots, limits.max_batch), tokens
    return limits.slots, tokens + limits.slots


def _measure_function(
    walk: NodeRunners, function: CapturedFunction, sizes: list[int], device: torch.device
) -> tuple[CaptureSizes, int]:
    """Its capture sizes, or none if it cannot run, and the bytes of its largest eager step."""
    try:
        peak = _peak_bytes(functools.partial(function.warm_up, sizes[-1]), device)
    except Exception as error:
        if walk.group.size > 1:
            # The other ranks may be waiting for this one in a collective.
            raise
        walk.generic.graphs.give_up(function, error)
        return CaptureSizes([], 0, 0, 0), 0
    inputs = sum(tensor.nbytes for tensor in function.capture.example)
    graph = _WHOLE_GRAPH_BYTES if function.is_whole and function.capture.state else _GRAPH_BYTES
    per_row = _POOL_GROWTH * peak / sizes[-1] + inputs
    return CaptureSizes(sizes, _POOL_BYTES, per_row, graph), peak


def _step_bytes(
    name: str, runner: AutoregressiveRunner, device: torch.device, tokens: int, rows: int
) -> int:
    """The most that an eager step of `tokens`, which samples `rows`, holds at once."""
    try:
        return _peak_bytes(functools.partial(runner.warm_up, tokens, rows), device)
    except torch.OutOfMemoryError:
        raise StartupError(
            f"a step of {tokens} tokens of {name!r} does not fit on the GPU; "
            "lower max_num_pages, max_batch_tokens or max_concurrent_requests"
        ) from None


def _peak_bytes(run: Callable[[], None], device: torch.device) -> int:
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    run()
    return torch.cuda.max_memory_allocated(device) - before
