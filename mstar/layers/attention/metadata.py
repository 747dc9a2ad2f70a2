"""Where a step's tokens lie in a paged cache, as host arrays."""

from typing import NamedTuple

import numpy as np

from mstar.kv_cache.pool import Span


class Variant(NamedTuple):
    """How one group of a cache's layers attends. See `Attention` and `PagedCache`."""

    scale: float | None = None
    softcap: float | None = None
    window: int | None = None
    # Which of each block's pages is this group's.
    group: int = 0
    groups: int = 1


PLAIN = Variant()


def boundaries(lengths: np.ndarray) -> np.ndarray:
    """0, then the running total."""
    edges = np.zeros(len(lengths) + 1, np.int32)
    np.cumsum(lengths, out=edges[1:])
    return edges


class AttentionMetadata:
    """With a window, a row begins at the first page that one of its queries sees."""

    def __init__(
        self,
        spans: list[Span],
        query_lengths: list[int],
        page_size: int,
        axes: int,
        variant: Variant = PLAIN,
    ) -> None:
        self.page_size = page_size
        past, new, first_position = np.array([(s.past, s.length, s.position) for s in spans]).T
        self.query_lengths = np.array(query_lengths)
        self.kv_lengths = past + new
        tables = np.frombuffer(b"".join([span.pages for span in spans]), np.int32)
        self.pages = tables[variant.group :: variant.groups]
        self.page_edges = boundaries(-(-self.kv_lengths // page_size))
        if variant.window:
            skipped = np.maximum(past - variant.window + 1, 0) // page_size
            self.kv_lengths -= skipped * page_size
            past, counts = past - skipped * page_size, np.diff(self.page_edges) - skipped
            self.page_edges = boundaries(counts)
            shifts = np.repeat(np.cumsum(skipped), counts)
            self.pages = self.pages[np.arange(len(shifts)) + shifts]

        token_edges = boundaries(new)
        span_of_token = np.repeat(np.arange(len(spans)), new)
        offsets = np.arange(token_edges[-1]) - token_edges[span_of_token]
        self.write_slots = self.slots_of(span_of_token, past[span_of_token] + offsets)
        self.positions = np.tile(first_position[span_of_token] + offsets, (axes, 1))
        for index, span in enumerate(spans):
            if span.offsets is not None:
                tokens = slice(token_edges[index], token_edges[index + 1])
                self.positions[:, tokens] = np.add(span.offsets, span.position)

    def slots_of(self, spans: np.ndarray, indices: np.ndarray) -> np.ndarray:
        """The flat cache slot of each token `indices` of the sequences `spans`."""
        page, within = np.divmod(indices, self.page_size)
        return self.pages[self.page_edges[spans] + page] * self.page_size + within
