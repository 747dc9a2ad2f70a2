"""Runs the steps of a node's tensor walks."""

import functools

import numpy as np
from torch import Tensor, nn

from mstar.layers.attention.metadata import AttentionMetadata
from mstar.layers.batch import Step
from mstar.layers.module import NodeModule, with_base
from mstar.layers.staging import to_host, upload
from mstar.layers.storage import KVStorage
from mstar.sampling.base import Collect
from mstar.scheduler.output import NewRequestData, RowOutput, ScheduledRequest
from mstar.worker.cuda_graph.generic import GenericGraphs
from mstar.worker.runner.adapters import NO_ADAPTERS, StepAdapters
from mstar.worker.runner.input_builder import InputBuilder, spans_by_resource


class GenericRunner:
    def __init__(
        self, module: nn.Module, input_builder: InputBuilder, adapters: StepAdapters = NO_ADAPTERS
    ) -> None:
        self._module, self._adapters = module, adapters
        self._input_builder = input_builder
        self._tasks: dict[int, NewRequestData] = {}
        self.graphs = GenericGraphs(with_base(module, NodeModule), input_builder, adapters)

    @property
    def captured_steps(self) -> int:
        return self.graphs.replays

    def forget(self, task: int) -> None:
        self._tasks.pop(task, None)

    def launch(self, forward: str, rows: list[ScheduledRequest], causal: bool) -> Collect:
        self._tasks.update((row.task, row.start) for row in rows if row.start)
        tasks = [self._tasks[row.task] for row in rows]
        batch = self._input_builder.build(
            rows, [task.inputs for task in tasks], [task.seed for task in tasks], causal
        )
        batch._find_graph = functools.partial(self.graphs.find, rows, causal)
        batch._read_cache = functools.partial(self._read_cache, rows)
        batch._write_cache = functools.partial(self._write_cache, rows)
        with self._adapters.of_walk(rows, method := getattr(self._module, forward)):
            returned = method(batch)
        step = returned if isinstance(returned, Step) else Step(returned)
        values = [None] * len(rows) if step.values is None else list(step.values)
        items = values if step.items is None else list(step.items)
        done = None if step.done is None else to_host(step.done.reshape(len(rows)))
        codes = None if step.codes is None else to_host(step.codes)
        if not len(rows) == len(values) == len(items if codes is None else codes):
            raise ValueError(f"{forward}() must return one value for each of its {len(rows)} rows")
        for task, value in zip(tasks, values, strict=True):
            if "carry" in task.inputs and task.is_loop:
                task.inputs["carry"] = value

        def collect() -> list[RowOutput]:
            ended = [False] * len(rows) if done is None else done.tolist()
            if codes is None:
                return list(map(RowOutput, values, items, ended))
            lists = [None if end else row for row, end in zip(codes.tolist(), ended, strict=True)]
            return list(map(RowOutput, values, lists, ended))

        return collect

    def _locate(
        self, rows: list[ScheduledRequest], name: str
    ) -> tuple[KVStorage, AttentionMetadata]:
        storage, spans = self._input_builder._storages[name], spans_by_resource(rows)[name]
        assert isinstance(storage, KVStorage)
        new = [span.length for span in spans]
        return storage, AttentionMetadata(
            spans, new, storage.page_size, storage.cache.position_axes
        )

    def _write_cache(self, rows: list[ScheduledRequest], name: str, cached: Tensor) -> None:
        storage, metadata = self._locate(rows, name)
        [slots] = upload([metadata.write_slots], self._input_builder.device)
        storage.tensor.flatten(2, 3).index_copy_(2, slots.long(), cached)

    def _read_cache(
        self, rows: list[ScheduledRequest], name: str, width: int
    ) -> tuple[Tensor, Tensor]:
        storage, metadata = self._locate(rows, name)
        lengths = metadata.kv_lengths - metadata.query_lengths
        if not 0 < lengths.min() <= lengths.max() <= width:
            raise ValueError(f"read_cache needs from 1 to {width} tokens of {name!r} in each row")
        tokens = np.minimum(np.arange(width), lengths[:, None] - 1)
        slots = metadata.slots_of(np.arange(len(lengths))[:, None], tokens)
        layers, _, pages, page_size, *head = storage.tensor.shape
        # Each layer's keys and its values are one plane of slots.
        planes = np.arange(2 * layers)
        slots_there, planes_there, lengths_there = upload(
            [slots, planes, lengths], self._input_builder.device
        )
        places = slots_there[:, None] + planes_there[:, None].long() * (pages * page_size)
        copy = storage.tensor.view(-1, head[0] * head[1]).index_select(0, places.view(-1))
        return copy.view(len(lengths), layers, 2, width, *head), lengths_there
