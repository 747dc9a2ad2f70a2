"""Paged attention on our own Triton kernels, which need no CUDA toolkit."""

import torch
from torch import Tensor

from mstar.layers.attention.base import GraphMode, PagedAttention
from mstar.layers.attention.metadata import AttentionMetadata, Variant, boundaries
from mstar.layers.kernels import decode_attention, prefill_attention
from mstar.layers.piecewise import run_split_op
from mstar.layers.staging import upload
from mstar.layers.storage import KVStorage


class TritonPagedAttention(PagedAttention):
    """Decode graphs use the decode kernel. A subclass may replace the kernel of all other steps."""

    capturable = True

    def __init__(
        self, storage: KVStorage, heads: int, variant: Variant, max_rows: int, max_length: int
    ) -> None:
        super().__init__(storage, heads, variant)
        words_per_row = -(-max_length // storage.page_size) + storage.cache.position_axes + 4
        self._graph_inputs = torch.zeros(
            (max_rows + 8) * words_per_row, dtype=torch.int32, device=self._device
        )
        self._finished = self._graph_inputs.new_zeros((max_rows + 8) * storage.kv_heads)
        self._decode_tables: decode_attention.PageTables | None = None

    def read(self, layer: int, q: Tensor) -> Tensor:
        if self._decode_tables:
            cached = self._storage.paged[layer]
            out = decode_attention.attend(q, *cached, self._decode_tables, self._variant)
        else:
            out = run_split_op(lambda q, out: self._run_prefill(layer, q, out), q)
        return out.view(q.shape[0], -1)

    def _plan(self, metadata: AttentionMetadata, causal: bool, replay: GraphMode) -> None:
        if replay.whole:
            tables = [metadata.kv_lengths, metadata.page_edges, metadata.pages]
            self.positions, self._write_slots, lengths, starts, pages = upload(
                [metadata.positions, metadata.write_slots, *tables],
                self._device,
                self._graph_inputs,
            )
            # A later step may have more pages than the one that is captured.
            pages = self._graph_inputs[pages.storage_offset() :]
            self._decode_tables = decode_attention.PageTables(
                lengths, starts, pages, self._finished
            )
            return
        self._decode_tables = None
        self._upload_places(metadata, replay.padded_tokens)
        if metadata.query_lengths.any():
            self._plan_prefill(metadata, causal)

    def _plan_prefill(self, metadata: AttentionMetadata, causal: bool) -> None:
        blocks = prefill_attention.list_blocks(
            metadata.query_lengths, self._heads // self._storage.kv_heads
        )
        tables = [metadata.kv_lengths, metadata.page_edges, metadata.pages]
        tables += [boundaries(metadata.query_lengths), blocks]
        self._prefill_tables = prefill_attention.PrefillTables(*upload(tables, self._device))
        self._causal = causal

    def _run_prefill(self, layer: int, q: Tensor, out: Tensor) -> None:
        prefill_attention.attend(
            q, *self._storage.paged[layer], self._prefill_tables, self._causal, out, self._variant
        )
