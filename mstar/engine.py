"""The engine that every frontend drives: plain data in, plain data out."""

import asyncio
import contextlib
import contextvars
import logging
import os
import re
import secrets
import shutil
import tempfile
import time
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

from mstar.checkpoints import resolve_weights
from mstar.conductor.conductor import Conductor
from mstar.conductor.reply import Reply
from mstar.conductor.run import Run
from mstar.conductor.warmups import load_warmup
from mstar.config.schema import EngineConfig, load_config, parse_config
from mstar.config.strict import convert, describe_unknown
from mstar.deployment import Deployment
from mstar.errors import Aborted, BadRequest, RequestError, StartupError
from mstar.graph import Model, Options, Prompt, TextOptions
from mstar.media.allowance import ALLOWANCE, Allowance
from mstar.protocol import Chunk, GenerateRequest, Media
from mstar.registry import find_family
from mstar.transport.messages import End, WorkerStats
from mstar.transport.settings import Transport

__all__ = [
    "Engine",
    "EngineConfig",
    "EngineStats",
    "LiveCall",
    "Transport",
    "load_config",
    "parse_config",
]

log = logging.getLogger(__name__)

T = TypeVar("T")
_REQUEST_ID = re.compile(r"[A-Za-z0-9._:-]{1,128}")
_MAX_FILES = 64


@dataclass
class EngineStats:
    waiting: int
    running: int
    draining: int
    workers: dict[int, WorkerStats]


class Engine:
    """Use it as an async context manager, or call `start` and `close`. It belongs to one loop."""

    model: Model

    def __init__(
        self,
        config: EngineConfig,
        *,
        timeout: float = 600.0,
        cache_dir: Path | None = None,
        transport: Transport | None = None,
    ) -> None:
        self.config = config
        self._timeout = timeout
        self._cache_dir = cache_dir
        self._transport = transport or Transport()
        self._conductor: Conductor | None = None
        self._cleanup = contextlib.AsyncExitStack()
        self._pool = ThreadPoolExecutor(min(16, len(os.sched_getaffinity(0)) + 2), "mstar-prepare")
        # By request id. A request has no run while it is being prepared.
        self._open: dict[str, Run | None] = {}
        self._aborted: set[str] = set()

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def start(self) -> None:
        """Fetch the weights and start the workers. Raises `StartupError`."""
        try:
            family = find_family(self.config.model)
            # mkdtemp makes the folder private to this user, and with it the sockets.
            folder = Path(tempfile.mkdtemp(prefix="mstar-"))
            self._cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
            self._cleanup.callback(self._pool.shutdown, wait=False, cancel_futures=True)
            checkpoint = await asyncio.to_thread(
                resolve_weights, family, self.config.weights, folder / "model", self._cache_dir
            )
            deployment = Deployment(self.config, checkpoint)
            self.model = deployment.model
            conductor = Conductor(deployment, folder, self._transport)
            self._cleanup.push_async_callback(conductor.close)
            await conductor.spawn_workers()
            await asyncio.to_thread(self.model.warm_up)
            await conductor.wait_until_ready()
            self._conductor = conductor
            await self._warm_up()
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        """Fail what is still open with 503, and stop the workers."""
        await self._cleanup.aclose()

    def health(self) -> str | None:
        """None while the engine can serve, otherwise the reason why it cannot."""
        return self._conductor.failure if self._conductor else "the engine has not started"

    async def wait_for_failure(self) -> str:
        """Return the reason once the engine can serve no more."""
        await self._started.failed.wait()
        return self._started.failure or ""

    @property
    def worker_pids(self) -> dict[int, int]:
        return {rank: process.pid for rank, process in self._started.supervisor.processes.items()}

    async def stats(self) -> EngineStats:
        conductor = self._started
        workers = await conductor.worker_stats()
        draining = len(conductor.admitted) - conductor.running
        return EngineStats(len(conductor.waiting), conductor.running, draining, workers)

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[Chunk]:
        """Stream the reply. Raises `RequestError`. Closing the generator aborts the request."""
        call = await self.submit(request)
        async with contextlib.aclosing(call.chunks()) as chunks:
            async for chunk in chunks:
                yield chunk

    async def submit(self, request: GenerateRequest) -> "LiveCall":
        """Like `generate`, but return once the request has its place in the queue."""
        return await self._begin(request, live=False)

    async def open_call(self, request: GenerateRequest) -> "LiveCall":
        """Start a request that its client goes on feeding."""
        if not self.model.client_streams:
            raise BadRequest("this model takes no live input")
        return await self._begin(request, live=True)

    def abort(self, request_id: str) -> bool:
        """End the request with status 499. False if it is not open."""
        if request_id not in self._open:
            return False
        if run := self._open[request_id]:
            run.abort()
        else:
            self._aborted.add(request_id)
        return True

    @property
    def _started(self) -> Conductor:
        if self._conductor is None:
            raise RequestError("the engine has not started", 503)
        return self._conductor

    async def _warm_up(self) -> None:
        accepted = self.model.input_modalities
        for number, entry in enumerate(self.config.warmup_requests):
            log.info("Running warmup_requests[%d]", number)
            try:
                request = await asyncio.to_thread(load_warmup, entry, accepted, self._cache_dir)
                async for _ in self.generate(request):
                    pass
            except Exception as error:
                if reason := self.health():
                    raise StartupError(reason) from error
                log.warning("warmup_requests[%d] was skipped: %s", number, error)

    async def _begin(self, request: GenerateRequest, live: bool) -> "LiveCall":
        if reason := self.health():
            raise RequestError(reason, 503)
        if len(self._open) >= self.config.max_concurrent_requests + self.config.max_queued_requests:
            raise RequestError("the queue is full (max_queued_requests); retry later", 503)
        deadline = time.monotonic() + self._timeout
        modalities = self._check_modalities(request)
        options = convert(request.options, self.model.options_type, BadRequest)
        request_id = self._claim(request.request_id)
        try:
            prompt, opening_items = await self._in_pool(self._prepare, request, options)
            if request_id in self._aborted:
                raise Aborted
            if live and self._started.is_full:
                raise RequestError("the server is at max_concurrent_requests; retry later", 503)
        except BaseException:
            del self._open[request_id]
            raise
        finally:
            self._aborted.discard(request_id)
        run = self._open[request_id] = self._started.submit(prompt, options, modalities)
        run.on_end.append(lambda _: self._open.pop(request_id))
        run.expire_after(deadline - time.monotonic(), self._timeout_reason)
        stop = options.stop if isinstance(options, TextOptions) else []
        reply = Reply(
            run, self.model, [stop] if isinstance(stop, str) else stop, request.detokenize
        )
        call = LiveCall(self, run, reply)
        if opening_items:
            run.write(run.request.client_stream(self.model.client_streams[0]), opening_items)
        if not live:
            await call.end_input()
        return call

    def _prepare(self, request: GenerateRequest, options: Options) -> tuple[Prompt, list[Any]]:
        """Files that open a request go into the model's first client stream, if it has one."""
        prompt, items = self.model.prepare(request, options), []
        for stream in self.model.client_streams[:1]:
            for media in request.media:
                items += self.model.prepare_input(stream, media)
        return prompt, items

    async def _in_pool(self, function: Callable[..., T], *arguments: Any) -> T:
        context, allowance = contextvars.Context(), Allowance()
        context.run(ALLOWANCE.set, allowance)
        try:
            async with asyncio.timeout(self._timeout):
                result = await asyncio.wrap_future(
                    self._pool.submit(context.run, function, *arguments)
                )
        except RequestError:
            raise
        except TimeoutError:
            raise RequestError(self._timeout_reason, 504) from None
        except Exception as error:
            log.exception("Preparing a request failed")
            raise RequestError(f"preparing the input failed: {error!r}") from error
        finally:
            allowance.abandoned = True
        if reason := self.health():
            raise RequestError(reason, 503)
        return result

    @property
    def _timeout_reason(self) -> str:
        return f"the request timed out after {self._timeout:g} s"

    def _check_modalities(self, request: GenerateRequest) -> list[str]:
        accepted, offered = self.model.input_modalities, self.model.output_modalities
        if len(request.media) > _MAX_FILES:
            raise BadRequest(f"a request may hold {_MAX_FILES} files, not {len(request.media)}")
        for media in request.media:
            if media.modality not in accepted:
                raise BadRequest(
                    f"this model takes no {media.modality}, only {', '.join(accepted)}"
                )
        for modality in request.output_modalities or ():
            if modality not in offered:
                raise BadRequest(f"this model gives no {modality!r}, only {', '.join(offered)}")
        return request.output_modalities or [offered[0]]

    def _claim(self, request_id: str | None) -> str:
        request_id = request_id or secrets.token_hex(16)
        if not _REQUEST_ID.fullmatch(request_id):
            raise BadRequest("request_id may have up to 128 of the characters A-Z a-z 0-9 . _ : -")
        if request_id in self._open:
            raise RequestError(f"request {request_id!r} is still in flight", 409)
        self._open[request_id] = None
        return request_id


