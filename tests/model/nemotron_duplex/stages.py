"""Runs one node in this process, a step at a time."""

import functools
from collections import Counter

import numpy as np
import torch

from mstar.graph import Attention, Checkpoint, StateSlots, Window
from mstar.kv_cache.pool import Span
from mstar.layers import Weights
from mstar.layers.attention import backends
from mstar.layers.storage import KVStorage, SlotStorage
from mstar.model.nemotron_duplex.model import DuplexSettings, NemotronDuplex
from mstar.scheduler.output import ScheduledRequest
from mstar.worker.cuda_graph.generic import GenericGraphs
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
        self._input_builder = InputBuilder(node, CPU, self._storages, paged, {})
        weights = Weights(checkpoint, CPU, dtype)
        with weights.as_default():
            self.module = node.build(weights)
            self.graphs = GenericGraphs(self.module, self._input_builder)
        self.captured = captured
        if captured:
            assert not self.graphs.record(dict.fromkeys(self.graphs.functions, (1, 4)))

    def batch(self, inputs, step=0, tokens=None):
        """`inputs` and `tokens` are by call. A "feed" among the inputs is one item."""
        rows = []
        for call, given in inputs.items():
            spans, page = [], np.int32(PLACES[call]).tobytes()
            for name, storage in self._storages.items():
                is_cache, past = isinstance(storage, KVStorage), self._lengths[call, name]
                length = (tokens[call] if tokens else 1) * is_cache
                spans.append(Span(name, page, past, length, past))
                self._lengths[call, name] += length or 1
            window = Window([given["feed"]], 1, False) if "feed" in given else None
            rows.append(ScheduledRequest(0, -1, step, spans, None, True, window))
        batch = self._input_builder.build(rows, list(inputs.values()), [7] * len(rows), True)
        batch._find_graph = functools.partial(self.graphs.find, rows, True)
        return batch

    def run(self, forward, feeds, **inputs):
        """All calls advance together until their feeds run out. Gives each one's stacked rows."""
        results = {call: [] for call in feeds}
        for step in range(max(map(len, feeds.values()))):
            rows = {
                c: inputs | {"feed": feed[step]} for c, feed in feeds.items() if step < len(feed)
            }
            output = forward(self.batch(rows, step))
            for call, row in zip(rows, getattr(output, "codes", output), strict=True):
                results[call].append(row)
        return {call: torch.stack(rows) for call, rows in results.items()}
