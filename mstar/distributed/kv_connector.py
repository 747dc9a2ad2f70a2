"""Leaves values for other engines, and fetches theirs without holding up a step."""

import logging
from collections import Counter, deque
from concurrent.futures import Future, ThreadPoolExecutor
from time import perf_counter

import numpy as np

from mstar.distributed.kv_buffer import KVBuffer, fetch, unpack
from mstar.scheduler.dataflow import Dataflow
from mstar.scheduler.state import RequestState
from mstar.transport import messages as wire
from mstar.transport.arena import TransferError
from mstar.transport.mailbox import Mailbox
from mstar.transport.messages import CONDUCTOR, OUTSIDE
from mstar.transport.mooncake import Mooncake
from mstar.transport.tensors import TensorConverter

log = logging.getLogger(__name__)

_READERS_PER_PEER = 2
# A transfer's bytes, and the seconds that reading them took.
_Fetched = tuple[np.ndarray, float]


class KVConnector:
    """`ring_bytes` is 0 for a worker that only takes."""

    def __init__(
        self, link: Mooncake, ring_bytes: int, mailbox: Mailbox, converter: TensorConverter
    ) -> None:
        self._link = link
        self._mailbox = mailbox
        self._converter = converter
        self._ring = KVBuffer(link, ring_bytes, converter.to_host) if ring_bytes else None
        # Per peer, and only while it has reads, so that a frozen one holds up no other's.
        self._readers: dict[str, ThreadPoolExecutor] = {}
        self._reads: Counter[str] = Counter()
        self._wake = mailbox.waker()
        self._arrived: deque[tuple[RequestState, wire.Import, Future[_Fetched]]] = deque()

    def post(self, rank: int, message: wire.Message) -> None:
        """The mailbox's `post`, except that a value for `OUTSIDE` goes into the ring."""
        if rank == OUTSIDE:
            assert self._ring is not None
            assert isinstance(message, wire.Deliver)
            if not (descriptor := self._ring.put(message.data)):
                log.warning("A prompt's state is larger than handoff_mb, and is not handed on")
            rank, message = CONDUCTOR, wire.Deliver(message.request, message.value, descriptor)
        self._mailbox.post(rank, message)

    def start_import(self, request: RequestState, asked: wire.Import) -> None:
        def read() -> _Fetched:
            if request.cancelled:
                raise TransferError("the request has ended")
            began = perf_counter()
            return fetch(self._link, asked.descriptor), perf_counter() - began

        def announce(future: Future[_Fetched]) -> None:
            self._arrived.append((request, asked, future))
            self._wake()

        if (peer := asked.descriptor.peer) not in self._readers:
            self._readers[peer] = ThreadPoolExecutor(_READERS_PER_PEER, "mstar-kv-connector")
        self._reads[peer] += 1
        self._readers[peer].submit(read).add_done_callback(announce)

    def finish_imports(self, dataflow: Dataflow) -> None:
        while self._arrived:
            request, asked, future = self._arrived.popleft()
            self._reads -= Counter([peer := asked.descriptor.peer])
            if peer not in self._reads:
                self._readers.pop(peer).shutdown(wait=False)
            if request.cancelled:
                continue
            try:
                data, seconds = future.result()
                value, fault = unpack(asked.descriptor, data, self._converter.from_host), ""
            except (TransferError, MemoryError) as error:
                value, fault = None, str(error) or "the host has no room for it"
            else:
                rank, protocol = self._mailbox.rank, self._link.protocol
                moved = OUTSIDE, rank, True, protocol, 1, data.nbytes, seconds
                self.post(CONDUCTOR, wire.Transfer(request.id, asked.value, "", *moved))
            dataflow.resolve(request, asked.value, value)
            dataflow.resolve(request, asked.fault, fault)