class LiveCall:
    """A request with open input. Read `chunks` while appending."""

    def __init__(self, engine: Engine, run: Run, reply: Reply) -> None:
        self._engine = engine
        self._run = run
        self._reply = reply
        self._open_streams = list(engine.model.client_streams)
        # Keeps input in the order given, though it is decoded in a pool.
        self._turn = asyncio.Lock()

    @property
    def prompt_tokens(self) -> int:
        return self._run.prompt_tokens

    def chunks(self) -> AsyncGenerator[Chunk]:
        """The reply. Closing the generator aborts the call."""
        return self._reply.chunks()

    async def append(self, part: str | Media, stream: str | None = None) -> bool:
        """Feed a client stream, by default the first, and restart the timeout.

        Input that comes too late is dropped, and gives False. Bad input ends the call and raises.
        """
        engine, run = self._engine, self._run
        async with self._turn:
            try:
                name = self._known(stream or engine.model.client_streams[0])
                if run.ended or name not in self._open_streams:
                    return False
                run.expire_after(engine._timeout, engine._timeout_reason)
                items = await engine._in_pool(engine.model.prepare_input, name, part)
            except RequestError as error:
                run.end(error)
                raise
            if items and not run.ended:
                run.write(run.request.client_stream(name), items)
            return not run.ended

    async def end_input(self, *streams: str) -> None:
        """End the named client streams, or all of them."""
        async with self._turn:
            for name in [self._known(name) for name in streams] or list(self._open_streams):
                if name in self._open_streams and not self._run.ended:
                    self._open_streams.remove(name)
                    self._run.write(self._run.request.client_stream(name), [], End("stop"))

    def abort(self) -> None:
        self._run.abort()

    def _known(self, stream: str) -> str:
        if stream not in self._engine.model.client_streams:
            raise BadRequest(describe_unknown("stream", stream, self._engine.model.client_streams))
        return stream
