"""A config checked against its model. The conductor and every worker build the same one."""

from dataclasses import replace
from typing import Any

from msgspec import Struct, UnsetType, structs

from mstar.config.placement import Instance, NodeTraits, Placement
from mstar.config.schema import (
    AttentionSettings,
    CacheSettings,
    EngineConfig,
    SlotSettings,
    VllmArgs,
    locating_faults,
)
from mstar.config.strict import check_known, convert_settings
from mstar.config.tuning import check_switches, with_environment
from mstar.config.vllm_args import ModelOutline, expand_vllm_args
from mstar.errors import ConfigError
from mstar.graph import Attention, Checkpoint, Node, PagedCache, StateSlots, TokenNode
from mstar.graph.model import resources_of
from mstar.graph.nodes import TokenWalk
from mstar.processing.chat_template import read_template
from mstar.registry import find_family
from mstar.transport.settings import Role, Transport


class Deployment:
    def __init__(
        self, config: EngineConfig, checkpoint: Checkpoint, role: Role | None = None
    ) -> None:
        self.role = role
        # The conductor learns these during the start, the first only if there is a role.
        self.fingerprint = self.dtype = ""
        with locating_faults(config):
            self._check(config, checkpoint)

    def _check(self, config: EngineConfig, checkpoint: Checkpoint) -> None:
        family = find_family(config.model)
        settings = convert_settings(config.model_kwargs, family.settings_type, "model_kwargs")
        self.model = family(replace(checkpoint, trusts_code=config.trust_remote_code), settings)
        if config.chat_template is not None:
            self.model.use_chat_template(read_template(config.chat_template))
        traits = {name: _traits(node) for name, node in self.model.nodes.items()}
        if config.vllm_args != VllmArgs():
            config = expand_vllm_args(config, self._outline(traits))
        self.config = with_environment(config)
        self.placement = Placement(config, traits)
        if self.role == "encode":
            self.placement = self._encoders_alone(traits)
        resources = self.model.resources
        for name in config.resources:
            if name not in self.model.former_resources:
                check_known("resource", name, resources, "resources")
        self.caches: dict[str, CacheSettings] = self._settings(PagedCache, CacheSettings)
        self.slots: dict[str, SlotSettings] = self._settings(StateSlots, SlotSettings)
        self.attention: dict[str, AttentionSettings] = self._settings(Attention, AttentionSettings)
        self.max_items = self._stream_limits()
        self._check_heads()
        check_switches(self.config, {name: self._token_walks(name) for name in traits})
        for name, resource in resources.items():
            if isinstance(resource, Attention):
                self._check_attention_keys(resource)
                limits = self.attention[name]
                self.model.segment_limits[name] = (
                    limits.max_segments_per_request,
                    limits.max_tokens_per_request,
                )

    def caches_prefixes(self, node: str, instance: Instance) -> bool:
        resources = resources_of(self.model.nodes[node])
        caches = [self.caches[r.name] for r in resources if isinstance(r, PagedCache)]
        # A sequence that attends to a second cache depends on more than its tokens.
        return len(caches) == 1 and caches[0].keeps_prefixes(len(instance.ranks))

    def prompt_cache(self) -> tuple[TokenNode, PagedCache]:
        """The first token node, which reads the prompt, and its cache."""
        node = next(node for node in self.model.nodes.values() if isinstance(node, TokenNode))
        return node, next(r for r in resources_of(node) if isinstance(r, PagedCache))

    def max_length(self, cache: PagedCache) -> int:
        """The model's own limit, lowered by the config. A context keeps the size it needs."""
        limit = self.caches[cache.name].max_seq_len
        if limit is None and type(cache) is PagedCache:
            limit = self.config.max_seq_len
        return min(cache.max_seq_len, limit or cache.max_seq_len)

    def _outline(self, traits: dict[str, NodeTraits]) -> ModelOutline:
        model = self.model
        nodes = [node for node in model.nodes.values() if not node.optional]
        token_nodes: list[Node] = [node for node in nodes if isinstance(node, TokenNode)]
        main = (token_nodes or [node for node in nodes if node.parallel] or nodes)[0]
        caches = {n: r.max_seq_len for n, r in model.resources.items() if type(r) is PagedCache}
        return ModelOutline(traits, main.name, caches, model.checkpoint.quantization())

    def _encoders_alone(self, traits: dict[str, NodeTraits]) -> Placement:
        """The config's layout without the token nodes, whose weights and caches would lie idle."""
        config, nodes = self.config, self.model.nodes
        kept = {name: traits[name] for name in nodes if not isinstance(nodes[name], TokenNode)}
        if not kept:
            raise ConfigError(f"{config.model} has no encoder, so it cannot take the encode role")
        groups = [
            structs.replace(group, node_names=names)
            for group in config.node_groups
            if (names := [name for name in group.node_names if name in kept])
        ]
        for group in groups:
            walks = {walk for name in group.node_names for walk in kept[name].walks}
            group.graph_walks = group.graph_walks and [w for w in group.graph_walks if w in walks]
        for cache in self.model.resources.values():
            if isinstance(cache, PagedCache):
                # The engine that takes over applies its own limit.
                self.model.capacity[cache.name] = cache.max_seq_len
        return Placement(structs.replace(config, node_groups=groups, rank_devices={}), kept)

    def _settings(self, kind: type, shape: type[Struct]) -> dict[str, Any]:
        defaults, given = self.model.resource_defaults, self.config.resources
        return {
            name: convert_settings(
                {**defaults.get(name, {}), **given.get(name, {})}, shape, f"resources.{name}"
            )
            for name, resource in self.model.resources.items()
            if isinstance(resource, kind)
        }

    def _stream_limits(self) -> dict[str, int | None]:
        """Per client stream. A config may tighten the model's limit, but not loosen it."""
        limits = {name: self.model.stream_limits.get(name) for name in self.model.client_streams}
        for name, settings in self.config.client_streams.items():
            check_known("stream", name, limits, "client_streams")
            if isinstance(asked := settings.max_items, UnsetType):
                continue
            if (most := limits[name]) is not None and (asked is None or asked > most):
                at = f"client_streams.{name}"
                raise ConfigError(f"the model takes at most {most} items; lower max_items", at)
            limits[name] = asked
        return limits

    def _check_attention_keys(self, attention: Attention) -> None:
        misfits, kind = ["decode_tensor_cores"], "over a cache"
        if attention.cache:
            misfits, kind = ["max_segments_per_request", "max_tokens_per_request"], "with no cache"
        for key in misfits:
            if key in self.config.resources.get(attention.name, {}):
                at = f"resources.{attention.name}"
                raise ConfigError(f"{key} is only for attention {kind}; remove it", at, key)

    def _check_heads(self) -> None:
        for (node, _), instances in self.placement.replicas.items():
            ranks = len(instances[0].ranks)
            for attention in self.model.nodes[node].resources:
                if isinstance(attention, Attention) and ranks not in _rank_counts(attention):
                    shared = f" ({attention.cache.kv_heads} KV heads)" if attention.cache else ""
                    raise ConfigError(
                        f"the {attention.heads} heads{shared} of {attention.name!r} cannot be "
                        f"divided among {ranks} ranks; make tp_size times sp_size of node {node!r} "
                        f"one of {', '.join(map(str, _rank_counts(attention)))}"
                    )

    def _token_walks(self, name: str) -> set[str]:
        node = self.model.nodes[name]
        declared = (*vars(node).values(), *vars(self.model).values())
        return {walk.name for walk in declared if isinstance(walk, TokenWalk) and walk.node is node}


def _rank_counts(attention: Attention) -> list[int]:
    """Ranks divide the query heads. They divide the KV heads too, or share each one evenly."""
    heads = attention.heads
    kv_heads = attention.cache.kv_heads if attention.cache else heads
    return [n for n in range(1, heads + 1) if not (heads % n or (kv_heads % n and n % kv_heads))]


def _traits(node: Node) -> NodeTraits:
    states = [r.name for r in resources_of(node) if not isinstance(r, Attention)]
    return NodeTraits(node.walk_names, states, node.parallel, node.optional, node.beside)


class WorkerSpec(Struct):
    """All that a worker process is told at its start."""

    rank: int
    config: EngineConfig
    checkpoint_folder: str
    random_weights: bool
    socket_folder: str
    # Per rank, the inherited descriptor of its arena.
    segments: dict[int, int]
    log_level: int
    # None when the layout passes nothing between workers.
    transport: Transport | None
    nvtx: bool = False
    role: Role | None = None
    # For handoffs to and from other engines.
    handoff_transport: Transport | None = None
    # How many losses of a replica came before this start.
    epoch: int = 0
