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
from mstar.graph.nodes import AutoregressiveNode, Node, TokenNode
from mstar.graph.resources import Attention, PagedCache, Resource
from mstar.graph.text import TextModel
from mstar.kv_cache.manager import CacheManager
from mstar.layers.attention.backends import build_paged, build_ragged, find_obstacle
from mstar.layers.attention.base import PagedAttention, RaggedAttention
from mstar.layers.loading.weights import Weights
from mstar.layers.storage import KVStorage, Storage
from mstar.processing.grammar_compiler import GrammarCompiler
from mstar.scheduler.calls import NodeLimits
from mstar.worker.adapters import WorkerAdapters
from mstar.worker.building import build_module
from mstar.worker.cuda_graph.capture import NodeRunners, capture_graphs
from mstar.worker.knobs import choose_core, tune_process
from mstar.worker.memory import allocate_state, choose_device, max_batch_tokens, room_on_gpu
from mstar.worker.runner.adapters import StepAdapters
from mstar.worker.runner.autoregressive import AutoregressiveRunner
from mstar.worker.runner.executor import Executor
from mstar.worker.runner.generic import GenericRunner
from mstar.worker.runner.input_builder import InputBuilder

log = logging.getLogger(__name__)


@dataclass
class Loaded:
    device: torch.device
    runner: Executor
    pools: dict[str, CacheManager]
    limits: dict[str, NodeLimits]
    max_batch_tokens: int
    tp_group: TPGroup
    # The paged caches of each node that this rank schedules.
    caches: dict[str, list[CacheManager]]
    grammars: GrammarCompiler | None
    adapters: WorkerAdapters


def load_rank(
    deployment: Deployment, rank: int, folder: Path, report: Callable[[str], None]
) -> Loaded:
    config, model, placement = deployment.config, deployment.model, deployment.placement
    device, dtype = choose_device(config, rank)
    core = choose_core(config.knobs, placement.ranks.index(rank), os.sched_getaffinity(0))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if dtype == torch.float32:
        # cuDNN would round a convolution's inputs to 11 bits, for some batch sizes and not others.
        torch.backends.cudnn.allow_tf32 = False
    if rank == placement.ranks[0]:
        scheme = model.checkpoint.quantization()
        for line in (
            *describe_inert(config, device.type == "cuda"),
            *(scheme.notes if scheme else ()),
        ):
            report(line)
        for name in config.resources.keys() & model.former_resources:
            report(f"resources.{name} changes nothing, as the model no longer needs that state")
    hosted, instance, shared = placement.hosted[rank], placement.tp_group_of(rank), ALONE
    if instance:
        shared = process_groups.join(instance, rank, config, device, folder)
        shared = with_custom_all_reduce(shared, instance.ranks, config, device, dtype)
    nodes = {
        node: shared if hosted[name] == instance else ALONE
        for name, node in model.nodes.items()
        if name in hosted
    }
    loaded = _load_nodes(deployment, rank, nodes, Weights(model.checkpoint, device, dtype), report)
    if instance:
        process_groups.start_serving(shared, device)
        loaded.tp_group.followers = instance.ranks[1:] if instance.leader == rank else ()
    tune_process(config.knobs, core)
    return loaded


def _load_nodes(
    deployment: Deployment,
    rank: int,
    nodes: dict[Node, Parallel],
    weights: Weights,
    report: Callable[[str], None],
) -> Loaded:
    """The weights come first, the caches get what is left, and the graphs the rest."""
    config, model, placement = deployment.config, deployment.model, deployment.placement
    device, dtype, modules = weights.device, weights.dtype, {}
    for node, parallel in nodes.items():
        report(f"loading {node.name}")
        modules[node] = build_module(node, placement, weights, parallel)
    by_name = {node.name: module for node, module in modules.items()}
    adapters = WorkerAdapters(deployment, rank, by_name, device, dtype)
    resources = {r: parallel for node, parallel in nodes.items() for r in resources_of(node)}
    groups = {resource.name: parallel.whole for resource, parallel in resources.items()}
    pools, storages = allocate_state(deployment, rank, list(resources), device, dtype, groups)
    if device.type == "cuda":
        report("preparing kernels (the first start compiles them, which takes a minute or two)")
    attention = _build_attention(deployment, resources, pools, storages, device, dtype)
    _explain_attention(deployment, rank, device, dtype)

    grammars = model.grammars if isinstance(model, TextModel) else None
    runners, limits, caches = {}, {}, {}
    for node, parallel in nodes.items():
        inputs = InputBuilder(node, device, storages, *attention)
        module, slots = modules[node], adapters.slots.get(node.name)
        lora = StepAdapters(module, slots, splits_tokens=parallel.sequence.size > 1)
        own = limits[node.name] = replace(
            _limits_of(node, device, config.max_concurrent_requests),
            max_loras=slots.count if slots else 0,
            mixes_adapters=lora.mixing,
        )
        with weights.as_default():
            generic, autoregressive = GenericRunner(module, inputs, lora), None
        if isinstance(node, AutoregressiveNode):
            autoregressive = AutoregressiveRunner(
                node, module, inputs, own.sampler_slots, grammars, lora
            )
            if autoregressive.capturable:
                autoregressive.warm_up()
        runners[node.name] = NodeRunners(generic, autoregressive, own, parallel.whole)
        if placement.hosted[rank][node.name].leader == rank:
            caches[node.name] = [
                pools[r.name] for r in resources_of(node) if isinstance(r, PagedCache)
            ]
    batch_tokens = max_batch_tokens(config, device)
    if config.cuda_graphs:
        capture_graphs(runners, config, batch_tokens, device, report)
    if device.type == "cuda":
        # This raises if the worker has outgrown gpu_memory_fraction.
        room_on_gpu(config, device)

    split_nodes = {name for name, node in runners.items() if node.group.size > 1}
    tp_group = TPGroup((), split_nodes, {name for name, group in groups.items() if group.size > 1})
    executor = Executor(
        device,
        storages,
        {name: node.generic for name, node in runners.items()},
        {name: node.autoregressive for name, node in runners.items() if node.autoregressive},
        tp_group,
    )
    return Loaded(
        device, executor, pools, limits, batch_tokens, tp_group, caches, grammars, adapters
    )


def _limits_of(node: Node, device: torch.device, slots: int) -> NodeLimits:
    max_batch = node.max_batch if device.type == "cuda" else node.max_cpu_batch or node.max_batch
    if not isinstance(node, AutoregressiveNode):
        return NodeLimits(max_batch)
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
    """Only the lowest rank that has an attention warns of it, so each warning appears once."""
    nodes, placement = deployment.model.nodes, deployment.placement
    lowest_ranks = {
        resource: host
        for host in reversed(placement.ranks)
        for node in placement.hosted[host]
        for resource in nodes[node].resources
    }
    for attention, lowest in lowest_ranks.items():
        if lowest != rank or not isinstance(attention, Attention):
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
