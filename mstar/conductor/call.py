"""A submitted request, as its client holds it."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncGenerator
from typing import Any

from mstar.conductor.handoff import DividedRequest
from mstar.conductor.intake import Intake
from mstar.conductor.preparer import Preparer
from mstar.conductor.reply import Reply
from mstar.conductor.run import Run
from mstar.config.strict import describe_unknown
from mstar.errors import Aborted, BadRequest, RequestError
from mstar.protocol import Chunk, Media
from mstar.telemetry.recorder import Recorder
from mstar.telemetry.trace import Trace
from mstar.transport.messages import End


class LiveCall:
    """A request with open input. Read `chunks` while appending."""

    def __init__(
        self,
        run: Run,
        reply: Reply,
        streams: tuple[str, ...],
        intake: Intake,
        preparer: Preparer,
        recorder: Recorder | None,
    ) -> None:
        self._run = run
        self._reply = reply
        self._streams = streams
        self._open_streams = list(streams)
        self._intake = intake
        self._preparer = preparer
        self._recorder = recorder
        # Keeps input in the order given, though it is decoded in a pool.
        self._turn = asyncio.Lock()
        if recorder and run.trace:
            # A reply that is dropped unread counts as an abort.
            loop = asyncio.get_running_loop()
            weakref.finalize(self, _report_dropped, loop, recorder, run.trace).atexit = False

    @property
    def prompt_tokens(self) -> int:
        return self._run.prompt_tokens

    @property
    def _handoff(self) -> dict[str, Any]:
        """Once the reply has ended: what an engine in the encode or prefill role hands on."""
        request = self._run.request
        return (request.outgoing if isinstance(request, DividedRequest) else None) or {}

    def chunks(self) -> AsyncGenerator[Chunk]:
        """The reply. Closing the generator aborts the call."""
        if self._recorder and self._run.trace:
            return self._recorded_chunks(self._recorder, self._run.trace)
        return self._reply.chunks()

    async def append(self, part: str | Media, stream: str | None = None) -> bool:
        """Feed a client stream, by default the first, and restart the timeout.

        Input that comes too late is dropped, and gives False. Bad input ends the call and raises.
        """
        run, preparer = self._run, self._preparer
        async with self._turn:
            try:
                name = self._known(stream or self._streams[0])
                if run.ended or name not in self._open_streams:
                    return False
                if self._recorder and run.trace:
                    self._recorder.received(run.trace, part)
                self._intake.count(part)
                run.expire_after(preparer.timeout, preparer.timeout_reason)
                items = await preparer.run(self._intake.decode, name, part)
            except RequestError as error:
                run.end(error)
                raise
            self._write(name, items)
            return not run.ended

    async def end_input(self, *streams: str) -> None:
        """End the named client streams, or all of them."""
        async with self._turn:
            for name in [self._known(name) for name in streams] or list(self._open_streams):
                if name in self._open_streams:
                    self._open_streams.remove(name)
                    self._write(name, [], End("stop"))

    def abort(self) -> None:
        self._run.abort()

    def _write(self, stream: str, items: list[Any], end: End | None = None) -> None:
        if (items or end) and not self._run.ended:
            self._run.write(self._run.request.client_stream(stream), items, end)

    def _known(self, stream: str) -> str:
        if stream not in self._streams:
            raise BadRequest(describe_unknown("stream", stream, self._streams))
        return stream

    async def _recorded_chunks(self, recorder: Recorder, trace: Trace) -> AsyncGenerator[Chunk]:
        try:
            async with contextlib.aclosing(self._reply.chunks()) as chunks:
                async for chunk in chunks:
                    recorder.delivered(trace, chunk)
                    if chunk.finish_reason:
                        recorder.finished(trace)
                    yield chunk
        except BaseException as error:
            recorder.finished(trace, error)
            raise


def _report_dropped(loop: asyncio.AbstractEventLoop, recorder: Recorder, trace: Trace) -> None:
    # The collector calls this, from whichever thread it runs in.
    if not (trace.outcome or loop.is_closed()):
        loop.call_soon_threadsafe(recorder.finished, trace, Aborted())
