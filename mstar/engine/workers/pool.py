"""Keeps the workers running: it starts them, watches them, and restarts a replica that fails."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Protocol

from mstar.deployment import Deployment, WorkerSpec
from mstar.engine.workers.heartbeat import Heartbeat
from mstar.engine.workers.mps import Mps
from mstar.engine.workers.supervisor import Supervisor
from mstar.engine.workers.transports import choose_transports
from mstar.errors import StartupError
from mstar.transport import messages as wire
from mstar.transport.settings import Transport

log = logging.getLogger(__name__)

# The pause before each restart in a row. A replica that fails once more ends the engine.
BACKOFF_SECONDS: tuple[float, ...] = (1, 2, 4, 8, 16)
# A replica that has served for this long starts again from the first pause.
STABLE_SECONDS = 600


class Owner(Protocol):
    def on_replica_lost(self, lost: wire.PeersLost, reason: str) -> None: ...

    def restore_replica(self, ranks: tuple[int, ...]) -> Awaitable[None]:
        """Give new workers what the others have been told. Raises `StartupError`."""

    def on_replica_back(self, ranks: tuple[int, ...]) -> None: ...

    def on_fatal_error(self, reason: str) -> None: ...


class WorkerPool:
    """A replica here is what fails together: a tensor-parallel group, or else one rank."""

    def __init__(
        self,
        deployment: Deployment,
        folder: Path,
        transport: Transport,
        post: Callable[[int, wire.Message], None],
        owner: Owner,
    ) -> None:
        self._deployment, self._placement = deployment, deployment.placement
        self._folder, self._post, self._owner = folder, post, owner
        self._transports = choose_transports(transport, self._placement, bool(deployment.role))
        self._mps = Mps(owner.on_fatal_error)
        self._supervisor = Supervisor(self.on_failure)
        self._heartbeat: Heartbeat | None = None
        self._specs: dict[int, WorkerSpec] = {}
        self._variables: dict[str, str] = {}
        # It counts the losses. Per living worker, `_heard` has the latest that it knows of.
        self._epoch = 0
        self._heard: dict[int, int] = {}
        self._changed = asyncio.Event()
        self._restarts: dict[tuple[int, ...], asyncio.Task[None]] = {}
        self._failures: dict[tuple[int, ...], int] = {}
        self._serving_since: dict[tuple[int, ...], float] = {}
        self._is_halted = False
        self.ready: dict[int, wire.Ready] = {}
        # The ranks that take no requests until their restart is complete.
        self.down: set[int] = set()

    @property
    def pids(self) -> dict[int, int]:
        return {rank: process.pid for rank, process in self._supervisor.processes.items()}

    @property
    def has_started(self) -> bool:
        return self._heartbeat is not None

    @property
    def up(self) -> list[int]:
        return [rank for rank in self._placement.ranks if rank not in self.down]

    async def spawn(self, segments: dict[int, int], nvtx: bool) -> None:
        deployment = self._deployment
        self._variables = await self._mps.start() if deployment.config.mps else {}
        for rank in self._placement.ranks:
            self._specs[rank] = WorkerSpec(
                rank=rank,
                config=deployment.config,
                checkpoint_folder=str(deployment.model.checkpoint.folder),
                random_weights=deployment.model.checkpoint.random,
                socket_folder=str(self._folder),
                segments=segments,
                log_level=log.getEffectiveLevel(),
                transport=self._transports[0],
                nvtx=nvtx,
                role=deployment.role,
                handoff_transport=self._transports[1],
            )
            self._spawn(rank)

    async def wait_until_ready(self) -> None:
        """Also returns after `halt`. Until this returns, any failure is fatal."""
        await self._until(lambda: self._is_halted or len(self.ready) == len(self._specs))
        if not self._is_halted:
            self._heartbeat = Heartbeat(
                self._deployment.config,
                self.pids,
                lambda rank: self._post(rank, wire.Ping()),
                self.on_failure,
            )

    def receive(self, rank: int, message: wire.Message) -> None:
        match message:
            case wire.Ping() if self._heartbeat:
                self._heartbeat.on_pong(rank)
            case wire.Progress(text):
                log.info("Worker %d: %s", rank, text)
            case wire.StartupFailed(reason):
                self.on_failure(rank, f"worker {rank}: {reason}")
            case wire.Ready(device, capacity):
                sizes = "".join(
                    f"; {name} holds {n} tokens a sequence" for name, n in capacity.items()
                )
                log.info("Worker %d: ready on %s%s", rank, device, sizes)
                self.ready[rank] = message
            case wire.PeersLost(_, epoch):
                self._heard[rank] = epoch
        self._changed.set()

    def on_failure(self, rank: int, reason: str) -> None:
        if self._is_halted:
            return
        group = self._placement.tp_group_of(rank)
        ranks = group.ranks if group else (rank,)
        if not (self._heartbeat and self._placement.serves_without({*self.down, *ranks})):
            self._owner.on_fatal_error(reason)
            return
        now = time.monotonic()
        is_stable = now - self._serving_since.pop(ranks, now) >= STABLE_SECONDS
        failures = 0 if is_stable else self._failures.get(ranks, 0)
        if failures == len(BACKOFF_SECONDS):
            self._owner.on_fatal_error(f"{reason}, after {failures} restarts in a row")
            return
        self._failures[ranks], pause = failures + 1, BACKOFF_SECONDS[failures]
        log.error("Restarting a replica in %g s: %s", pause, reason)
        if unfinished := self._restarts.get(ranks):
            unfinished.cancel()
        self._supervisor.kill(ranks)
        self._epoch += 1
        self.down.update(ranks)
        for member in ranks:
            self._heartbeat.forget(member)
            self._heard.pop(member, None)
            self.ready.pop(member, None)
        self._owner.on_replica_lost(lost := wire.PeersLost(ranks, self._epoch), reason)
        # After the owner's cancellations, so that nothing more is sent to the lost ranks.
        for survivor in self._heard:
            self._post(survivor, lost)
        self._restarts[ranks] = asyncio.create_task(self._restart(lost, pause, self._heartbeat))
        self._changed.set()

    def halt(self) -> None:
        """End the workers for good. A frontend may stay up, and should not hold the GPUs."""
        self._is_halted = True
        self._changed.set()
        if self._heartbeat:
            self._heartbeat.stop()
        for restart in self._restarts.values():
            restart.cancel()
        self._supervisor.kill(self._placement.ranks)

    async def close(self) -> None:
        self.halt()
        await self._supervisor.wait(self._placement.ranks)
        await self._mps.stop()

    def _spawn(self, rank: int) -> None:
        self._heard[rank] = self._specs[rank].epoch = self._epoch
        self._supervisor.spawn(self._specs[rank], len(self._placement.ranks), self._variables)

    async def _restart(self, lost: wire.PeersLost, pause: float, heartbeat: Heartbeat) -> None:
        ranks = lost.ranks
        await asyncio.sleep(pause)
        # Their GPU memory is free only once they have exited.
        await self._supervisor.wait(ranks)
        # A peer's old socket would otherwise deliver its backlog to the new worker.
        await self._until(lambda: all(epoch >= lost.epoch for epoch in self._heard.values()))
        try:
            for rank in ranks:
                self._spawn(rank)
            await self._until(lambda: all(rank in self.ready for rank in ranks))
            for rank in ranks:
                heartbeat.watch(rank, self.pids[rank])
            await self._owner.restore_replica(ranks)
        except (StartupError, OSError) as error:
            self.on_failure(ranks[0], f"worker {ranks[0]}: {error}")
            return
        self.down.difference_update(ranks)
        self._serving_since[ranks] = time.monotonic()
        self._owner.on_replica_back(ranks)
        log.info("The replica of worker %d serves again", ranks[0])

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()
