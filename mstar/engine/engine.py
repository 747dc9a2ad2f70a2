"""The engine that every frontend drives: plain data in, plain data out."""

import asyncio
import contextlib
import re
import secrets
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from mstar.config.placement import Placement
from mstar.config.schema import EngineConfig
from mstar.config.strict import convert
from mstar.deployment import Deployment
from mstar.engine.adapter_base import with_base
from mstar.engine.adapters import resolve_adapters
from mstar.engine.call import LiveCall
from mstar.engine.conductor import Conductor
from mstar.engine.events import EngineEvent, EventMerger
from mstar.engine.fingerprint import fingerprint
from mstar.engine.inputs.budget import Budget, Reservation
from mstar.engine.inputs.live import LiveInput
from mstar.engine.inputs.modalities import check_modalities
from mstar.engine.inputs.processor import InputProcessor
from mstar.engine.outputs.buffer import OutputBuffer
from mstar.engine.outputs.delivery import Delivery, drop_stalled_readers
from mstar.engine.outputs.processor import OutputProcessor
from mstar.engine.preflight import fetch_checked
from mstar.engine.stats_collector import EngineStats
from mstar.engine.warmups import run_warmups
from mstar.engine.workers.folders import socket_folder
from mstar.errors import Aborted, BadRequest, RequestError
from mstar.graph import Model, Options, Prompt
from mstar.media.fetch import fetch_media
from mstar.protocol import Chunk, GenerateRequest
from mstar.telemetry.recorder import Recorder
from mstar.telemetry.scope import RequestScope, open_scope
from mstar.telemetry.settings import Telemetry
from mstar.telemetry.trace import Trace
from mstar.transport.settings import Role, Transport

if TYPE_CHECKING:
    from mstar.telemetry.metrics import Metrics

