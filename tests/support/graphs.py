"""A stand-in for CUDA graphs on a CPU.

Like a real graph, it replays operations on the tensors that it saw when recording, and runs none of
the Python around them. An operation that would make a GPU wait raises, and recording changes no
tensor that existed before it.
"""

import contextlib
import contextvars
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from mstar.layers.attention import backends
from mstar.layers.attention.base import GraphMode
from mstar.layers.attention.dense import DensePagedAttention
from mstar.layers.lora import method as lora
from mstar.sampling import frames, sampler, tokens
from mstar.worker.cuda_graph import capture

aten = torch.ops.aten
# The last is torch.tensor(), which copies from the host.
_SYNCS = {aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.nonzero, aten.masked_select}
_SYNCS |= {aten.equal, aten.lift_fresh}


class Graph(TorchDispatchMode):
    recording = None

    def __init__(self):
        super().__init__()
        self._steps, self._overwritten = [], []

    def capture_begin(self, pool):
        assert Graph.recording is None, "the capture before this one was left open"
        Graph.recording = self.__enter__()

    def capture_end(self):
        Graph.recording = None
        self.__exit__(None, None, None)
        for tensor, before in reversed(self._overwritten):
            tensor.copy_(before)
        self._overwritten.clear()

    def replay(self):
        for function, args, kwargs, recorded in self._steps:
            for old, new in zip(recorded, tree_leaves(function(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)

    def run(self, function, args, kwargs):
        result = function(*args, **kwargs)
        self._steps.append((function, args, kwargs, tree_leaves(result)))
        return result

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket in _SYNCS:
            raise RuntimeError(f"{function} waits for the device")
        if function._schema.is_mutable:
            self._overwritten.append((args[0], args[0].clone()))
        return self.run(function, args, kwargs or {})


@contextlib.contextmanager
def _capturing(graph, pool):
    graph.capture_begin(pool)
    try:
        yield
    finally:
        graph.capture_end()


def _as_one_kernel(function):
    """For host code that has a kernel in its place on a GPU."""

    def run(*args):
        if Graph.recording is None:
            return function(*args)
        with _disable_current_modes():
            return Graph.recording.run(function, args, {})

    return run


class CapturableAttention(DensePagedAttention):
    """As with FlashInfer, a step of one token per row needs no gap in its graph."""

    capturable = True

    def _plan(self, layout, causal, replay):
        self._whole = replay.whole
        if replay.whole:
            assert (layout.query_lengths == 1).all()
            self._rows, replay = (
                len(layout.kv_lengths),
                GraphMode(padded_tokens=len(layout.kv_lengths)),
            )
        super()._plan(layout, causal, replay)

    def read(self, layer, q):
        read = super().read
        if not self._whole:
            return read(layer, q)

        def kernel(q):
            assert (self._whole, self._rows) == (True, len(q)), "the plan is for another graph"
            return contextvars.Context().run(read, layer, q)

        return _as_one_kernel(kernel)(q)


def stand_in_for_cuda_graphs(replace=setattr, attention=CapturableAttention):
    """`replace` is `monkeypatch.setattr` in a test, and the default in a worker."""
    stand_ins = {
        "CUDAGraph": Graph,
        "graph": _capturing,
        "stream": lambda stream: contextlib.nullcontext(),
        "Stream": mock.Mock,
        "current_stream": mock.Mock,
    }
    for name in ("graph_pool_handle", "get_sync_debug_mode", "set_sync_debug_mode"):
        stand_ins[name] = lambda *_: 0
    for name in ("reset_peak_memory_stats", "memory_allocated", "max_memory_allocated"):
        stand_ins[name] = lambda *_: 0
    for name, stand_in in stand_ins.items():
        replace(torch.cuda, name, stand_in)
    # On a GPU this is a copy, which the next replay leaves alone.
    for module in (frames, tokens):
        replace(module, "to_host", torch.clone)
    replace(backends, "DensePagedAttention", attention)
    replace(capture, "has_graphs", lambda device: True)
    replace(capture, "room_on_gpu", lambda *_: 64 << 30)
    replace(lora, "add_on_host", _as_one_kernel(lora.add_on_host))
    replace(sampler, "sample_on_host", _as_one_kernel(sampler.sample_on_host))
