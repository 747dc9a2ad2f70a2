"""One node's adapters: all of them in host memory, and the latest used in slots on the device."""

import math
from collections import OrderedDict
from collections.abc import Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mstar.errors import StartupError
from mstar.layers.lora.mapping import (
    BASE,
    CHUNK_RANK,
    MOST_CHUNKS,
    LayerSlots,
    LoRAMapping,
    group_tokens,
)
from mstar.layers.lora.method import attach
from mstar.layers.lora.targets import Target
from mstar.layers.lora.weights import Factors
from mstar.layers.quantization.base import Projection
from mstar.layers.staging import upload


class AdapterSlots:
    """A chunk holds 16 ranks of every target, so one copy pages a whole adapter in.

    That copy is queued behind the step in flight, which may thus still read the slot.
    """

    def __init__(
        self, targets: list[Target], count: int, rank: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._targets, self.count, self._chunks = targets, count, _chunks_for(rank)
        self._sizes = [
            CHUNK_RANK * size
            for _, (outputs, inputs), parts, _ in targets
            for size in (len(parts) * inputs, outputs)
        ]
        size = count * self._chunks, sum(self._sizes)
        try:
            self.memory = torch.zeros(size, device=device, dtype=dtype)
        except RuntimeError as error:
            raise StartupError(
                f"{count} adapters of rank {rank} do not fit in memory; "
                "lower max_loras or max_lora_rank"
            ) from error
        self._layers = {}
        for (layer, shape, parts, _), (a, b) in zip(targets, self._split(self.memory), strict=True):
            bounds = (*(_rows_of(part, shape[0]).start for part in parts), shape[0])
            alignment = math.gcd(16, *bounds)
            table = torch.tensor([n // alignment for n in bounds], dtype=torch.int32, device=device)
            self._layers[layer] = LayerSlots(a, b, self._chunks, bounds, table, alignment)
            attach(layer)
        self._on_host: dict[int, Tensor] = {}
        # The slot of each adapter on the device. The least recently used is first.
        self._resident: OrderedDict[int, int] = OrderedDict()
        # By the graphs' size: the memory that they read their tables from, and what it now holds.
        self._graph_tables: dict[tuple[int, bool], tuple[Tensor, bytes, LoRAMapping]] = {}

    def pack(self, adapter: Mapping[str, Factors]) -> Tensor | None:
        """This rank's part as a slot holds it, or None if it has none. Any thread may call it."""
        names = [part.name for target in self._targets for part in target.parts]
        if not (ranks := [len(adapter[name].a) for name in names if name in adapter]):
            return None
        shape, pinned = (_chunks_for(max(ranks)), self.memory.shape[1]), self.memory.is_cuda
        with torch.cuda.device_of(self.memory):
            packed = torch.zeros(shape, dtype=self.memory.dtype, device="cpu", pin_memory=pinned)
        for target, (a, b) in zip(self._targets, self._split(packed), strict=True):
            for index, part in enumerate(target.parts):
                if factors := adapter.get(part.name):
                    _fill(
                        a[:, index], b, part, factors._replace(scale=factors.scale * target.scale)
                    )
        if not torch.stack(packed.aminmax()).isfinite().all():
            dtype = str(packed.dtype).removeprefix("torch.")
            raise StartupError(f"its weights hold NaN or infinity in {dtype}")
        return packed

    def add(self, adapter: int, packed: Tensor) -> None:
        self._on_host[adapter] = packed

    def remove(self, adapter: int) -> None:
        self._on_host.pop(adapter, None)
        self._resident.pop(adapter, None)

    def map(
        self, adapters: Sequence[int], lengths: Sequence[int] | int | None, graph_size: int | None
    ) -> LoRAMapping | None:
        """Pages the rows' adapters in. `lengths` are the rows' tokens, and None maps whole rows.

        With `graph_size`, the tables are padded to it, and lie where that graph reads them.
        Without, a step of the base alone gets None, and so runs as if there were no LoRA.
        """
        if graph_size is None and not any(adapters):
            return None
        entries = np.array(self._page_in(adapters), np.int32)
        entries = entries if lengths is None else entries.repeat(lengths)
        if graph_size is None:
            return self._upload(entries, lengths is not None, None)[1]
        key, content = (graph_size, lengths is not None), entries.tobytes()
        memory, held, mapping = self._graph_tables.get(key, (None, None, None))
        if held != content:
            padded = np.full(graph_size, BASE)
            padded[: len(entries)] = entries
            memory, mapping = self._upload(padded, lengths is not None, memory)
            self._graph_tables[key] = memory, content, mapping
        return mapping

    def _upload(
        self, entries: np.ndarray, by_token: bool, memory: Tensor | None
    ) -> tuple[Tensor, LoRAMapping]:
        arrays = group_tokens(entries, self.count + 1) if by_token else [entries]
        if memory is None:
            memory = self.memory.new_empty(sum(a.size + 4 for a in arrays), dtype=torch.int32)
        table, *members = upload(arrays, memory.device, memory)
        return memory, LoRAMapping(self._layers, table, next(iter(members), None), len(entries))

    def _page_in(self, adapters: Sequence[int]) -> list[int]:
        """Gives each one's entry. The scheduler puts no more in a step than there are slots."""
        entries = {0: BASE}
        # Those that are here go first, so that none of them is evicted.
        for adapter in sorted(set(adapters) - {0}, key=self._resident.__contains__, reverse=True):
            packed = self._on_host[adapter]
            if adapter not in self._resident:
                free = set(range(self.count)).difference(self._resident.values())
                slot = min(free) if free else self._resident.popitem(last=False)[1]
                self.memory[slot * self._chunks :][: len(packed)].copy_(packed, non_blocking=True)
                self._resident[adapter] = slot
            self._resident.move_to_end(adapter)
            entries[adapter] = self._resident[adapter] * self._chunks * MOST_CHUNKS + len(packed)
        return [entries[adapter] for adapter in adapters]

    def _split(self, chunks: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each target's A and B, as in `LayerSlots`."""
        pieces = chunks.split_with_sizes(self._sizes, dim=1)
        return [
            (a.unflatten(1, (len(target.parts), CHUNK_RANK, -1)), b.unflatten(1, (CHUNK_RANK, -1)))
            for target, a, b in zip(self._targets, pieces[::2], pieces[1::2], strict=True)
        ]


def _chunks_for(rank: int) -> int:
    return -(-rank // CHUNK_RANK)


def _rows_of(part: Projection, outputs: int) -> range:
    """Its place among the layer's outputs."""
    [rows] = part.place or (slice(None),)
    assert isinstance(rows, slice)
    return range(outputs)[rows]


def _fill(a: Tensor, b: Tensor, part: Projection, factors: Factors) -> None:
    rows = _rows_of(part, b.shape[-1])
    first_output, first_input = (0, part.start) if part.dim else (part.start, 0)
    own_a = factors.a[:, first_input : first_input + a.shape[-1]].float()
    own_b = factors.b[first_output : first_output + len(rows)].T.float() * factors.scale
    for target, own in ((a, own_a), (b[..., rows.start : rows.stop], own_b)):
        target.copy_(F.pad(own, (0, 0, 0, len(a) * CHUNK_RANK - len(own))).view_as(target))
