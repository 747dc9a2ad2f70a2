"""One scene's soak: traffic, a stall, the check for leaks, and the faults that end a server."""

import asyncio
import contextlib
import random
import re
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import httpx

from mstar.engine.conductor import IDLE_TRIM_SECONDS
from tests.soak.server import serving, until
from tests.soak.traffic import (
    AMPLE_SECONDS,
    CLIENTS,
    Traffic,
    learn_answers,
    learn_answers_through,
)
from tests.support.servers import free_port, is_gone

MAX_GROWTH = 0.05
ENDINGS = {
    # A worker that has a GPU to release is missed before its exit status is known.
    "kill": (signal.SIGKILL, r"worker \d (was killed by signal 9|exited)"),
    "freeze": (signal.SIGSTOP, r"worker \d is frozen"),
}
# glibc's heap per thread and oneDNN's kernel per shape take many requests to reach their size.
_SMALL_CACHES = {"MALLOC_ARENA_MAX": "1"}
_SMALL_CACHES |= dict.fromkeys(("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"), "16")
_MEASURING_SECONDS = IDLE_TRIM_SECONDS + 1
# For the last requests to end, and for a server with a GPU to exit.
_ENDING_SECONDS = 6
_SHORTEST_PHASE_SECONDS = 3


@dataclass
class Settings:
    frontend: str = "standalone"
    seed: int = 0
    device: str = "cpu"
    dtype: str = "float32"
    timeout: float = AMPLE_SECONDS
    warm_up: int = 1000
    small_caches: bool = False
    endings: tuple = tuple(ENDINGS)
    # The warm-up and the run are cut short to fit these seconds, and it fails if it outlasts them.
    within: float = float("inf")


