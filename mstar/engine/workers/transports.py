"""Checks the transport flags against the layout, before any worker starts."""

import logging
from pathlib import Path

from mstar.config.placement import Placement
from mstar.errors import StartupError
from mstar.transport.mooncake import USE_ANOTHER, address_of, default_device
from mstar.transport.settings import Transport

log = logging.getLogger(__name__)

RDMA_DEVICES = Path("/sys/class/infiniband")


def choose_transports(
    asked: Transport, placement: Placement, has_role: bool
) -> tuple[Transport | None, Transport | None]:
    """Between this engine's workers, and between engines. None where nothing passes."""
    if not has_role:
        return choose_transport(asked, placement), None
    device = asked.tcp_device or default_device()
    # Shared memory does not reach another engine.
    outer = Transport("RDMA" if asked.protocol == "RDMA" else "TCP", asked.mooncake_port, device)
    if outer.protocol == "RDMA" and not any(RDMA_DEVICES.glob("*")):
        raise StartupError("the machine has no RDMA device; pass --tensor-comm-protocol TCP")
    log.info("Handoffs go over %s, at %s of %s", outer.protocol, address_of(device), device)
    _warn_of_open_ports(outer, placement)
    inner = asked if asked.protocol == "SHM" else outer
    return inner if _workers_exchange(placement) else None, outer


def choose_transport(asked: Transport, placement: Placement) -> Transport | None:
    """What the workers are to use, or None when they have nothing to pass to each other."""
    protocol = asked.protocol
    given = {
        f"--tensor-comm-protocol {protocol}": protocol != "SHM",
        "--mooncake-port": asked.mooncake_port is not None,
        "--tcp-transfer-device": asked.tcp_device is not None,
    }
    if not _workers_exchange(placement):
        _report_unused(given, "this layout passes no tensors between workers")
        return None
    if protocol == "SHM":
        _report_unused(given, "SHM does not use the network")
        return asked
    if protocol == "RDMA":
        if not any(RDMA_DEVICES.glob("*")):
            raise StartupError(
                "this layout passes tensors between workers, and the machine has no RDMA device; "
                + USE_ANOTHER
            )
        _report_unused({"--tcp-transfer-device": given["--tcp-transfer-device"]}, "it is for TCP")
        asked = Transport(protocol, asked.mooncake_port)
    elif asked.tcp_device is not None:
        address_of(asked.tcp_device)
    _warn_of_open_ports(asked, placement)
    return asked


def _warn_of_open_ports(asked: Transport, placement: Placement) -> None:
    log.warning(
        "Mooncake listens on every interface, on ports from %d to %d, and checks no one: "
        "let only this deployment's hosts reach them.",
        asked.ports(0)[0],
        asked.ports(len(placement.ranks) - 1)[-1],
    )


def _workers_exchange(placement: Placement) -> bool:
    """A request stays with one replica, so replicas of a whole model never meet."""
    groups = set(placement.replicas.values())
    return len(groups) > 1 or any(len(replicas[0].ranks) > 1 for replicas in groups)


def _report_unused(given: dict[str, bool], reason: str) -> None:
    if flags := [flag for flag, is_given in given.items() if is_given]:
        log.info("No effect from %s: %s.", ", ".join(flags), reason)
