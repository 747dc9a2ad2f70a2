"""Which rank runs each walk of each node."""

from collections.abc import Collection, Mapping

from mstar.config.schema import EngineConfig, NodeGroup
from mstar.config.strict import describe_unknown
from mstar.errors import ConfigError


class Placement:
    """A config's `node_groups`, checked against the walks that the model's nodes declare."""

    def __init__(
        self,
        config: EngineConfig,
        walks: Mapping[str, Collection[str]],
        optional: Collection[str] = (),
    ) -> None:
        required = [node for node in walks if node not in optional]
        self._ranks: dict[tuple[str, str], int] = {}
        for index, group in enumerate(config.node_groups or [NodeGroup(required, [0])]):
            try:
                self._place(group, walks)
            except ConfigError as error:
                raise ConfigError(f"node_groups[{index}]: {error}") from None
        self.nodes = {*required, *(node for node, _ in self._ranks)}
        for node in sorted(self.nodes):
            for walk in walks[node]:
                if (node, walk) not in self._ranks:
                    raise ConfigError(f"node_groups: no group runs walk {walk!r} of node {node!r}")
        self.ranks = sorted(set(self._ranks.values()))
        for rank in config.rank_devices:
            if rank not in self.ranks:
                raise ConfigError(f"rank_devices: no node group uses rank {rank}")

    def rank_of(self, node: str, walk: str) -> int:
        return self._ranks[node, walk]

    def nodes_on(self, rank: int) -> set[str]:
        return {node for (node, _), placed in self._ranks.items() if placed == rank}

    def _place(self, group: NodeGroup, walks: Mapping[str, Collection[str]]) -> None:
        if len(group.ranks) > 1:
            raise ConfigError("a group runs on one rank; give each rank a group of its own")
        for node in group.node_names:
            if node not in walks:
                raise ConfigError(describe_unknown("node", node, walks))
        offered = [(node, walk) for node in group.node_names for walk in walks[node]]
        names = {walk for _, walk in offered}
        for walk in group.graph_walks or ():
            if walk not in names:
                raise ConfigError(describe_unknown("walk", walk, names))
        for node, walk in offered:
            if group.graph_walks is None or walk in group.graph_walks:
                if (node, walk) in self._ranks:
                    raise ConfigError(f"walk {walk!r} of node {node!r} is already placed")
                self._ranks[node, walk] = group.ranks[0]
