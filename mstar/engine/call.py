"""A submitted request, as its client holds it."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncGenerator
from typing import Any

from mstar.config.strict import describe_unknown
from mstar.engine.handoff import DividedRequest
from mstar.engine.inputs.live import LiveInput
from mstar.engine.inputs.processor import InputProcessor
from mstar.engine.outputs.delivery import Delivery
from mstar.engine.outputs.processor import OutputProcessor
from mstar.errors import BadRequest, RequestError
from mstar.protocol import Chunk, Media
from mstar.telemetry.recorder import Recorder
from mstar.transport.messages import End


class LiveCall:
    """A request with open input. Read `chunks` while appending. Dropping it aborts it."""

    def __init__(
        self,
        delivery: Delivery,
        reply: OutputProcessor,
        streams: tuple[str, ...],
        live_input: LiveInput,
        input_processor: InputProcessor,
        recorder: Recorder | None,
    ) -> None:
        self._delivery = delivery
        self._run, self._buffer = delivery.run, delivery.buffer
        self._reply = self._buffer or reply
        self._streams = streams
        self._open_streams = list(streams)
        self._live_input = live_input
        self._input_processor = input_processor
        self._recorder = recorder
        # Keeps input in the order given, though it is decoded in a pool.
        self._turn = asyncio.Lock()
        dropped = weakref.finalize(self, _close_dropped, asyncio.get_running_loop(), delivery)
        dropped.atexit = False
        # It holds the delivery, whose error would hold this call through its traceback.
        delivery.on_close.append(lambda _: dropped.detach())

    @property
    def prompt_tokens(self) -> int:
        return self._run.prompt_tokens

    @property
    def _handoff(self) -> dict[str, Any]:
        """Once the reply has ended: what an engine in the encode or prefill role hands on."""
        request = self._run.request
        return (request.outgoing if isinstance(request, DividedRequest) else None) or {}

    def chunks(self) -> AsyncGenerator[Chunk]:
        """The reply. Closing or dropping the generator aborts the call."""
        chunks = self._chunks()
        # A generator that has not started would skip its `finally`.
        with contextlib.suppress(StopIteration):
            chunks.asend(None).send(None)
        return chunks

    async def append(self, part: str | Media, stream: str | None = None) -> bool:
        """Feed a client stream, by default the model's choice, and restart the timeout.

        Input that comes too late is dropped, and gives False. Bad input ends the call and raises.
        This waits while a slow reader of `chunks` catches up.
        """
        run, processor = self._run, self._input_processor
        async with self._turn:
            if self._buffer:
                await self._buffer.wait_for_reader()
            try:
                name = self._known(stream or self._live_input.usual_stream(part))
                if run.ended or name not in self._open_streams:
                    return False
                if self._recorder and run.trace:
                    self._recorder.received(run.trace, part)
                self._live_input.count(part)
                self._delivery.expire_after(processor.timeout, processor.timeout_reason)
                if self._live_input.is_quick(name, part):
                    with processor.as_request_errors():
                        items = self._live_input.decode(name, part)
                else:
                    items = await processor.run(self._live_input.decode, name, part)
            except RequestError as error:
                run.end(error)
                raise
            self._write(name, items)
            return not run.ended

    async def end_input(self, *streams: str) -> None:
        """End the named client streams, or all of them. A fault in the last input ends the call."""
        async with self._turn:
            for name in [self._known(name) for name in streams] or list(self._open_streams):
                if name in self._open_streams:
                    self._open_streams.remove(name)
                    self._write(name, await self._held_input(name), End("stop"))

    def abort(self) -> None:
        self._delivery.close()

    @property
    def takes_input(self) -> bool:
        return bool(self._open_streams) and not self._run.ended

    def fail(self, error: RequestError) -> None:
        """End the call, for input that a frontend could not even read."""
        self._run.end(error)

    async def _held_input(self, stream: str) -> list[Any]:
        try:
            if self._live_input.holds_input(stream) and not self._run.ended:
                return await self._input_processor.run(self._live_input.finish, stream)
        except RequestError as error:
            self._run.end(error)
        except asyncio.CancelledError:
            # The stream could never end now.
            self.abort()
            raise
        return []

    def _write(self, stream: str, items: list[Any], end: End | None = None) -> None:
        if (items or end) and not self._run.ended:
            self._run.write(self._run.request.client_stream(stream), items, end)

    def _known(self, stream: str) -> str:
        if stream not in self._streams:
            raise BadRequest(describe_unknown("stream", stream, self._streams))
        return stream

    async def _chunks(self) -> AsyncGenerator[Any]:
        delivery, recorder, trace = self._delivery, self._recorder, self._run.trace
        measures_all = recorder and recorder.settings.measures_all
        try:
            yield None
            async with contextlib.aclosing(self._reply.chunks()) as chunks:
                async for chunk in chunks:
                    if delivery.error:
                        break
                    delivery.was_read, is_last = True, chunk.finish_reason
                    if recorder and trace:
                        trace.output_bytes += len(chunk.data)
                        if measures_all or is_last or not trace.first_chunks:
                            recorder.delivered(trace, chunk)
                        if is_last:
                            recorder.finished(trace)
                    yield chunk
                    if is_last:
                        return
            if delivery.error:
                raise delivery.error
        except BaseException as error:
            if recorder and trace:
                recorder.finished(trace, error)
            raise
        finally:
            delivery.close()


def _close_dropped(loop: asyncio.AbstractEventLoop, delivery: Delivery) -> None:
    # The collector calls this, from whichever thread it runs in.
    if not (delivery.error or loop.is_closed()):
        loop.call_soon_threadsafe(delivery.close)
