"""Where a step's tokens lie in a paged cache, as host arrays."""

import numpy as np

from mstar.kv_cache.pool import Span


def boundaries(lengths: np.ndarray) -> np.ndarray:
    """0, then the running total."""
    edges = np.zeros(len(lengths) + 1, np.int32)
    np.cumsum(lengths, out=edges[1:])
    return edges


class AttentionMetadata:
    def __init__(
        self, spans: list[Span], query_lengths: list[int], page_size: int, axes: int
    ) -> None:
        self.page_size = page_size
        past, new, first_position = np.array([(s.past, s.length, s.position) for s in spans]).T
        self.query_lengths = np.array(query_lengths)
        self.kv_lengths = past + new
        self.pages = np.frombuffer(b"".join([span.pages for span in spans]), np.int32)
        self.page_edges = boundaries(-(-self.kv_lengths // page_size))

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
