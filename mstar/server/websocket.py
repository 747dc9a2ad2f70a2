"""WebSocket /generate/ws: requests pipelined on one connection, in JSON or msgpack."""

import asyncio
import contextlib
import secrets
from typing import Any

import msgspec
from fastapi import APIRouter, WebSocket, WebSocketDisconnect
from msgspec import Struct, field

from mstar.config.strict import convert
from mstar.engine import Engine
from mstar.errors import BadRequest, RequestError
from mstar.protocol import GenerateRequest
from mstar.server.bodies import parse_options
from mstar.tasks.prompt import comma_list, describe_chunk, user_turn

router = APIRouter()

MAX_OPEN_REQUESTS = 256


class _File(Struct):
    data: bytes
    name: str = ""


class _Asked(Struct):
    text: str = ""
    files: list[_File] = field(default_factory=list)
    input_modalities: str | list[str] = ""
    output_modalities: str | list[str] = ""
    streaming: bool = True
    model_kwargs: str | dict[str, Any] = "{}"
    request_id: str = ""
    end_input: bool = True


@router.websocket("/generate/ws")
async def generate_over_socket(socket: WebSocket) -> None:
    await socket.accept()
    await _Connection(socket, socket.app.state.engine, socket.app.state.socket_work).serve()


class SocketWork:
    """The open requests of all sockets. uvicorn closes a socket without waiting for them."""

    def __init__(self) -> None:
        self.tasks: set[asyncio.Task[None]] = set()
        self.is_closing = False

    async def finish(self, seconds: float) -> None:
        self.is_closing = True
        if self.tasks:
            await asyncio.wait(self.tasks, timeout=seconds)


class _Connection:
    def __init__(self, socket: WebSocket, engine: Engine, work: SocketWork) -> None:
        self._work = work
        self._socket = socket
        self._engine = engine
        self._answering: set[asyncio.Task[None]] = set()
        # Requests start in the order sent, however long each takes to prepare.
        self._turn = asyncio.Lock()

    async def serve(self) -> None:
        try:
            while (event := await self._socket.receive())["type"] == "websocket.receive":
                frame = event["bytes"] if event.get("text") is None else event["text"]
                if self._work.is_closing:
                    await self._answer(frame, "the server is shutting down")
                elif len(self._answering) >= MAX_OPEN_REQUESTS:
                    await self._answer(
                        frame, f"a socket may have {MAX_OPEN_REQUESTS} requests open"
                    )
                else:
                    task = asyncio.create_task(self._answer(frame))
                    for tasks in (self._answering, self._work.tasks):
                        tasks.add(task)
                        task.add_done_callback(tasks.discard)
        finally:
            for task in self._answering:
                task.cancel()

    async def _answer(self, frame: str | bytes, refusal: str = "") -> None:
        request_id: Any = None

        async def send(reply: dict[str, Any]) -> None:
            reply = {"request_id": request_id, **reply}
            if isinstance(frame, bytes):
                await self._socket.send_bytes(msgspec.msgpack.encode(reply))
            else:
                await self._socket.send_text(msgspec.json.encode(reply).decode())

        # Sending on a socket that has just closed raises either of these.
        with contextlib.suppress(WebSocketDisconnect, RuntimeError):
            try:
                fields = _decode(frame)
                request_id = fields.get("request_id") or secrets.token_hex(16)
                fields["request_id"] = request_id
                if refusal:
                    raise RequestError(refusal, 503)
                asked = convert(fields, _Asked, BadRequest)
                async with self._turn:
                    call = await self._engine.submit(self._request(asked))
                async with contextlib.aclosing(call.chunks()) as chunks:
                    if asked.streaming:
                        async for chunk in chunks:
                            await send(describe_chunk(chunk))
                    else:
                        for chunk in [chunk async for chunk in chunks]:
                            await send(describe_chunk(chunk))
            except RequestError as error:
                await send({"error": str(error), "status": error.status})
            else:
                await send({"finish": True})

    def _request(self, asked: _Asked) -> GenerateRequest:
        if not asked.end_input:
            raise BadRequest("this route takes whole requests, so end_input cannot be false")
        files = [(file.name, file.data) for file in asked.files]
        accepted = self._engine.model.input_modalities
        return GenerateRequest(
            messages=[user_turn(asked.text, files, comma_list(asked.input_modalities), accepted)],
            output_modalities=comma_list(asked.output_modalities),
            options=parse_options(asked.model_kwargs),
            request_id=asked.request_id,
        )


def _decode(frame: str | bytes) -> dict[str, Any]:
    try:
        if isinstance(frame, bytes):
            fields = msgspec.msgpack.decode(frame, type=dict[str, Any])
        else:
            fields = msgspec.json.decode(frame, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        kind = "a msgpack map" if isinstance(frame, bytes) else "a JSON object"
        raise BadRequest(f"the message is not {kind}: {error}") from None
    return {name: value for name, value in fields.items() if value is not None}