def _count_descriptors(process):
    """NVIDIA's driver opens its devices again as it maps memory, and keeps them."""
    count = 0
    for link in Path(f"/proc/{process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            count += not str(link.readlink()).startswith("/dev/nvidia")
    return count


class Soak:
    def __init__(self, scene, settings, folder):
        self._scene, self._settings, self._folder = scene, settings, folder
        self._random = random.Random(f"{settings.seed} {scene.name}")
        self._port, self._name = free_port(), f"{settings.frontend} {scene.name}"
        # Well past the stall, which must not count as a freeze.
        self._heartbeat = settings.timeout + 4
        self._began = time.monotonic()
        self.faults = []

    async def run(self, count):
        """Each ending takes a server, and the next starts at once on the same port."""
        questions = list(self._scene.questions(self._random))
        for life, ending in enumerate(self._settings.endings or [None]):
            async with self._serving() as server:
                if life == 0:
                    questions = await self._learn(questions)
                    await self._soak(server, questions, count)
                else:
                    await self._send("after the restart", questions, 60)
                if ending:
                    await self._bring_down(server, questions, ending)

    async def _learn(self, questions):
        if (frontend := self._settings.frontend) == "standalone":
            return await learn_answers(self._port, questions, self._settings.dtype)
        return await learn_answers_through(frontend, self._port, questions)

    def _say(self, text):
        print(f"{time.monotonic() - self._began:6.1f} s  {self._name}: {text}", flush=True)

    def _require(self, condition, fault):
        if not condition:
            self.faults.append(f"{self._name}: {fault}")

    @contextlib.asynccontextmanager
    async def _serving(self):
        settings = self._settings
        config = {"device": settings.device, "dtype": settings.dtype}
        # Fewer places than clients, so that some wait. Graphs need a 16-bit dtype.
        config |= {"max_concurrent_requests": 8, "cuda_graphs": config["dtype"] != "float32"}
        config |= {"heartbeat_timeout_s": self._heartbeat} | self._scene.config
        variables = _SMALL_CACHES if settings.small_caches else {}
        async with serving(
            settings.frontend, config, self._folder, self._port, settings.timeout, variables
        ) as server:
            self._say(f"serving on {'; '.join(re.findall('ready on (.*)', server.log()))}")
            yield server

    def _traffic(self, questions):
        settings = self._settings
        return Traffic(self._port, questions, self._random, settings.timeout, settings.frontend)

    def _report(self, phase, traffic):
        outcomes = ", ".join(f"{n} {outcome}" for outcome, n in traffic.outcomes.most_common())
        self._say(f"{phase}: {traffic.sent} requests: {outcomes}")
        self.faults += [f"{self._name}, {phase}: {fault}" for fault in traffic.faults]

    def _spare_seconds(self, measurements):
        """For traffic, beside the stall and the measurements that are still to come."""
        left = self._began + self._settings.within - time.monotonic()
        return left - measurements * _MEASURING_SECONDS - self._settings.timeout - _ENDING_SECONDS

    async def _send(self, phase, questions, count, seconds=float("inf"), traffic=None):
        traffic, deadline = traffic or self._traffic(questions), time.monotonic() + seconds
        await traffic.send(count, lambda: time.monotonic() > deadline)
        self._report(phase, traffic)
        self._require(traffic.outcomes["right"], f"{phase}: no request was answered")
        return traffic

    async def _soak(self, server, questions, count):
        seconds = max(self._spare_seconds(2) / 2, _SHORTEST_PHASE_SECONDS)
        await self._send("warm-up", questions, self._settings.warm_up, seconds)
        await self._wait_until_idle(server)
        before, traffic = await self._measure(server), self._traffic(questions)
        stall = asyncio.create_task(self._stall(server, traffic))
        seconds = max(self._spare_seconds(1), _SHORTEST_PHASE_SECONDS) + self._settings.timeout
        await self._send("soak", questions, count, seconds, traffic)
        await stall
        self._require(traffic.outcomes["timed out"], "the stall timed nothing out")
        unhindered = traffic.sent - traffic.outcomes["timed out"]
        self._require(traffic.answered > unhindered / 4, "too few were answered")
        workers = await self._wait_until_idle(server)
        self._require(not server.uploads, "uploads are left")
        after = await self._measure(server, before)
        for name, (descriptors, rss) in before.items():
            descriptors_now, rss_now = after[name]
            now = (
                f"{name}: descriptors {descriptors} to {descriptors_now}, "
                f"RSS {rss / 2**20:.0f} to {rss_now / 2**20:.0f} MiB ({rss_now / rss - 1:+.1%})"
            )
            self._say(now)
            self._require(descriptors_now <= descriptors and rss_now <= rss * (1 + MAX_GROWTH), now)
        if counter := self._scene.preemptions:
            preemptions = sum(worker["counters"].get(counter, 0) for worker in workers)
            self._say(f"{preemptions} {counter}")
            self._require(preemptions, "the cache never ran short")
        if (self._settings.device, self._settings.dtype) == ("cuda", "bfloat16"):
            steps = [(worker["captured_steps"], worker["steps"]) for worker in workers]
            self._say(f"steps in CUDA graphs, and in all, per worker: {steps}")
            self._require(all(captured for captured, _ in steps), "a worker replayed no graph")

    async def _stall(self, server, traffic):
        """The first worker stops until requests time out, and then finds all their mail."""
        await until(lambda: traffic.sent > CLIENTS, 60)
        worker = server.ranks()[0]
        worker.suspend()
        traffic.stalled_until = time.monotonic() + self._settings.timeout + 0.5
        await asyncio.sleep(traffic.stalled_until - time.monotonic())
        worker.resume()

    async def _wait_until_idle(self, server):
        """Well within the timeout, which would also end a request that an abort had missed."""
        held = await server.leftovers(max(2, self._settings.timeout / 4))
        self._require(not held, f"with no client left it holds {held}")
        return (await server.probe())["workers"]

    async def _measure(self, server, baseline=None):
        """Per process, its open descriptors and its RSS."""
        processes = server.own_processes()
        await asyncio.sleep(_MEASURING_SECONDS)
        if baseline:
            await until(lambda: _count_descriptors(processes["server"]) <= baseline["server"][0], 3)
        return {name: (_count_descriptors(p), p.memory_info().rss) for name, p in processes.items()}

    async def _wait_for_bad_health(self, server, cause, seconds):
        deadline = time.monotonic() + seconds
        if server.frontend != "standalone":
            # `mstar serve` stops those frontends.
            await until(lambda: re.search(cause, server.log()), seconds)
            return
        # On a busy machine the server may be gone before the next probe.
        with contextlib.suppress(httpx.TransportError):
            async with server.client() as http:
                while (health := await http.get("/health")).is_success:
                    if time.monotonic() > deadline:
                        break
                    await asyncio.sleep(0.1)
            self._require(health.status_code == 503 and re.search(cause, health.text), health.text)

    async def _bring_down(self, server, questions, ending):
        number, cause = ENDINGS[ending]
        traffic, family = self._traffic(questions), server.family()
        victim, failed = self._random.choice(server.workers()), asyncio.Event()
        sending = asyncio.create_task(traffic.send(10**9, failed.is_set))
        await until(lambda: traffic.sent > 20, 60)
        traffic.expected_failure = cause
        traffic.stalled_until = float("inf")
        victim.send_signal(number)
        began, patience = time.monotonic(), self._heartbeat * (ending == "freeze") + 5
        await self._wait_for_bad_health(server, cause, 2 * patience)
        noticed = time.monotonic()
        await until(lambda: traffic.outcomes["unavailable"], 2)
        failed.set()
        await sending
        self._report(ending, traffic)
        self._require(traffic.outcomes["unavailable"], f"{ending}: no request got a 503")
        self._require(re.search(cause, server.log()), f"{ending}: the log gives no such cause")
        self._require(await until(lambda: all(map(is_gone, family[1:])), 5), "processes are left")
        status = await until(server.process.poll, 30)
        self._require(status == 1, f"it ended with status {status}")
        gone = time.monotonic() - noticed
        self._say(
            f"{ending}: health failed after {noticed - began:.1f} s, all gone {gone:.1f} s later"
        )
