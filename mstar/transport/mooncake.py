"""TCP and RDMA on Mooncake's transfer engine, which reports failures as return codes."""

import fcntl
import logging
import mmap
import os
import socket
import struct
import time
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from packaging.version import Version

from mstar.errors import StartupError
from mstar.transport.arena import Arena, TransferError
from mstar.transport.settings import Transport

log = logging.getLogger(__name__)

# RDMA pins all that is registered, so these are smaller than the shared arena.
_ARENA_BYTES = 1 << 30
_LANDING_BYTES = 16 << 20
_READ_SECONDS = 30
_POLL_SECONDS = 50e-6
_DONE, _FAILED = 1, -1
_SIOCGIFADDR = 0x8915
_DISTRIBUTIONS = ("mooncake-transfer-engine", "mooncake-transfer-engine-non-cuda")
_FIRST_SAFE_VERSION = Version("0.3.12.post1")
USE_ANOTHER = "pass --tensor-comm-protocol SHM, or TCP"


class Mooncake:
    """One worker's engine. Peers read its arena, and its own reads pass through landing buffers.

    Only such whole mappings are registered, so ranges never overlap and no peer can reach the rest.
    """

    def __init__(
        self, transport: Transport, worker_index: int, peers_restart: bool = False
    ) -> None:
        if peers_restart:
            # Else a peer that is back on its old port is sought at its old data port for good.
            os.environ["MC_DISABLE_METACACHE"] = "1"
        self.protocol = transport.protocol
        host = address_of(transport.tcp_device) if transport.tcp_device else "127.0.0.1"
        self._engine = _start_engine(transport, host, transport.ports(worker_index))
        self.name = f"{host}:{self._engine.get_rpc_port()}"
        self._registered: list[mmap.mmap] = []
        try:
            memory, self.base = self.register(_ARENA_BYTES)
            self._landings = [self.register(_LANDING_BYTES)]
        except TransferError as error:
            raise StartupError(f"{error}; raise 'ulimit -l', or {USE_ANOTHER}") from None
        # A card goes on reading the pages that were registered, so none may be given back.
        self.arena = Arena(memory, shrinks=False)

    def read(self, peer: str, address: int, target: np.ndarray) -> None:
        """Fill the bytes of `target` from the peer, in any thread. Raises `TransferError`."""
        for start in range(0, target.nbytes, _LANDING_BYTES):
            piece = target[start : start + _LANDING_BYTES]
            try:
                memory, landing = self._landings.pop()
            except IndexError:
                memory, landing = self.register(_LANDING_BYTES)
            batch = self._engine.batch_transfer_async_read(
                peer, [landing], [address + start], [piece.nbytes]
            )
            status = self._outcome(batch) if batch else _FAILED
            if status == _DONE:
                piece[:] = np.frombuffer(memory, np.uint8, piece.nbytes)
            # Nothing cancels a read, so one that only timed out may yet write there.
            if status in (_DONE, _FAILED):
                self._landings.append((memory, landing))
            if status != _DONE:
                fault = "'s read failed from" if batch else " cannot reach"
                raise TransferError(f"Mooncake{fault} {peer}")

    def _outcome(self, batch: int) -> int:
        """Polls, since Mooncake's blocking calls spin on a core that its own threads need."""
        deadline = time.monotonic() + _READ_SECONDS
        # The handle is freed as soon as it reports an outcome.
        while not (status := self._engine.transfer_check_status(batch)):
            if time.monotonic() > deadline:
                break
            time.sleep(_POLL_SECONDS)
        return status

    def register(self, size: int) -> tuple[mmap.mmap, int]:
        """New memory that peers can read, and its address."""
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        address = np.frombuffer(memory, np.uint8).ctypes.data
        if code := self._engine.register_memory(address, size):
            raise TransferError(f"Mooncake cannot register {size >> 20} MiB (code {code})")
        self._registered.append(memory)
        return memory, address


def address_of(device: str) -> str:
    """The IPv4 address of a network interface."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", os.fsencode(device)))
        except OSError:
            known = ", ".join(name for _, name in socket.if_nameindex())
            raise StartupError(
                f"--tcp-transfer-device: {device!r} is no interface with an IPv4 address; "
                f"this machine has {known}"
            ) from None
    return socket.inet_ntoa(reply[20:24])


def default_device() -> str:
    """The interface of the default route, by which other hosts most likely reach this one."""
    routes = (line.split() for line in Path("/proc/net/route").read_text().splitlines()[1:])
    return next((device for device, target, *_ in routes if not int(target, 16)), "lo")


def warn_if_unsafe() -> None:
    for distribution in _DISTRIBUTIONS:
        try:
            version = metadata.version(distribution)
        except metadata.PackageNotFoundError:
            continue
        if Version(version) < _FIRST_SAFE_VERSION:
            log.warning(
                "%s %s opens all of this worker's memory to whoever reaches its data port "
                "(CVE-2026-103764); install 0.3.13.post1 or newer",
                distribution,
                version,
            )


def _start_engine(transport: Transport, host: str, ports: range) -> Any:
    # Mooncake picks its transport by the hardware unless forced, and any value forces it.
    for name in ("MC_FORCE_TCP", "MC_FORCE_HCA"):
        os.environ.pop(name, None)
    os.environ["MC_FORCE_TCP" if transport.protocol == "TCP" else "MC_FORCE_HCA"] = "1"
    os.environ.update(MC_MIN_RPC_PORT=str(ports[0]), MC_MAX_RPC_PORT=str(ports[-1]))
    # A stalled connection is then dropped before we give up on its read.
    os.environ.setdefault("MC_TCP_PROGRESS_TIMEOUT_SEC", str(_READ_SECONDS // 3))
    os.environ.setdefault("MC_LOG_LEVEL", "ERROR")
    try:
        from mooncake.engine import TransferEngine
    except ImportError as error:
        raise StartupError(
            f"{transport.protocol} needs Mooncake ({error}); run 'mstar install mooncake' and add "
            "libibverbs, libnuma and libcurl to the system, or pass --tensor-comm-protocol SHM"
        ) from None
    warn_if_unsafe()
    engine = TransferEngine()
    failed = engine.initialize(host, "P2PHANDSHAKE", transport.protocol.lower(), "")
    if failed or engine.get_rpc_port() not in ports:
        advice = f"free two ports from {ports[0]} to {ports[-1]}, or change --mooncake-port"
        if transport.protocol == "RDMA":
            advice = f"without a working RDMA device, {USE_ANOTHER}; otherwise {advice}"
        raise StartupError(f"Mooncake cannot start on {transport.protocol}; {advice}")
    return engine
