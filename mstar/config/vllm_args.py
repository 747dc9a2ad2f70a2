"""Turns a config's `vllm_args`, which name no node or cache, into the keys that do."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from msgspec import structs

from mstar.config.placement import NodeTraits
from mstar.config.quantization import Scheme
from mstar.config.schema import EngineConfig, ExpertSettings, NodeGroup, VllmArgs
from mstar.config.strict import check_known
from mstar.errors import ConfigError

# vLLM's name for each layout of stored weights, where it differs.
_METHODS = {"gptq_v2": "gptq", "pack-quantized": "compressed-tensors"}


@dataclass(frozen=True)
class ModelOutline:
    traits: Mapping[str, NodeTraits]
    # The language model, or else the first node that can be sharded.
    main_node: str
    # Per cache, the model's own limit on a sequence.
    caches: Mapping[str, int]
    stored_as: Scheme | None


def expand_vllm_args(config: EngineConfig, model: ModelOutline) -> EngineConfig:
    """A copy that has none left."""
    args, main = config.vllm_args, model.traits[model.main_node]
    config = structs.replace(config, vllm_args=VllmArgs())
    config.max_seq_len = args.max_model_len or config.max_seq_len
    config.resources = config.resources | {
        name: _cache_settings(args, config.resources.get(name, {}), most, name in main.states)
        for name, most in model.caches.items()
    }
    quantizes = _quantizes_on_load(args.quantization, model.stored_as)
    sizes = args.tensor_parallel_size, args.data_parallel_size
    if not (quantizes or any(sizes) or args.enable_expert_parallel):
        return config
    groups = _one_node_each(config, model.traits, new_ranks=any(sizes))
    tp_size, replicas = (size or 1 for size in sizes)
    for group in groups:
        [node] = group.node_names
        is_main = node == model.main_node or not set(main.states).isdisjoint(
            model.traits[node].states
        )
        if any(sizes):
            group.tp_size = tp_size if is_main else 1
            group.ranks = list(range(0, tp_size * replicas, 1 if is_main else tp_size))
        if is_main and quantizes:
            group.quantization = "fp8"
        if is_main and args.enable_expert_parallel:
            group.ep_config = structs.replace(group.ep_config or ExpertSettings(), parallel="ep")
    config.node_groups = groups
    used = {rank for group in groups for rank in group.ranks}
    config.rank_devices = {r: gpu for r, gpu in config.rank_devices.items() if r in used}
    return config


def _cache_settings(
    args: VllmArgs, given: dict[str, Any], most: int, is_main: bool
) -> dict[str, Any]:
    settings = dict(given)
    if args.enable_prefix_caching:
        # The default is left to the model, which knows whether this cache can share prefixes.
        settings.pop("prefix_cache", None)
    elif args.enable_prefix_caching is False:
        settings["prefix_cache"] = False
    if is_main and args.block_size:
        settings["page_size"] = args.block_size
    if is_main and args.max_model_len:
        if args.max_model_len > most:
            raise ConfigError(f"--max-model-len may be at most {most}, this model's own limit")
        settings["max_seq_len"] = args.max_model_len
    return settings


def _one_node_each(
    config: EngineConfig, traits: Mapping[str, NodeTraits], new_ranks: bool
) -> list[NodeGroup]:
    """With `new_ranks`, a node whose walks were placed apart has a single group again."""
    required = [node for node, declared in traits.items() if not declared.optional]
    groups: list[NodeGroup] = []
    for group in config.node_groups or [NodeGroup(required, [0])]:
        for node in group.node_names:
            check_known("node", node, traits, "node_groups")
            own = structs.replace(group, node_names=[node])
            if new_ranks:
                own.graph_walks, own.sp_size = None, 1
            elif group.graph_walks:
                own.graph_walks = [w for w in group.graph_walks if w in traits[node].walks]
            is_placed = new_ranks and any(other.node_names == [node] for other in groups)
            if not is_placed and own.graph_walks != []:
                groups.append(own)
    return groups


def _quantizes_on_load(method: str | None, stored_as: Scheme | None) -> bool:
    """For a checkpoint that is quantized already, the method is only checked."""
    if not method:
        return False
    if not stored_as:
        if method != "fp8":
            raise ConfigError(
                f"--quantization {method} needs a checkpoint that is stored so, and this one is "
                "not quantized; only fp8 is applied while the weights load"
            )
        return True
    stored = {_METHODS.get(form.layout, form.layout) for form in stored_as.formats}
    # Its FP8 matrices have the same layout as any others.
    if method not in stored and not (method == "compressed-tensors" and "fp8" in stored):
        found = ", ".join(map(str, stored_as.formats))
        raise ConfigError(f"the checkpoint is stored as {found}; remove --quantization {method}")
    return False
