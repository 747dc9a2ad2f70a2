"""Names the nodes at the two ends of a transfer, of which a worker knows only an id."""

from collections.abc import Callable, Iterable

from mstar.transport import messages as wire
from mstar.transport.messages import CONDUCTOR

# Where inputs come from and outputs go, in place of a node's name.
FRONTEND = "api_server"


class TransferLabels:
    """One request's values and streams. `holder` gives the node that has a cache on a rank."""

    def __init__(self, holder: Callable[[str, int], str]) -> None:
        self._holder = holder
        self._producers: dict[int, str] = {}
        # Per id and rank: the first node there that reads it, and its name for that input.
        self._readers: dict[tuple[int, int], tuple[str, str]] = {}

    def note(self, rank: int, operations: Iterable[wire.Operation]) -> None:
        for operation in operations:
            match operation:
                case wire.Call():
                    self._note_call(rank, operation)
                case wire.Import(value, _, _, source, node):
                    self._producers[value], self._readers[value, rank] = source, (node, "handoff")
                case wire.MoveOut(_, resource, value):
                    self._producers[value] = self._holder(resource, rank)
                case wire.MoveIn(_, resource, value):
                    self._readers[value, rank] = self._holder(resource, rank), resource

    def describe(self, transfer: wire.Transfer) -> tuple[str, str, str]:
        """The node that made the tensors, the node that reads them, and what they are called."""
        producer = self._producers.get(transfer.edge, FRONTEND)
        if transfer.name:
            return FRONTEND, producer, transfer.name
        unknown = (FRONTEND, "output") if transfer.reader == CONDUCTOR else ("unread", "unread")
        return producer, *self._readers.get((transfer.edge, transfer.reader), unknown)

    def _note_call(self, rank: int, call: wire.Call) -> None:
        self._producers[call.result] = call.node
        if call.emit is not None:
            self._producers[call.emit] = call.node
        feed = {"feed": call.loop.feed.stream} if call.loop and call.loop.feed else {}
        for name, ids in (call.refs | feed).items():
            for edge in ids if isinstance(ids, list) else [ids]:
                self._readers.setdefault((edge, rank), (call.node, name.strip("_")))
