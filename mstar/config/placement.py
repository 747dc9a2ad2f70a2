"""Which ranks run each walk of each node."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from mstar.config.schema import EngineConfig, ExpertSettings, NodeGroup
from mstar.config.strict import check_known
from mstar.errors import ConfigError


@dataclass(frozen=True)
class NodeTraits:
    """What a model declares about a node that bears on where it can run."""

    walks: Collection[str]
    # The names of its caches and slots.
    states: Collection[str] = ()
    # Which of "tp", "sp" and "ep" its module supports.
    parallel: Collection[str] = ()
    optional: bool = False
    beside: str | None = None


@dataclass(frozen=True)
class Instance:
    """The ranks that run one copy of a node. The first schedules, and the rest follow."""

    ranks: tuple[int, ...]
    tp_size: int = 1

    @property
    def leader(self) -> int:
        return self.ranks[0]

    @property
    def sp_size(self) -> int:
        return len(self.ranks) // self.tp_size


class Placement:
    """A config's `node_groups`, checked against what the model's nodes declare."""

    def __init__(self, config: EngineConfig, traits: Mapping[str, NodeTraits]) -> None:
        self._traits = traits
        self.replicas: dict[tuple[str, str], tuple[Instance, ...]] = {}
        self.experts: dict[str, ExpertSettings] = {}
        self.quantization: dict[str, str | None] = {}
        # Per rank, each of its nodes and the instance that it is part of.
        self.hosted: dict[int, dict[str, Instance]] = {}
        required = [node for node, declared in traits.items() if not declared.optional]
        for index, group in enumerate(config.node_groups or [NodeGroup(required, [0])]):
            try:
                self._place(group)
            except ConfigError as error:
                raise ConfigError(str(error), f"node_groups[{index}]") from None
        for node, declared in traits.items():
            if declared.beside and node not in self.experts:
                self._place_beside(node, declared.beside)
        self.nodes = {*required, *(node for node, _ in self.replicas)}
        for node in sorted(self.nodes):
            for walk in traits[node].walks:
                if (node, walk) not in self.replicas:
                    raise ConfigError(
                        f"no group runs walk {walk!r} of node {node!r}; add it to one",
                        "node_groups",
                    )
        self.ranks = sorted(self.hosted)
        for rank in config.rank_devices:
            if rank not in self.ranks:
                raise ConfigError(f"no node group uses rank {rank}; remove it", "rank_devices")

    def tp_group_of(self, rank: int) -> Instance | None:
        """The one instance of several ranks that this rank is part of, if any."""
        return next((i for i in self.hosted[rank].values() if len(i.ranks) > 1), None)

    @property
    def has_replicas(self) -> bool:
        return any(len(copies) > 1 for copies in self.replicas.values())

    def serves_without(self, ranks: set[int]) -> bool:
        """Whether every walk has a replica on other ranks."""
        replicas = self.replicas.values()
        return all(any(ranks.isdisjoint(i.ranks) for i in copies) for copies in replicas)

    def _place(self, group: NodeGroup) -> None:
        for node in group.node_names:
            check_known("node", node, self._traits)
        offered = [(node, walk) for node in group.node_names for walk in self._traits[node].walks]
        for walk in group.graph_walks or ():
            check_known("walk", walk, {name for _, name in offered})
        instances = _instances(group)
        for node, walk in offered:
            if group.graph_walks is None or walk in group.graph_walks:
                if (node, walk) in self.replicas:
                    raise ConfigError(
                        f"walk {walk!r} of node {node!r} is already placed; "
                        "for replicas, list all their ranks in one group"
                    )
                self._check_settings(node, group)
                self.replicas[node, walk] = instances
                for instance in instances:
                    for rank in instance.ranks:
                        self._host(rank, node, instance)

    def _place_beside(self, node: str, other: str) -> None:
        for walk in self._traits[node].walks:
            if leaders := [instance.leader for instance in self.replicas.get((other, walk), ())]:
                self._place(NodeGroup([node], leaders, [walk]))

    def _check_settings(self, node: str, group: NodeGroup) -> None:
        asked = {
            "tp": ("tp_size", group.tp_size > 1),
            "sp": ("sp_size", group.sp_size > 1),
            "ep": ("ep_config", group.ep_config is not None),
        }
        for kind, (key, given) in asked.items():
            if given and kind not in self._traits[node].parallel:
                raise ConfigError(
                    f"node {node!r} is not {kind.upper()}-enabled; "
                    f"remove {key}, or move the node to a group without it"
                )
        experts = group.ep_config or ExpertSettings()
        if self.experts.setdefault(node, experts) != experts:
            raise ConfigError(f"node {node!r} has two different ep_config blocks; make them equal")
        if self.quantization.setdefault(node, group.quantization) != group.quantization:
            raise ConfigError(
                f"node {node!r} has quantization in only some of its groups; set it in all or none"
            )

    def _host(self, rank: int, node: str, instance: Instance) -> None:
        hosted = self.hosted.setdefault(rank, {})
        for other, theirs in hosted.items():
            if theirs == instance:
                continue
            if len(theirs.ranks) > 1 and len(instance.ranks) > 1:
                raise ConfigError(
                    f"rank {rank} would run {other!r} and {node!r} in different tensor-parallel "
                    "groups; give them the same ranks, tp_size and sp_size, or separate ranks"
                )
            if other == node or set(self._traits[other].states) & set(self._traits[node].states):
                raise ConfigError(
                    f"rank {rank} would hold weights or a cache of {node!r} both split and whole; "
                    "use separate ranks"
                )
        hosted[node] = instance


def _instances(group: NodeGroup) -> tuple[Instance, ...]:
    """A group with more ranks than one instance needs is that many replicas."""
    ranks, size = group.ranks, group.tp_size * group.sp_size
    if len(set(ranks)) < len(ranks):
        raise ConfigError("a rank is listed twice; rank_devices puts two ranks on one GPU")
    if len(ranks) % size:
        raise ConfigError(f"tp_size times sp_size is {size}, so list a multiple of {size} ranks")
    firsts = range(0, len(ranks), size)
    return tuple(Instance(tuple(ranks[first : first + size]), group.tp_size) for first in firsts)
