"""The state and attention that a node declares. A config tunes each by its name."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class PagedCache:
    """Keys and values that grow as a sequence does."""

    name: str
    layers: int
    kv_heads: int
    head_dim: int
    max_seq_len: int
    position_axes: int = 1

    def attention(self, name: str, heads: int) -> "Attention":
        return Attention(name=name, heads=heads, head_dim=self.head_dim, cache=self)


@dataclass(frozen=True, kw_only=True)
class ContextCache(PagedCache):
    """Keys and values that one call writes and later calls attend to, as in cross-attention."""


@dataclass(frozen=True, kw_only=True)
class StateSlots:
    """One float32 tensor of fixed shape per sequence, zero at first."""

    name: str
    shape: tuple[int, ...]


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


State = PagedCache | StateSlots
Resource = State | Attention
