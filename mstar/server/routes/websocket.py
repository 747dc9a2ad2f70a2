"""WebSocket /generate/ws: requests and live calls on one connection, in JSON or msgpack."""

import asyncio
import contextlib
import secrets
from dataclasses import dataclass, field
from typing import Any

from fastapi import APIRouter, WebSocket, WebSocketDisconnect

from mstar.api.fields import Json, parse_message
from mstar.api.generate import describe_chunk
from mstar.api.sockets import SocketWork, track
from mstar.config.strict import convert
from mstar.engine import Engine, LiveCall
from mstar.errors import BadRequest, RequestError
from mstar.protocol import GenerateRequest
from mstar.server.large_frames import send_json, send_msgpack
from mstar.server.responses import holding_unsent
from mstar.server.routes.websocket_messages import Append, Opening, is_append, opens_call
from mstar.server.socket_protocol import Incoming

router = APIRouter()

MAX_OPEN_REQUESTS = 256
# With more waiting, the socket is not read, and so the client must wait too.
_MAX_WAITING_APPENDS = 64
# The most that one token's alternatives take in memory.
_LOGPROB_BYTES = 2560
# Sending on a socket that has just closed raises either of these.
CLOSED = (WebSocketDisconnect, RuntimeError)


@router.websocket("/generate/ws")
async def generate_over_socket(socket: WebSocket) -> None:
    await socket.accept()
    await _Connection(socket, socket.app.state.engine, socket.app.state.socket_work).serve()


@dataclass
class _Sender:
    """Answers a message in its own encoding."""

    socket: WebSocket
    is_binary: bool
    request_id: Any = None

    async def send(self, reply: Json) -> None:
        reply = {"request_id": self.request_id, **reply}
        if self.is_binary:
            await send_msgpack(self.socket, reply)
        else:
            await send_json(self.socket, reply)

    async def fail(self, error: RequestError) -> None:
        await self.send({"error": str(error), "status": error.status})

    async def drop_append(self) -> None:
        reason = "the input was dropped: no call on this socket is open to it"
        await self.send({"append": True, "error": reason})


@dataclass
class _Live:
    # None until it has opened, and for good if it was refused.
    call: LiveCall | None = None
    options: Json = field(default_factory=dict)
    # Its messages take effect in the order sent.
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)


class _Connection:
    def __init__(self, socket: WebSocket, engine: Engine, work: SocketWork) -> None:
        self._work = work
        self._socket = socket
        self._engine = engine
        self._answering: set[asyncio.Task[None]] = set()
        self._appending: set[asyncio.Task[None]] = set()
        self._live: dict[str, _Live] = {}
        # Requests start in the order sent, however long each takes to prepare.
        self._turn = asyncio.Lock()

    async def serve(self) -> None:
        try:
            with contextlib.suppress(*CLOSED):
                while (event := await self._socket.receive())["type"] == "websocket.receive":
                    await self._take(Incoming(event))
                    if len(self._appending) >= _MAX_WAITING_APPENDS:
                        await asyncio.wait(self._appending, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in self._answering | self._appending:
                task.cancel()

    async def _take(self, message: Incoming) -> None:
        frame, task = message.take(), None
        sender = _Sender(self._socket, isinstance(frame, bytes))
        try:
            fields = parse_message(frame, msgpack=sender.is_binary)
            sender.request_id = fields.get("request_id")
            if not is_append(fields):
                task = track(self._answering, self._start(fields, sender))
            elif not isinstance(sender.request_id, str):
                raise BadRequest("an append needs the request_id of its call")
            elif live := self._live.get(sender.request_id):
                task = asyncio.create_task(self._append(live, fields, sender))
                track(self._appending, task)
            else:
                await sender.drop_append()
        except RequestError as error:
            named = sender.request_id if isinstance(sender.request_id, str) else None
            with self._engine.request_scope(named) as refused:
                refused.fail(error.status)
            await sender.fail(error)
        finally:
            if task:
                task.add_done_callback(message.close)
            else:
                message.close()

    def _start(self, fields: Json, sender: _Sender) -> asyncio.Task[None]:
        is_live = opens_call(fields, self._engine.model)
        if is_live and not self._engine.model.client_streams:
            raise BadRequest("this model takes no live input, so end_input can only be true")
        if is_live and not sender.request_id:
            raise BadRequest("a live call needs a request_id; for a whole request, set end_input")
        sender.request_id = sender.request_id or secrets.token_hex(16)
        self._work.admit()
        if len(self._answering) >= MAX_OPEN_REQUESTS:
            raise RequestError(f"a socket may have {MAX_OPEN_REQUESTS} requests open", 503)
        if isinstance(sender.request_id, str) and sender.request_id in self._live:
            raise RequestError(f"request {sender.request_id!r} is still in flight", 409)
        asked = convert(fields | {"request_id": sender.request_id}, Opening, BadRequest)
        if is_live:
            self._live[asked.request_id] = _Live()
        return self._work.start(self._answer(asked, self._live.get(asked.request_id), sender))

    async def _answer(self, asked: Opening, live: _Live | None, sender: _Sender) -> None:
        with contextlib.suppress(*CLOSED):
            try:
                try:
                    with self._engine.request_scope(asked.request_id):
                        call = await (self._open(asked, live) if live else self._submit(asked))
                    await self._relay(call, asked.streaming, sender)
                finally:
                    if live:
                        del self._live[asked.request_id]
                        if live.call:
                            live.call.abort()
            except RequestError as error:
                await sender.fail(error)
            else:
                await sender.send({"finish": True})

    async def _relay(self, call: LiveCall, streaming: bool, sender: _Sender) -> None:
        async with contextlib.aclosing(call.chunks()) as chunks:
            if streaming:
                async for chunk in chunks:
                    await sender.send(describe_chunk(chunk))
                return
            whole = [chunk async for chunk in chunks]
        size = sum(len(chunk.data) + _LOGPROB_BYTES * len(chunk.logprobs) for chunk in whole)
        with self._engine.keeping_place(), holding_unsent(self._socket.scope, size):
            for chunk in whole:
                await asyncio.sleep(0)
                await sender.send(describe_chunk(chunk))

    def _request(self, asked: Opening) -> GenerateRequest:
        return asked.request(self._engine, self._socket.app.state.name, asked.uploads)

    async def _submit(self, asked: Opening) -> LiveCall:
        async with self._turn:
            return await self._engine.submit(self._request(asked))

    async def _open(self, asked: Opening, live: _Live) -> LiveCall:
        async with live.turn, self._turn:
            request = self._request(asked)
            live.call, live.options = await self._engine.open_call(request), request.options
            await _end_input(live.call, asked.end_input)
            return live.call

    async def _append(self, live: _Live, fields: Json, sender: _Sender) -> None:
        async with live.turn:
            call = live.call
            if call and call.takes_input and await self._feed(call, live.options, fields):
                return
            with contextlib.suppress(*CLOSED):
                await sender.drop_append()

    async def _feed(self, call: LiveCall, options: Json, fields: Json) -> bool:
        """False if any of it came too late. A fault ends the call, whose reply then names it."""
        try:
            message = convert(fields, Append, BadRequest)
            taken = [
                await call.append(part, stream)
                for part, stream in message.parts(self._engine.model, options)
            ]
            await _end_input(call, message.ends)
        except RequestError as error:
            call.fail(error)
            return True
        return all(taken)


async def _end_input(call: LiveCall, streams: list[str] | bool) -> None:
    if streams:
        await call.end_input(*(streams if isinstance(streams, list) else ()))
