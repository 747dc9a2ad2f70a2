"""Leaves values for other engines, and fetches theirs without holding up a step."""

import logging
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from time import perf_counter

import numpy as np

from mstar.transport import messages as wire
from mstar.transport.arena import TransferError
from mstar.transport.mailbox import Mailbox
from mstar.transport.messages import CONDUCTOR, OUTSIDE
from mstar.transport.mooncake import Mooncake
from mstar.transport.parcels import Ring, fetch, unpack
from mstar.worker.bridge import Bridge
from mstar.worker.dataflow import Dataflow
from mstar.worker.state import RequestState

log = logging.getLogger(__name__)

_READERS = 4
# A parcel's bytes, and the seconds that reading them took.
_Fetched = tuple[np.ndarray, float]


class Courier:
    """`ring_bytes` is 0 for a worker that only takes."""

    def __init__(self, link: Mooncake, ring_bytes: int, mailbox: Mailbox, bridge: Bridge) -> None:
        self._link = link
        self._mailbox = mailbox
        self._bridge = bridge
        self._ring = Ring(link, ring_bytes, bridge.to_host) if ring_bytes else None
        self._readers = ThreadPoolExecutor(_READERS, "mstar-courier")
        self._wake = mailbox.waker()
        self._arrived: deque[tuple[RequestState, wire.Import, Future[_Fetched]]] = deque()

    def post(self, rank: int, message: wire.Message) -> None:
        """The mailbox's `post`, except that a value for `OUTSIDE` goes into the ring."""
        if rank == OUTSIDE:
            assert self._ring is not None
            assert isinstance(message, wire.Deliver)
            if not (parcel := self._ring.put(message.data)):
                log.warning("A prompt's state is larger than handoff_mb, and is not handed on")
            rank, message = CONDUCTOR, wire.Deliver(message.request, message.value, parcel)
        self._mailbox.post(rank, message)

    def start_import(self, request: RequestState, asked: wire.Import) -> None:
        def read() -> _Fetched:
            if request.cancelled:
                raise TransferError("the request has ended")
            began = perf_counter()
            return fetch(self._link, asked.parcel), perf_counter() - began

        def announce(future: Future[_Fetched]) -> None:
            self._arrived.append((request, asked, future))
            self._wake()

        self._readers.submit(read).add_done_callback(announce)

    def finish_imports(self, dataflow: Dataflow) -> None:
        while self._arrived:
            request, asked, future = self._arrived.popleft()
            if request.cancelled:
                continue
            try:
                data, seconds = future.result()
                value, fault = unpack(asked.parcel, data, self._bridge.from_host), ""
            except (TransferError, MemoryError) as error:
                value, fault = None, str(error) or "the host has no room for it"
            else:
                moved = self._link.protocol, 1, data.nbytes, seconds
                ends = OUTSIDE, self._mailbox.rank, True
                self.post(CONDUCTOR, wire.Transfer(request.id, asked.value, "", *ends, *moved))
            dataflow.resolve(request, asked.value, value)
            dataflow.resolve(request, asked.fault, fault)
