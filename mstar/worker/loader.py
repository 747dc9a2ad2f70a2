"""Builds everything that one rank runs: modules, caches, attention and graphs."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from mstar.config.tuning import describe_inert
from mstar.deployment import Deployment
from mstar.distributed import process_groups
from mstar.distributed.custom_all_reduce import with_custom_all_reduce
from mstar.distributed.parallel import ALONE, Parallel
from mstar.distributed.tp_group import TPGroup
from mstar.graph.model import resources_of
from mstar.graph.nodes import AutoregressiveNode, TokenNode
from mstar.graph.resources import Attention, PagedCache, Resource
from mstar.graph.text import TextModel
from mstar.kv_cache.manager import CacheManager
from mstar.layers.attention.backends import build_paged, build_ragged, find_obstacle
from mstar.layers.attention.base import PagedAttention, RaggedAttention
from mstar.layers.loading.weights import Weights
from mstar.layers.storage import KVStorage, Storage
from mstar.processing.grammar_compiler import GrammarCompiler
from mstar.scheduler.calls import NodeLimits
from mstar.worker.building import build_module
from mstar.worker.cuda_graph.capture import Capturable, TensorWalks, capture_graphs
from mstar.worker.knobs import choose_core, tune_process
from mstar.worker.memory import allocate_state, choose_device, room_on_gpu
from mstar.worker.runner.autoregressive import AutoregressiveRunner
from mstar.worker.runner.executor import Executor
from mstar.worker.runner.generic import GenericRunner
from mstar.worker.runner.input_builder import InputBuilder

log = logging.getLogger(__name__)

_DEFAULT_BATCH_TOKENS = {"cuda": 2048, "cpu": 512}


@dataclass
class Loaded:
    device: torch.device
    description: str
    runner: Executor
    pools: dict[str, CacheManager]
    limits: dict[str, NodeLimits]
    max_batch_tokens: int
    tp_group: TPGroup
    # The paged caches of each node that this rank schedules.
    caches: dict[str, list[CacheManager]]
    grammars: GrammarCompiler | None
    runs_ahead: bool = True


def load_rank(
    deployment: Deployment, rank: int, folder: Path, report: Callable[[str], None]
) -> Loaded:
    config, model = deployment.config, deployment.model
    device, dtype = choose_device(config, rank)
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(device)
    if dtype == torch.float32:
        # cuDNN would round a convolution's inputs to 11 bits, for some batch sizes and not others.
        torch.backends.cudnn.allow_tf32 = False
    hosted, instance = deployment.placement.hosted[rank], deployment.placement.lockstep_of(rank)
    worker = deployment.placement.ranks.index(rank)
    core = choose_core(config.knobs, worker, os.sched_getaffinity(0))
    if worker == 0:
        for line in describe_inert(config, on_gpu):
            report(line)
        for name in config.resources.keys() & model.former_resources:
            report(f"resources.{name} changes nothing, as the model no longer needs that state")
    shared = ALONE
    if instance:
        shared = process_groups.join(instance, rank, config, device, folder)
        shared = with_custom_all_reduce(shared, instance.ranks, config, device, dtype)
    nodes = [node for name, node in model.nodes.items() if name in hosted]
    weights, modules = Weights(model.checkpoint, device, dtype), {}
    resources: dict[Resource, Parallel] = {}
    for node in nodes:
        report(f"loading {node.name}")
        parallel = shared if hosted[node.name] == instance else ALONE
        resources |= dict.fromkeys(resources_of(node), parallel)
        modules[node.name] = build_module(node, deployment.placement, weights, parallel)

    groups = {resource.name: parallel.whole for resource, parallel in resources.items()}
    pools, storages = allocate_state(deployment, rank, list(resources), device, dtype, groups)
    if on_gpu:
        report("preparing kernels (the first start compiles them, which takes a minute or two)")
    paged, ragged = _build_attention(deployment, resources, pools, storages, device, dtype)
    _explain_attention(deployment, rank, device, dtype)

    generic, autoregressive, limits, capturable, walks = {}, {}, {}, {}, {}
    slots = config.max_concurrent_requests
    grammars = model.grammars if isinstance(model, TextModel) else None
    max_batch_tokens = config.max_batch_tokens or _DEFAULT_BATCH_TOKENS[device.type]
    for node in nodes:
        input_builder = InputBuilder(node, device, storages, paged, ragged)
        with weights.as_default():
            generic[node.name] = GenericRunner(modules[node.name], input_builder)
        max_batch = node.max_batch if on_gpu else node.max_cpu_batch
        limits[node.name] = NodeLimits(max_batch)
        group = shared.whole if hosted[node.name] == instance else ALONE.whole
        walks[node.name] = TensorWalks(generic[node.name].graphs, max_batch, group)
        if isinstance(node, AutoregressiveNode):
            own = limits[node.name] = _limits_of(node, max_batch, slots)
            steps = AutoregressiveRunner(node, modules[node.name], input_builder, slots, grammars)
            autoregressive[node.name] = steps
            if steps.capturable:
                steps.warm_up()
                tokens = min(max_batch_tokens, own.max_prefill_tokens or max_batch_tokens)
                most = (
                    (min(slots, max_batch), tokens)
                    if own.samples_frames
                    else (slots, tokens + slots)
                )
                capturable[node.name] = Capturable(steps, group, *most)
    if config.cuda_graphs:
        has_others = len(capturable) < len(nodes)
        capture_graphs(capturable, has_others, config, max_batch_tokens, device, report, walks)
    if on_gpu:
        # This raises if the worker has outgrown gpu_memory_fraction.
        room_on_gpu(config, device)

    if instance:
        process_groups.start_serving(shared, device)
    tune_process(config.knobs, core)
    in_lockstep = {node.name for node in nodes if hosted[node.name] == instance}
    in_lockstep_states = {name for name, group in groups.items() if group.size > 1}
    followers = instance.ranks[1:] if instance and instance.leader == rank else ()
    tp_group = TPGroup(followers, in_lockstep, in_lockstep_states)
    name = torch.cuda.get_device_name(device) if on_gpu else "CPU"
    return Loaded(
        device,
        f"{name}, {str(dtype).removeprefix('torch.')}",
        Executor(device, storages, generic, autoregressive, tp_group),
        pools,
        limits,
        max_batch_tokens,
        tp_group,
        {
            node.name: [pools[r.name] for r in resources_of(node) if isinstance(r, PagedCache)]
            for node in nodes
            if hosted[node.name].leader == rank
        },
        grammars,
        config.run_ahead,
    )


def _limits_of(node: AutoregressiveNode, max_batch: int, slots: int) -> NodeLimits:
    limits = NodeLimits(max_batch, slots, node.vocab_size, node.max_prefill_tokens)
    if isinstance(node, TokenNode):
        return replace(limits, draft_tokens=node.draft_tokens)
    return replace(limits, samples_frames=True)


def _build_attention(
    deployment: Deployment,
    resources: dict[Resource, Parallel],
    pools: dict[str, CacheManager],
    storages: dict[str, Storage],
    device: torch.device,
    dtype: torch.dtype,
) -> tuple[dict[str, PagedAttention], dict[str, RaggedAttention]]:
    paged, ragged = {}, {}
    max_rows = deployment.config.max_concurrent_requests
    for declared, parallel in resources.items():
        if not isinstance(declared, Attention):
            continue
        name, settings = declared.name, deployment.attention[declared.name]
        attention = replace(declared, heads=declared.heads // parallel.whole.size)
        if attention.cache is None:
            ragged[name] = build_ragged(attention, settings, device, dtype)
            ragged[name].sequence = parallel.sequence
        elif isinstance(storage := storages[attention.cache.name], KVStorage):
            max_length = pools[attention.cache.name].max_length
            paged[name] = build_paged(attention, settings, storage, max_rows, max_length)
            paged[name].sequence = parallel.sequence
    return paged, ragged


def _explain_attention(
    deployment: Deployment, rank: int, device: torch.device, dtype: torch.dtype
) -> None:
    """Only the lowest rank that has an attention speaks of it, so each warning appears once."""
    nodes, placement = deployment.model.nodes, deployment.placement
    speakers = {
        resource: host
        for host in reversed(placement.ranks)
        for node in placement.hosted[host]
        for resource in nodes[node].resources
    }
    for attention, speaker in speakers.items():
        if speaker != rank or not isinstance(attention, Attention):
            continue
        name, settings = attention.name, deployment.attention[attention.name]
        obstacle = find_obstacle(attention, device.type == "cuda", dtype)
        dense = settings.backend == "dense"
        if obstacle and not dense and device.type == "cuda":
            log.warning("%r runs on PyTorch's SDPA, as %s", name, obstacle)
        if settings.flashinfer_backend != "fa2" and (obstacle or dense):
            log.warning("flashinfer_backend changes nothing, as %r runs on SDPA", name)
        if settings.flashinfer_backend != "fa2" and settings.backend == "triton":
            log.warning("FlashInfer's settings change nothing, as %r runs on Triton", name)
