"""A config checked against its model. The conductor and every worker build the same one."""

from typing import Any

from msgspec import Struct

from mstar.config.placement import NodeTraits, Placement
from mstar.config.schema import AttentionSettings, CacheSettings, EngineConfig, SlotSettings
from mstar.config.strict import convert, describe_unknown
from mstar.errors import ConfigError
from mstar.graph import Attention, Checkpoint, Node, PagedCache, StateSlots
from mstar.graph.model import resources_of
from mstar.registry import find_family
from mstar.transport.settings import Transport


class Deployment:
    def __init__(self, config: EngineConfig, checkpoint: Checkpoint) -> None:
        family = find_family(config.model)
        settings = convert(config.model_kwargs, family.settings_type, ConfigError, "model_kwargs")
        self.config = config
        self.model = family(checkpoint, settings)
        self.placement = Placement(
            config, {name: _traits(node) for name, node in self.model.nodes.items()}
        )
        resources = self.model.resources
        for name in config.resources:
            if name not in resources:
                raise ConfigError(f"resources: {describe_unknown('resource', name, resources)}")
        self.caches: dict[str, CacheSettings] = self._settings(PagedCache, CacheSettings)
        self.slots: dict[str, SlotSettings] = self._settings(StateSlots, SlotSettings)
        self.attention: dict[str, AttentionSettings] = self._settings(Attention, AttentionSettings)

    def max_length(self, cache: PagedCache) -> int:
        """The model's own limit, lowered by the config. A context keeps the size it needs."""
        limit = self.caches[cache.name].max_seq_len
        if limit is None and type(cache) is PagedCache:
            limit = self.config.max_seq_len
        return min(cache.max_seq_len, limit or cache.max_seq_len)

    def _settings(self, kind: type, shape: type[Struct]) -> dict[str, Any]:
        return {
            name: convert(
                self.config.resources.get(name, {}), shape, ConfigError, f"resources.{name}"
            )
            for name, resource in self.model.resources.items()
            if isinstance(resource, kind)
        }


def _traits(node: Node) -> NodeTraits:
    states = [r.name for r in resources_of(node) if not isinstance(r, Attention)]
    return NodeTraits(node.walk_names, states, node.parallel, node.optional)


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
