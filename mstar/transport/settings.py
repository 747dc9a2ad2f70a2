"""The operator's choice of how large tensors pass between workers."""

from typing import Literal, get_args

from msgspec import Struct

from mstar.errors import ConfigError

Protocol = Literal["SHM", "TCP", "RDMA"]
PROTOCOLS: tuple[Protocol, ...] = get_args(Protocol)
# An engine's share of requests that pass through several. Any of them can take a handoff.
Role = Literal["encode", "prefill", "decode"]
DEFAULT_PORT = 8080
# Each worker picks its two ports from a range of its own, so workers never race for one.
PORTS_PER_WORKER = 16


class Transport(Struct, frozen=True):
    """None stands for a setting that was not given."""

    protocol: Protocol = "SHM"
    mooncake_port: int | None = None
    tcp_device: str | None = None

    def __post_init__(self) -> None:
        if self.protocol not in PROTOCOLS:
            raise ConfigError(f"the protocol must be SHM, TCP or RDMA, not {self.protocol!r}")
        # Mooncake refuses the ports that the kernel hands out to clients.
        if self.mooncake_port is not None and not 1024 <= self.mooncake_port <= 32000:
            raise ConfigError("--mooncake-port must be from 1024 to 32000")

    def ports(self, worker_index: int) -> range:
        first = (self.mooncake_port or DEFAULT_PORT) + worker_index * PORTS_PER_WORKER
        return range(first, first + PORTS_PER_WORKER)
