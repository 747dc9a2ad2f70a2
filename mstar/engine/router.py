"""Chooses among replicas, by load and by where a prompt's prefix was last sent."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Container, Sequence

from mstar.config.placement import Instance

_BLOCK_TOKENS = 32
_REMEMBERED_BLOCKS = 1 << 15
# A replica that holds a whole prompt may have this many more open requests and still get it.
_PREFIX_WORTH = 4


class Router:
    """It remembers what it sent rather than asking the workers, so a guess can be out of date."""

    def __init__(self, down: Container[int] = ()) -> None:
        self._down = down
        self._load: Counter[int] = Counter()
        self._seen: defaultdict[int, OrderedDict[int, None]] = defaultdict(OrderedDict)

    def acquire(self, replicas: Sequence[Instance], tokens: Sequence[int]) -> int:
        """The leading rank of the chosen replica, which counts as busier until `release`."""
        rank = replicas[0].leader
        if len(replicas) > 1:
            blocks = _block_keys(tokens)
            leaders = (replica.leader for replica in replicas if replica.leader not in self._down)
            rank = min(leaders, key=lambda r: (self._cost(r, blocks), len(self._seen[r])))
            self._remember(self._seen[rank], blocks)
        self._load[rank] += 1
        return rank

    def release(self, rank: int) -> None:
        self._load[rank] -= 1

    def forget(self, rank: int) -> None:
        """Its prefix cache is gone."""
        self._seen.pop(rank, None)

    def load(self, rank: int) -> int:
        return self._load[rank]

    def _cost(self, rank: int, blocks: list[int]) -> float:
        held = sum(block in self._seen[rank] for block in blocks)
        return self._load[rank] - _PREFIX_WORTH * held / max(1, len(blocks))

    def _remember(self, seen: OrderedDict[int, None], blocks: list[int]) -> None:
        for block in reversed(blocks):
            seen[block] = None
            seen.move_to_end(block)
        while len(seen) > _REMEMBERED_BLOCKS:
            seen.popitem(last=False)


def _block_keys(tokens: Sequence[int]) -> list[int]:
    keys = [0]
    for end in range(_BLOCK_TOKENS, len(tokens) + 1, _BLOCK_TOKENS):
        keys.append(hash((keys[-1], *tokens[end - _BLOCK_TOKENS : end])))
    return keys[1:]
