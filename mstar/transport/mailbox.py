"""One process's end of the message fabric."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import zmq

from mstar.errors import StartupError
from mstar.transport.codec import Codec, Frame
from mstar.transport.messages import Message, PeersLost, Transfer
from mstar.transport.transfer_timer import TransferTimer


class Mailbox:
    """Collects outgoing messages and sends one frame per peer at each `flush`. Never blocks."""

    def __init__(self, folder: Path, rank: int, codec: Codec) -> None:
        self._folder = folder
        self.rank = rank
        self._codec = codec
        self._context = zmq.Context()
        self._context.setsockopt(zmq.SNDHWM, 0)
        self._context.setsockopt(zmq.RCVHWM, 0)
        self._inbox = self._context.socket(zmq.PULL)
        try:
            self._inbox.bind(self._address(rank))
        except zmq.ZMQError as error:
            raise StartupError(f"cannot make a socket: {error}") from None
        self._peers: dict[int, zmq.Socket[bytes]] = {}
        self._outgoing: defaultdict[int, list[Message]] = defaultdict(list)
        self._timer: TransferTimer | None = None
        self._frames_sent: Counter[int] = Counter()
        self.frames_received: Counter[int] = Counter()

    @property
    def arena_bytes(self) -> int:
        return self._codec.offered_bytes

    def time_transfers(self, report: Callable[[Transfer], None], sends: bool) -> None:
        """Report the tensors that are read from now on, and with `sends` those sent as well."""
        self._timer = TransferTimer(self.rank, report, sends)
        self._codec.use_timer(self._timer)

    def post(self, rank: int, message: Message) -> None:
        self._outgoing[rank].append(message)

    def forget(self, lost: PeersLost) -> None:
        """Drop all that is on its way to or from dead peers. Their successors start afresh."""
        self._codec.forget(lost)
        for rank in lost.ranks:
            if socket := self._peers.pop(rank, None):
                socket.close(linger=0)
            self._outgoing.pop(rank, None)
            del self._frames_sent[rank], self.frames_received[rank]

    def last_frames(self) -> dict[int, int]:
        """Per peer, the number of the last frame that holds anything posted so far."""
        return dict(self._frames_sent + Counter(self._outgoing.keys()))

    def flush(self) -> list[tuple[Message, Exception]]:
        """Send what was posted. Returns the messages whose contents cannot be encoded."""
        refused: list[tuple[Message, Exception]] = []
        for rank in self._outgoing.keys() | self._codec.pulled.keys():
            messages = self._outgoing.pop(rank, [])
            pulled = list(self._codec.pulled.pop(rank, ()))
            try:
                self._send(rank, Frame(self.rank, messages, pulled))
            except (TypeError, ValueError, OverflowError):
                # One by one, so that only those at fault are left out.
                for message in messages:
                    try:
                        self._send(rank, Frame(self.rank, [message], []))
                    except (TypeError, ValueError, OverflowError) as error:
                        refused.append((message, error))
                self._send(rank, Frame(self.rank, [], pulled))
        return refused

    def receive(self) -> Iterator[tuple[int, Message]]:
        """The messages that have arrived, each with its sender."""
        while self._inbox.get(zmq.EVENTS) == zmq.POLLIN:
            if self._codec.is_stale(data := self._inbox.recv()):
                continue
            frame = self._codec.decode(data)
            if self._timer and self._timer.timed:
                self._timer.report(frame.messages, frame.sender, by_reader=True)
            for message in frame.messages:
                yield frame.sender, message
            self.frames_received[frame.sender] += 1

    def wait(self) -> None:
        """Block until a frame arrives."""
        self._inbox.poll()

    def waker(self) -> Callable[[], None]:
        """A function by which any thread can end a `wait`."""
        socket, lock = self._context.socket(zmq.PUSH), threading.Lock()
        socket.connect(self._address(self.rank))
        empty = self._codec.encode(Frame(self.rank, [], []), self.rank)

        def wake() -> None:
            with lock:
                socket.send(empty)

        return wake

    def fileno(self) -> int:
        """An edge-triggered descriptor: exhaust `receive` whenever it turns readable."""
        return self._inbox.fileno()

    def close(self, linger_ms: int = 0) -> None:
        self._context.destroy(linger_ms)
        self._codec.close()

    def _address(self, rank: int) -> str:
        return f"ipc://{self._folder}/{rank}"

    def _send(self, rank: int, frame: Frame) -> None:
        if rank not in self._peers:
            self._peers[rank] = self._context.socket(zmq.PUSH)
            self._peers[rank].connect(self._address(rank))
        self._peers[rank].send(self._codec.encode(frame, rank))
        self._frames_sent[rank] += 1
        if self._timer and self._timer.timed:
            self._timer.report(frame.messages, rank, by_reader=False)
