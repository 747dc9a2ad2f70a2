"""Runs one node in this process, a step at a time."""

from collections import Counter

import numpy as np
import torch

from mstar.graph import Attention, Checkpoint, FrameNode, StateSlots, Window
from mstar.kv_cache.pool import Span
from mstar.layers import Weights
from mstar.layers.attention import backends
from mstar.layers.storage import KVStorage, SlotStorage
from mstar.model.nemotron_duplex.model import DuplexSettings, NemotronDuplex
from mstar.scheduler.output import NewRequestData, ScheduledRequest
from mstar.worker.runner.autoregressive import AutoregressiveRunner
from mstar.worker.runner.generic import GenericRunner
from mstar.worker.runner.input_builder import InputBuilder
from tests.model.nemotron_duplex.checkpoints import CALLS

CPU = torch.device("cpu")
# Each call has one page, and one slot of each kind.
PLACES = {call: place for place, call in enumerate(CALLS, 1)}


class Stage:
    def __init__(self, folder, name, dtype=torch.float32, captured=False):
        checkpoint = Checkpoint(folder)
        node = NemotronDuplex(checkpoint, DuplexSettings()).nodes[name]
        self._storages, paged, self._lengths = {}, {}, Counter()
        for resource in node.resources:
            if isinstance(resource, Attention):
                storage = KVStorage(resource.cache, len(CALLS), 256, CPU, dtype)
                paged[resource.name] = backends.DensePagedAttention(storage, resource.heads)
                self._storages[resource.cache.name] = storage
            elif isinstance(resource, StateSlots):
                self._storages[resource.name] = SlotStorage(resource, len(CALLS), CPU)
        input_builder, weights = (
            InputBuilder(node, CPU, self._storages, paged, {}),
            Weights(checkpoint, CPU, dtype),
        )
        with weights.as_default():
            self.module = node.build(weights)
            self._generic = GenericRunner(self.module, input_builder)
        if isinstance(node, FrameNode):
            self.runner = AutoregressiveRunner(node, self.module, input_builder, len(CALLS) + 1)
            if captured:
                self.runner.capture([1, 4], [256])
        elif captured:
            graphs = self._generic.graphs
            assert not graphs.record(dict.fromkeys(graphs.functions, (1, 4)))
        self.captured = captured

    def _row(self, call, step, length):
        spans, page = [], np.int32(PLACES[call]).tobytes()
        for name, storage in self._storages.items():
            past, added = self._lengths[call, name], length * isinstance(storage, KVStorage)
            spans.append(Span(name, page, past, added, past))
            self._lengths[call, name] += added or 1
        return ScheduledRequest(PLACES[call], -1, step, spans, None, True)

    def prefill(self, prompts):
        rows = [self._row(call, 0, len(frames)) for call, frames in prompts.items()]
        for row, frames in zip(rows, prompts.values(), strict=True):
            row.tokens, row.start = frames, NewRequestData(7, {}, frames, [], None, [], False)
        self.runner.launch(rows, True)()

    def run(self, walk, feeds, first=None, sampling=None):
        """All calls advance together until their feeds run out. Gives each one's stacked rows.

        With no `walk`, it is a frame loop from the codes `first`.
        """
        results = {call: [] for call in feeds}
        for step in range(max(map(len, feeds.values()))):
            rows = {call: self._row(call, step, 1) for call in feeds if step < len(feeds[call])}
            for call, row in rows.items():
                row.window = Window([item := feeds[call][step]], 1, False)
                row.slot, row.condition = PLACES[call], item if isinstance(item, int) else -1
                row.start = None if step else NewRequestData(7, {}, [first], [], sampling, [], True)
            arguments = list(rows.values()), True
            collect = (
                self._generic.launch(walk, *arguments) if walk else self.runner.launch(*arguments)
            )
            for call, result in zip(rows, collect(), strict=True):
                results[call].append(torch.as_tensor(result.item))
        return {call: torch.stack(rows) for call, rows in results.items()}
