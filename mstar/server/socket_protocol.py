"""A WebSocket whose messages count toward `upload_memory_mb`, and that has deadlines."""

import asyncio
import zlib
from collections.abc import Generator
from typing import Any

from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import Frame
from websockets.http11 import Request
from websockets.protocol import State
from websockets.streams import StreamReader

from mstar.errors import RequestError
from mstar.server.connections import BODY_SECONDS, SweptProtocol
from mstar.server.inflating import MESSAGE_END, Inflater
from mstar.server.responses import holding_unsent
from mstar.server.uploads import FREE_BYTES, Upload

# A large `websocket.receive` event has its `Upload` under this key. The route closes it.
UPLOAD = "mstar.upload"
# A `websocket.send` event may have a whole frame, in pieces, under this key.
FRAME = "mstar.frame"
_DAMAGED, _BAD_TEXT, _TOO_SLOW, _TOO_BIG, _TRY_LATER = 1002, 1007, 1008, 1009, 1013
# What inflates to more passes through the disk, since joining it would take twice the memory.
_JOINED_BYTES = 16 << 20


class _Reader(StreamReader):
    # The length of the payload that is arriving, or of a frame's few opening bytes.
    awaited = 0

    def read_exact(self, n: int) -> Generator[None, None, bytearray]:
        self.awaited = n
        return super().read_exact(n)


