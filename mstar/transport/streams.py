"""The two ends of a stream, as the conductor and the workers both keep them."""

from collections.abc import Callable, Iterator

from mstar.transport.messages import Items


class StreamSender:
    """Sends a producer's items to the readers' ranks, and holds them until those are known."""

    def __init__(self, send: Callable[[int, Items], None]) -> None:
        self._send = send
        self._ranks: list[int] | None = None
        self._backlog: list[Items] = []

    def put(self, items: Items) -> None:
        if self._ranks is None:
            self._backlog.append(items)
        else:
            for rank in self._ranks:
                self._send(rank, items)

    def route(self, ranks: list[int]) -> None:
        self._ranks = ranks
        backlog, self._backlog = self._backlog, []
        for items in backlog:
            self.put(items)


class StreamReceiver:
    """Puts items back in order, since a stream's producers may be on different workers."""

    def __init__(self) -> None:
        self._next_index = 0
        self._early: dict[int, Items] = {}
        self.ended = False

    def accept(self, arrived: Items) -> Iterator[Items]:
        """What can be read now. Anything after the stream's end is dropped."""
        self._early[arrived.index] = arrived
        while not self.ended and (items := self._early.pop(self._next_index, None)):
            self._next_index += len(items.items)
            self.ended = items.end is not None
            yield items
