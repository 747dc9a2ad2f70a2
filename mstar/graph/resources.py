"""The state and attention that a node declares. A config tunes each by its name."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

# Each group of layers costs the host a page table in every step.
_MOST_GROUPS = 8


class LayerGroup(NamedTuple):
    """Layers with the same window, whose keys and values share pages."""

    window: int | None
    layers: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class PagedCache:
    """Keys and values that grow as a sequence does."""

    name: str
    layers: int
    kv_heads: int
    head_dim: int
    max_seq_len: int
    position_axes: int = 1
    # Per layer, how many of the latest tokens a query sees, itself included. None sees them all.
    windows: tuple[int | None, ...] = ()
    # For LongRoPE, which encodes all of a sequence differently once that is longer than this. Such
    # a sequence counts its positions from this number. The engine recomputes a loop that passes it.
    short_context: int | None = None

    def attention(self, name: str, heads: int) -> "Attention":
        return Attention(name=name, heads=heads, head_dim=self.head_dim, cache=self)

    @cached_property
    def groups(self) -> list[LayerGroup]:
        """All groups take their pages from one pool, so they have room for equally many layers.

        That number is the one with which the longest sequence takes least memory.
        """
        spans = [min(w or self.max_seq_len, self.max_seq_len) for w in self.windows]
        spans = spans or [self.max_seq_len] * self.layers
        kinds = {s: [n for n, own in enumerate(spans) if own == s] for s in sorted(spans)[::-1]}

        def divide(size: int) -> list[LayerGroup]:
            return [
                LayerGroup(span if span < self.max_seq_len else None, tuple(own[n : n + size]))
                for span, own in kinds.items()
                for n in range(0, len(own), size)
            ]

        def cost(size: int) -> tuple[int, int]:
            tokens = [group.window or self.max_seq_len for group in divide(size)]
            return max(len(tokens), _MOST_GROUPS), size * sum(tokens)

        return divide(min(range(self.layers, 0, -1), key=cost))

    @property
    def layers_per_page(self) -> int:
        return max(len(group.layers) for group in self.groups)


@dataclass(frozen=True, kw_only=True)
class ContextCache(PagedCache):
    """Keys and values that one call writes and later calls attend to, as in cross-attention."""


@dataclass(frozen=True, kw_only=True)
class StateSlots:
    """One float32 tensor of fixed shape per sequence, zero at first."""

    name: str
    shape: tuple[int, ...]
    # The axis that the ranks of a parallel node divide. With None, each holds all of the state.
    heads_axis: int | None = None

    def shape_per_rank(self, ranks: int) -> tuple[int, ...]:
        return tuple(n // ranks if at == self.heads_axis else n for at, n in enumerate(self.shape))


@dataclass(frozen=True, kw_only=True)
class RecurrentState(StateSlots):
    """Slots that a token walk updates in place, and that depend on its tokens alone.

    Such a walk can be captured, recomputed, and resumed from a cached prefix.
    """


@dataclass(frozen=True, kw_only=True)
class Attention:
    """Attention over `cache`, or within each packed segment when there is no cache."""

    name: str
    heads: int
    head_dim: int
    cache: PagedCache | None = None
    # These two are only for attention over a cache. The usual scale is 1 / sqrt(head_dim).
    scale: float | None = None
    # Turns each scaled score s into softcap * tanh(s / softcap).
    softcap: float | None = None


State = PagedCache | StateSlots
Resource = State | Attention