class SocketProtocol(SweptProtocol, WebSocketsSansIOProtocol):
    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        # The library's parser is already waiting on its own reader.
        self.conn.reader = self._reader = _Reader()
        self.conn.parser = self.conn.parse()
        next(self.conn.parser)
        self._uploads = self.config.app.state.uploads
        self._arriving: Upload | None = None
        self._queued: set[Upload] = set()
        self._inflater: Inflater | None = None
        # They wait for memory: for a frame that has begun to arrive, and for a whole message.
        self._claiming: asyncio.Task[None] | None = None
        self._loading: asyncio.Task[Any] | None = None

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._drop_uploads()

    def handle_connect(self, event: Request) -> None:
        super().handle_connect(event)
        if self.conn.extensions:
            self._inflater = Inflater(*self.conn.extensions)
            self.conn.extensions = [self._inflater]

    def handle_events(self) -> None:
        last = self.conn.events[-1] if self.conn.events else None
        super().handle_events()
        if isinstance(last, Frame):
            # The library's parser keeps it for as long as the client is quiet.
            last.data = b""

    def data_received(self, data: bytes) -> None:
        self.connection.received += len(data)
        super().data_received(data)
        awaited = self._reader.awaited
        # A frame takes no room while an earlier message may still need it.
        is_halted = self._claiming or self.read_paused or self.close_sent
        if (self.frames or awaited > FREE_BYTES) and not is_halted:
            if not self.connection.awaited:
                self.connection.expect("body")
            upload = self._keep_frames()
            if upload and not upload.memory.resize(upload.in_memory + awaited):
                self._claiming = self.loop.create_task(self._claim(upload, awaited))
                self.transport.pause_reading()

    def send_receive_event_to_app(self) -> None:
        self.connection.expect(None)
        inflater = self._inflater
        inflater = inflater if inflater and inflater.are_deflated.popleft() else None
        is_small = not self._arriving and sum(map(len, self.frames)) <= FREE_BYTES
        # Messages share the inflater's state, so none may pass one that waits.
        if inflater and is_small and not self._queued:
            data = inflater.at_once(b"".join(self.frames), FREE_BYTES)
            if data is not None:
                self.frames, inflater = [data], None
        if self.close_sent or (is_small and not inflater):
            super().send_receive_event_to_app()
        elif upload := self._keep_frames():
            self._arriving = None
            self._queued.add(upload)
            event: Any = {UPLOAD: (upload, self.curr_msg_data_type, inflater)}
            self.queue.put_nowait(event)
            self.read_paused = True
            self.transport.pause_reading()

    async def receive(self) -> Any:
        event: Any = await self.queue.get()
        if UPLOAD in event:
            loading = self._loading = self.loop.create_task(self._load(*event[UPLOAD]))
            await asyncio.wait([loading])
            self._loading = None
            if loading.cancelled() or not (event := loading.result()):
                return {"type": "websocket.disconnect", "code": 1006}
        if self.read_paused and self.queue.empty():
            self.read_paused = False
            self._resume()
        return event

    async def send(self, message: Any) -> None:
        if not self.connection.awaited:
            self.connection.waited = 0
        # All senders wake together, and would all write.
        while not self.writable.is_set():
            with holding_unsent(self.scope, len(message.get("bytes") or message.get("text") or "")):
                await self.writable.wait()
        if FRAME in message and self.conn.state is State.OPEN and not self.transport.is_closing():
            self.transport.writelines(message[FRAME])
            # Its request is not over before the client has taken it.
            await self.writable.wait()
        else:
            await super().send(message)

    def keepalive_timeout(self) -> None:
        if self._claiming or self._queued:
            # The pong is behind a message that we have yet to read.
            self.pong_timer = self.loop.call_later(BODY_SECONDS, self.keepalive_timeout)
        else:
            super().keepalive_timeout()

    def close_if_late(self) -> str | None:
        connection = self.connection
        if self.transport.is_closing():
            if connection.stalled > BODY_SECONDS:
                self.transport.abort()
        elif self._claiming or self.read_paused:
            connection.waited = 0
        elif connection.awaited and connection.waited > BODY_SECONDS:
            self._fail(_TOO_SLOW, reason := "a message arrived too slowly")
            return reason
        return None

    def idleness(self) -> tuple[int, float] | None:
        """After every idle HTTP connection, since a socket may be waiting for a reply."""
        return (0, self.connection.waited) if self.connection.waited > 1 else None

    def _keep_frames(self) -> Upload | None:
        """Moves the frames so far into the message's upload. None if that has failed."""
        upload = self._arriving = self._arriving or Upload(self._uploads)
        if frames := self.frames:
            self.frames = []
            try:
                if not upload.add(b"".join(frames)) or upload.is_on_disk:
                    upload.spill()
            except RequestError as error:
                self._fail(_TRY_LATER, str(error))
                return None
        return upload

    async def _claim(self, upload: Upload, size: int) -> None:
        try:
            await upload.reserve(size)
        except RequestError as error:
            self._fail(_TRY_LATER, str(error))
        self._claiming = None
        self._resume()

    async def _load(self, upload: Upload, kind: str, inflater: Inflater | None) -> Any:
        """The message's event. None if the socket has closed."""
        if upload not in self._queued:
            return None
        try:
            if inflater:
                upload = await self._inflate(upload, inflater)
            if upload.is_on_disk:
                await upload.reserve(upload.size)
            data = await upload.read(upload.size)
            content = data.decode() if kind == "text" else data
            self._queued.remove(upload)
            return {"type": "websocket.receive", kind: content, UPLOAD: upload}
        except RequestError as error:
            self._fail(_TOO_BIG if error.status == 413 else _TRY_LATER, str(error))
        except UnicodeDecodeError:
            self._fail(_BAD_TEXT, "the text is not UTF-8")
        except zlib.error:
            self._fail(_DAMAGED, "decompression failed")
        return None

    async def _inflate(self, deflated: Upload, inflater: Inflater) -> Upload:
        self._queued.add(upload := Upload(self._uploads))

        async def add(data: bytes) -> None:
            for piece in inflater.in_steps(data):
                if upload.size + len(piece) > self.config.ws_max_size:
                    raise RequestError("the message is over MSTAR_MAX_BODY_MB", 413)
                if not upload.add(piece) or upload.in_memory > _JOINED_BYTES:
                    await upload.spill_in_thread()
                await asyncio.sleep(0)

        while data := await deflated.read():
            await add(data)
        await add(MESSAGE_END)
        inflater.end_message()
        deflated.close()
        self._queued.remove(deflated)
        if upload.is_on_disk:
            await upload.spill_in_thread()
        return upload

    def _resume(self) -> None:
        if not (self._claiming or self.read_paused or self.transport.is_closing()):
            self.transport.resume_reading()

    def _fail(self, code: int, reason: str) -> None:
        self._drop_uploads()
        if not self.transport.is_closing():
            self.conn.fail(code, reason)
            self.handle_parser_exception()

    def _drop_uploads(self) -> None:
        for task in filter(None, (self._claiming, self._loading)):
            task.cancel()
        for upload in filter(None, (self._arriving, *self._queued)):
            upload.close()
        self._arriving, self._queued = None, set()


class Incoming:
    """A client's message. `take` it, and `close` it when the work that it asks for has ended."""

    def __init__(self, event: Any) -> None:
        self._upload: Upload | None = event.pop(UPLOAD, None)
        text = event.pop("text", None)
        self._data: str | bytes = event.pop("bytes") if text is None else text

    def take(self) -> str | bytes:
        """A socket that then goes quiet keeps no reference to it."""
        data, self._data = self._data, b""
        return data

    def close(self, *_: object) -> None:
        if self._upload:
            self._upload.close()