_REQUEST_ID = re.compile(r"[A-Za-z0-9._:-]{1,128}")
# Characters. Turning more than these into phonemes would keep other requests waiting.
_LONG_SCRIPT = 4096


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
        telemetry: Telemetry | None = None,
        socket_path_prefix: Path | None = None,
        role: Role | None = None,
    ) -> None:
        self._role = role
        self.config = config
        self.timeout = timeout
        # For what clients upload and what is fetched for them, from its arrival to the reply's end.
        self.upload_memory = Budget(int(config.upload_memory_mb * 2**20))
        self._telemetry = telemetry or Telemetry()
        self._socket_path_prefix = socket_path_prefix
        self._cache_dir = cache_dir
        self._transport = transport or Transport()
        self._conductor: Conductor | None = None
        self._cleanup = contextlib.AsyncExitStack()
        self._input_processor = InputProcessor(timeout, self.health)
        # None until the warm-up is over.
        self._recorder: Recorder | None = None
        # By request id. A request has no delivery while it is being prepared.
        self._open: dict[str, Delivery | None] = {}
        # Their runs have ended, and their clients have yet to read all.
        self._undelivered: set[Delivery] = set()
        self._kept_places = 0
        self._aborted: set[str] = set()

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def start(self) -> None:
        """Fetch the weights and start the workers. Raises `StartupError`."""
        try:
            recorder = Recorder(self._telemetry)
            self._cleanup.push_async_callback(asyncio.to_thread, recorder.close)
            folder = self._cleanup.enter_context(socket_folder(self._socket_path_prefix))
            self._cleanup.callback(self._input_processor.close)
            given = await asyncio.to_thread(with_base, self.config, self._cache_dir)
            config = await asyncio.to_thread(resolve_adapters, given, self._cache_dir)
            checkpoint = await asyncio.to_thread(
                fetch_checked, config, self._role, folder, self._cache_dir
            )
            deployment = self._deployment = Deployment(config, checkpoint, self._role)
            self.model = deployment.model
            conductor = Conductor(deployment, folder, self._transport)
            self._cleanup.push_async_callback(conductor.close)
            await conductor.spawn_workers(self._telemetry.nvtx)
            await asyncio.to_thread(self.model.warm_up)
            if self._role:
                deployment.fingerprint = await fingerprint(self.model)
            await conductor.wait_until_ready()
            await conductor.adapters.load_configured(given.lora_modules)
            self._conductor = conductor
            watching = asyncio.create_task(drop_stalled_readers(self._deliveries))
            self._cleanup.callback(watching.cancel)
            await self._warm_up()
            conductor.watch(recorder)
            self._recorder = recorder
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
    def metrics(self) -> "Metrics | None":
        """None unless `Telemetry.metrics` is on and the engine has started."""
        return self._recorder.metrics if self._recorder else None

    @property
    def placement(self) -> Placement:
        """Which ranks run each walk of each node, once the engine has started."""
        return self._deployment.placement

    @property
    def devices(self) -> dict[int, str]:
        """Per rank, its device and dtype in words."""
        return {rank: ready.device for rank, ready in self._started.workers.ready.items()}

    @property
    def worker_pids(self) -> dict[int, int]:
        return self._started.workers.pids

    async def stats(self) -> EngineStats:
        conductor = self._started
        workers = await conductor.worker_stats()
        return EngineStats(**conductor.count_states(), workers=workers)

    @property
    def page_size(self) -> int:
        """The tokens in a page of the cache that prompts go into."""
        return self._deployment.caches[self._deployment.prompt_cache()[1].name].page_size

    @property
    def max_model_len(self) -> int:
        """The most tokens that a prompt and its output may have together."""
        return self.model.capacity[self._deployment.prompt_cache()[1].name]

    async def total_pages(self) -> int:
        """The size of that cache in blocks of `page_size` tokens, over all replicas."""
        (node, cache), workers = self._deployment.prompt_cache(), (await self.stats()).workers
        hosted = self.placement.hosted.values()
        leaders = {nodes[node.name].leader for nodes in hosted if node.name in nodes} & {*workers}
        return sum(workers[rank].pages_total[cache.name] // len(cache.groups) for rank in leaders)

    def subscribe(self, listener: Callable[[EngineEvent], None]) -> None:
        """Send that cache's events and samples of the load to `listener`, and to no other."""
        self._started.subscribe_kv_events(EventMerger(listener).receive)

    @property
    def max_loras(self) -> int | None:
        """How many adapters are on the device at once. None without LoRA."""
        return self._deployment.config.max_loras

    @property
    def adapters(self) -> dict[str, str]:
        """The names of the LoRA adapters that are loaded, each with its folder or hub id."""
        return dict(self._conductor.adapters.sources) if self._conductor else {}

    async def load_adapter(self, name: str, source: str, replace: bool = False) -> None:
        """`replace` allows a name that is taken. After a `RequestError`, nothing has changed."""
        await self._started.adapters.load(name, source, replace, self._cache_dir)

    async def unload_adapter(self, name: str) -> None:
        """Its name is free at once. Open requests finish with it."""
        self._started.adapters.unload(name)

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[Chunk]:
        """Stream the reply. Raises `RequestError`. Closing the generator aborts the request."""
        call = await self.submit(request)
        async with contextlib.aclosing(call.chunks()) as chunks:
            async for chunk in chunks:
                yield chunk

    async def submit(self, request: GenerateRequest) -> LiveCall:
        """Like `generate`, but return once the request has its place in the queue."""
        with self.request_scope(request.request_id):
            return await self._begin(request, live=False)

    async def prepare(self, request: GenerateRequest) -> Prompt:
        """The model's prompt for a request, which is not run."""
        check_modalities(request, self.model)
        options = convert(request.options, self.model.options_type, BadRequest)
        fetched = Reservation(self.upload_memory)
        try:
            await self._fetch(request, fetched)
            return await self._input_processor.run(self.model.make_prompt, request, options)
        finally:
            fetched.release()

    async def hand_off(self, request: GenerateRequest) -> dict[str, Any]:
        """Do the encode or prefill role's share. The result is the next engine's `handoff`."""
        call = await self.submit(request)
        async for _ in call.chunks():
            pass
        return call._handoff

    async def open_call(self, request: GenerateRequest) -> LiveCall:
        """Start a request that its client goes on feeding."""
        with self.request_scope(request.request_id):
            if not self.model.client_streams:
                raise BadRequest("this model takes no live input")
            return await self._begin(request, live=True)

    def request_scope(
        self, request_id: str | None = None, **about: Any
    ) -> contextlib.AbstractContextManager[RequestScope]:
        """What is submitted inside is one request in the log and in traces; see `open_scope`."""
        return open_scope(self._recorder.publish if self._recorder else None, request_id, **about)

    def abort(self, request_id: str) -> bool:
        """End the request with status 499. False if it is not open."""
        if request_id not in self._open:
            return False
        if delivery := self._open[request_id]:
            delivery.close()
        else:
            self._aborted.add(request_id)
        return True

    @contextlib.contextmanager
    def keeping_place(self) -> Iterator[None]:
        """Takes a place in the queue for a reply that a frontend has gathered, and now sends."""
        self._kept_places += 1
        try:
            yield
        finally:
            self._kept_places -= 1

    @property
    def _places_taken(self) -> int:
        return len(self._open) + len(self._undelivered) + self._kept_places

    def _deliveries(self) -> list[Delivery]:
        return [*filter(None, self._open.values()), *self._undelivered]

    @property
    def _started(self) -> Conductor:
        if self._conductor is None:
            raise RequestError("the engine has not started", 503)
        return self._conductor

    async def _warm_up(self) -> None:
        entries, accepted = self.config.warmup_requests, self.model.input_modalities
        await run_warmups(entries, accepted, self._cache_dir, self.generate, self.health)

    async def _begin(self, request: GenerateRequest, live: bool) -> LiveCall:
        if reason := self.health():
            raise RequestError(reason, 503)
        options = convert(request.options, self.model.options_type, BadRequest)
        if not self._started.waiting.has_place(options.priority, self._places_taken):
            raise RequestError("the queue is full (max_queued_requests); retry later", 503)
        deadline = time.monotonic() + self._input_processor.timeout
        recorder = self._recorder
        if request.handoff and not self._role:
            raise BadRequest("only an engine with a role takes a handoff")
        modalities = check_modalities(request, self.model)
        live_input, streams = LiveInput(self._deployment, live), self.model.client_streams
        if live:
            for media in request.media:
                live_input.count(media)
        request_id = self._claim(request.request_id)
        trace = recorder.submitted(request, modalities) if recorder else None
        fetched, decoded, adapter = Reservation(self.upload_memory), contextlib.ExitStack(), None

        def leave(error: BaseException) -> None:
            fetched.release()
            if recorder and trace:
                recorder.finished(trace, error)

        try:
            adapter = self._started.adapters.acquire(request.adapter)
            if trace:
                trace.adapter = request.adapter
            with recorder.preparing(trace) if recorder and trace else contextlib.nullcontext():
                await self._fetch(request, fetched)
                if request.media and not live:
                    limit = self._started.waiting.decoding_limit(options.priority)
                    with self._input_processor.as_request_errors():
                        async with asyncio.timeout(self._input_processor.timeout):
                            await limit.acquire()
                    decoded.callback(limit.release)
                prompt, items = await self._preprocess(request, options, live_input, trace)
            if request_id in self._aborted:
                raise Aborted
            if live and self._started.is_full:
                limits = "max_concurrent_requests or its caches"
                raise RequestError(f"the server has no room in {limits}; retry later", 503)
            run = self._started.submit(prompt, options, modalities, trace, request.handoff, adapter)
        except BaseException as error:
            del self._open[request_id]
            self._started.adapters.release(adapter)
            decoded.close()
            leave(error)
            raise
        finally:
            self._aborted.discard(request_id)
        reply = OutputProcessor(run, self.model, request, prompt)
        delivery = self._open[request_id] = Delivery(
            run, OutputBuffer(run, reply) if live else None
        )
        run.on_end += [
            lambda _: self._open.pop(request_id),
            lambda _: self._undelivered.add(delivery),
            lambda _: decoded.close(),
        ]
        delivery.on_close += [leave, lambda _: self._undelivered.remove(delivery)]
        delivery.expire_after(deadline - time.monotonic(), self._input_processor.timeout_reason)
        call = LiveCall(delivery, reply, streams, live_input, self._input_processor, recorder)
        if items:
            call._write(streams[0], items)
        if not live:
            await call.end_input()
        return call

    async def _fetch(self, request: GenerateRequest, memory: Reservation) -> None:
        if named := [media for media in request.media if media.url]:
            if not self.config.fetch_media:
                raise BadRequest("this server fetches no URLs; send files as base64 data: URLs")
            await fetch_media(named, self.config.private_media_hosts, reserve=memory.resize)

    async def _preprocess(
        self, request: GenerateRequest, options: Options, live_input: LiveInput, trace: Trace | None
    ) -> tuple[Prompt, list[Any]]:
        """Files that open a request go into the model's first client stream, if it has one."""

        def prepare() -> tuple[Prompt, list[Any]]:
            if trace:
                trace.taken_up = time.perf_counter()
            prompt, items = self.model.make_prompt(request, options), []
            for stream in self.model.client_streams[:1]:
                for media in request.media:
                    items += live_input.decode(stream, media)
            return prompt, items

        if self._recorder and trace:
            for media in request.media:
                self._recorder.received(trace, media)
        if self.model.prepares_quickly(request):
            with self._input_processor.as_request_errors():
                return prepare()
        speaks_at_length = "speech" in self.model.tasks and len(request.text) > _LONG_SCRIPT
        slow = speaks_at_length or any(media.modality == "video" for media in request.media)
        return await self._input_processor.run(prepare, slow=slow)

    def _claim(self, request_id: str | None) -> str:
        request_id = request_id or secrets.token_hex(16)
        if not _REQUEST_ID.fullmatch(request_id):
            raise BadRequest("request_id may have up to 128 of the characters A-Z a-z 0-9 . _ : -")
        if request_id in self._open:
            raise RequestError(f"request {request_id!r} is still in flight", 409)
        self._open[request_id] = None
        return request_id
