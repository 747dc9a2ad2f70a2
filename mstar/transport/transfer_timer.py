"""Finds which message, and so which graph edge, each tensor of a frame belongs to."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from msgspec import Struct, structs

from mstar.transport import messages as wire

# The request of a step that a leader sends its followers, since it holds rows of many.
NO_REQUEST = -1


class TimedTensor(NamedTuple):
    # Held, so that no other object takes its id.
    tensor: Any
    transport: str
    seconds: float


class TransferTimer:
    """The codec records each tensor that it reads or offers, and the mailbox calls `report`."""

    def __init__(self, rank: int, report: Callable[[wire.Transfer], None], sends: bool) -> None:
        self._rank = rank
        self._report = report
        self.counts_sends = sends
        self.timed: dict[int, TimedTensor] = {}

    def record(self, tensor: Any, transport: str, seconds: float) -> None:
        self.timed[id(tensor)] = TimedTensor(tensor, transport, seconds)

    def report(self, messages: Iterable[wire.Message], peer: int, by_reader: bool) -> None:
        sender, reader = (peer, self._rank) if by_reader else (self._rank, peer)
        for message in messages:
            for request, edge, name, data in _payloads(message):
                by_transport: defaultdict[str, list[TimedTensor]] = defaultdict(list)
                for entry in self._timed_in(data):
                    by_transport[entry.transport].append(entry)
                for transport, found in by_transport.items():
                    size = sum(entry.tensor.nbytes for entry in found)
                    seconds = sum(entry.seconds for entry in found)
                    moved = by_reader, transport, len(found), size, seconds
                    self._report(wire.Transfer(request, edge, name, sender, reader, *moved))
        self.timed.clear()

    def _timed_in(self, data: Any) -> Iterator[TimedTensor]:
        if entry := self.timed.get(id(data)):
            yield entry
        elif isinstance(data, dict):
            yield from self._timed_in(list(data.values()))
        elif isinstance(data, Struct):
            yield from self._timed_in(structs.astuple(data))
        elif isinstance(data, list | tuple):
            for part in data:
                if not isinstance(part, int | float | str):
                    yield from self._timed_in(part)


def _payloads(message: wire.Message) -> Iterator[tuple[int, int, str, Any]]:
    """For each part that may hold tensors: `Transfer`'s request, edge and name, and the part."""
    match message:
        case wire.Items():
            yield message.request, message.stream, "", message.items
        case wire.Deliver():
            yield message.request, message.value, "", message.data
        case wire.Submit():
            for call in message.operations:
                if isinstance(call, wire.Call):
                    for name, data in call.inputs.items():
                        yield message.request, call.result, name.strip("_"), data
        case wire.ExecuteStep() if isinstance(message.scheduled, dict):
            yield NO_REQUEST, 0, message.scheduled["node"], message.scheduled
