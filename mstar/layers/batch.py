"""What a node's forward receives, what it may return, and which parts of it are captured."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from mstar.layers.attention.base import PagedAttention, RaggedAttention
from mstar.layers.piecewise import is_capturing, run_split_op
from mstar.layers.recurrence import Recurrence
from mstar.layers.staging import to_device
from mstar.layers.storage import Storage

# The places of placeholder tokens in a step, and their embeddings.
Spliced = tuple[Tensor, Tensor]
Outputs = Tensor | tuple[Tensor, ...] | None
T = TypeVar("T", bound=Outputs)


@dataclass(frozen=True, eq=False)
class Capture:
    """A function to run as CUDA graphs. A module lists these in `captures()`; see `Batch.replay`.

    It must not wait for the device, nor let one row affect another. Of its batch it may use only
    attention and slots.
    """

    function: Callable[..., Outputs]
    # One valid row of each input. It gives the shapes and types, and pads steps up to a bucket.
    example: tuple[Tensor, ...]
    # The caches and slots that it uses.
    state: tuple[str, ...] = ()
    # How many tokens each row of the inputs adds to a cache.
    tokens: int = 1
    # The inputs' first dimension is not rows but their tokens, any number to a row.
    packed: bool = False
    # Its buckets, in place of the engine's. A larger call runs eagerly.
    sizes: tuple[int, ...] = ()


@dataclass
class Step:
    """A forward's result when a sequence with one value per row is not enough."""

    # Each row's result, which a loop also carries into its next step.
    values: Sequence[Any] | Tensor | None
    # What each row adds to its stream instead of its value. None in a row adds nothing.
    items: Sequence[Any] | Tensor | None = None
    # A bool per row, on the device, that ends the row's loop.
    done: Tensor | None = None
    # Integers [rows, count], in place of `items`. They leave the device in one copy, and each row
    # adds its own to the stream as a list. Like a stop token, those of a row that is done are not.
    codes: Tensor | None = None


@dataclass(kw_only=True)
class Batch:
    """One step's rows. `batch[name]` lists an input over the rows, with None where it is absent.

    Besides a call's own inputs there are "carry" in a loop and "feed", a `Window`, in a map or a
    fed loop. Arrays arrive as tensors on the node's device.
    """

    device: torch.device
    # Per row, how many steps its loop has taken.
    steps: list[int]
    # Per row, how many sequences the call named.
    sequence_counts: list[int]
    # Per row, a key for its random numbers, fixed by the request's seed, the node and the call.
    seeds: list[int]
    # In a token walk, the rows' new tokens, packed.
    tokens: Tensor = field(init=False)

    _inputs: list[Mapping[str, Any]]
    _plan: Callable[[], Mapping[str, PagedAttention]]
    # None until attention is planned, which a replay does in its own way.
    _paged: Mapping[str, PagedAttention] | None
    _ragged: Mapping[str, RaggedAttention]
    _slots: Mapping[str, tuple[Storage, Tensor]]
    _recurrences: Mapping[str, Recurrence] = field(default_factory=dict)
    _find_graph: Callable[..., Callable[[], Any] | None] | None = None
    _read_cache: Callable[[str, int], tuple[Tensor, Tensor]] = field(init=False)
    _write_cache: Callable[[str, Tensor], None] = field(init=False)
    _spliced: Spliced | None = None
    _noises: int = 0

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, name: str) -> list[Any]:
        return [inputs.get(name) for inputs in self._inputs]

    def stack(self, name: str) -> Tensor:
        return torch.stack(self[name])

    def splice(self, embeddings: Tensor) -> Tensor:
        """`embeddings`, with those of placeholder tokens replaced by what their calls supplied."""
        if self._spliced or is_capturing():
            return run_split_op(self._overwrite, embeddings)
        return embeddings

    def _overwrite(self, embeddings: Tensor, out: Tensor) -> None:
        out.copy_(embeddings)
        if self._spliced:
            places, supplied = self._spliced
            out[places] = supplied.to(out.dtype)

    def attention(self, name: str) -> PagedAttention:
        if self._paged is None:
            self._paged = self._plan()
        return self._paged[name]

    def recurrence(self, name: str) -> Recurrence:
        """A token walk's `RecurrentState`. If the forward then raises, all its rows fail."""
        if self._paged is None:
            self._paged = self._plan()
        return self._recurrences[name]

    def replay(self, function: Callable[..., T], *inputs: Tensor) -> T:
        """`function(batch, *inputs)`, through its CUDA graph if a `Capture` fits the call.

        Inputs and outputs have the rows first. Inputs that are on the host are moved.
        """
        if len({len(tensor) for tensor in inputs}) != 1:
            raise ValueError("a replay needs inputs, all with the same first dimension")
        if self._find_graph and (replay := self._find_graph(self, function, inputs)):
            self._paged = None
            return replay()
        return function(self, *(to_device(x, self.device) if x.is_cpu else x for x in inputs))

    def ragged(self, name: str, lengths: list[int]) -> RaggedAttention:
        """Cacheless attention, planned for packed segments of these lengths."""
        self._ragged[name].plan(lengths)
        return self._ragged[name]

    def read_cache(self, name: str, width: int) -> tuple[Tensor, Tensor]:
        """A copy of each row's cache, and how many tokens it holds. For tensor walks.

        The copy is [rows, layers, keys and values, width, heads, head_dim]. Beyond a row's length
        it repeats the last token.
        """
        return self._read_cache(name, width)

    def write_cache(self, name: str, cached: Tensor) -> None:
        """Store a tensor walk's new tokens: [layers, keys and values, tokens, heads, head_dim]."""
        self._write_cache(name, cached)

    def slots(self, name: str) -> tuple[Tensor, Tensor]:
        """The whole pool and each row's int32 index in it, for state too large to copy each step.

        Padding rows share one slot. A forward that raises must not have changed the pool.
        """
        storage, slots = self._slots[name]
        return storage.tensor, slots

    def read_slots(self, name: str) -> Tensor:
        storage, slots = self._slots[name]
        return storage.tensor.index_select(0, slots)

    def write_slots(self, name: str, state: Tensor) -> None:
        """Call this last: when a forward raises, each of its rows runs again alone."""
        storage, slots = self._slots[name]
        storage.tensor[slots] = state.to(storage.tensor)

    def noise(self, *shape: int) -> Tensor:
        """Standard normal float32 [rows, *shape], fixed by each row's request, node and step."""
        self._noises += 1
        generator = torch.Generator()
        rows = [
            torch.randn(shape, generator=generator.manual_seed(hash((seed, step, self._noises))))
            for seed, step in zip(self.seeds, self.steps, strict=True)
        ]
        return to_device(torch.stack(rows), self.device)
