"""Live calls, each on a WebSocket of its own."""

import asyncio
import contextlib
import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Coroutine, Iterator
from typing import Any, Generic, TypeVar

import httpx
import msgspec
from websockets.asyncio import client as async_sockets
from websockets.exceptions import ConnectionClosed, InvalidHandshake, InvalidStatus
from websockets.sync import client as sockets

from mstar.client import forms, replies
from mstar.client.forms import Files
from mstar.client.results import Event, to_event
from mstar.errors import RequestError

_MESSAGE_TOO_BIG = 1009

Socket = TypeVar("Socket")
# What sending gives: nothing, or a coroutine to await.
Sent = TypeVar("Sent")


class _Call(ABC, Generic[Socket, Sent]):
    """What the two kinds share: the messages, and the state that the replies give."""

    def __init__(self, socket: Socket, request_id: str, timeout: float | None) -> None:
        self._socket = socket
        self.request_id = request_id
        # Set at the end of the reply.
        self.finish_reason: str | None = None
        self.usage: dict[str, int] | None = None
        # How many appends the server has said came too late.
        self.dropped = 0
        self._timeout = timeout
        self._is_over = False

    def append(
        self,
        audio: Files = None,
        *,
        text: str | None = None,
        images: Files = None,
        video: Files = None,
        stream: str | None = None,
    ) -> Sent:
        given = _fields(audio=audio, text=text, images=images, video=video)
        for file in given["files"]:
            file["stream"] = stream
        return self._send({"request_id": self.request_id, "append": given})

    def end_input(self, *streams: str) -> Sent:
        return self._send({"request_id": self.request_id, "end_input": list(streams) or True})

    @abstractmethod
    def _send(self, message: dict[str, Any]) -> Sent: ...

    def _read(self, frame: str | bytes) -> Event | None:
        reply = json.loads(frame)
        if reply.get("append"):
            self.dropped += 1
            return None
        self._is_over = "modality" not in reply
        if "error" in reply:
            raise RequestError(reply["error"], reply["status"])
        if self._is_over:
            return None
        self.finish_reason = reply["metadata"].get("finish_reason")
        self.usage = reply["metadata"].get("usage")
        return to_event(reply)


class Call(_Call[sockets.ClientConnection, None]):
    """One thread may append while another iterates over the events."""

    def poll(self) -> Iterator[Event]:
        """The events that have arrived, without waiting for more."""
        with _translated(), contextlib.suppress(TimeoutError):
            yield from self._events(0)

    def __iter__(self) -> Iterator[Event]:
        with _translated():
            yield from self._events(self._timeout)

    def _events(self, timeout: float | None) -> Iterator[Event]:
        while not self._is_over:
            if event := self._read(self._socket.recv(timeout)):
                yield event

    def _send(self, message: dict[str, Any]) -> None:
        with _translated():
            self._socket.send(msgspec.json.encode(message), text=True)


class AsyncCall(_Call[async_sockets.ClientConnection, Coroutine[Any, Any, None]]):
    """One task may append while another iterates over the events."""

    async def __aiter__(self) -> AsyncIterator[Event]:
        with _translated():
            while not self._is_over:
                if event := self._read(await asyncio.wait_for(self._socket.recv(), self._timeout)):
                    yield event

    async def _send(self, message: dict[str, Any]) -> None:
        with _translated():
            await self._socket.send(msgspec.json.encode(message), text=True)


@contextlib.contextmanager
def open_call(http: httpx.Client, request: dict[str, Any]) -> Iterator[Call]:
    opening = _opening(request)
    with contextlib.ExitStack() as stack:
        with _translated():
            socket = stack.enter_context(sockets.connect(**_connection(http)))
        call = Call(socket, opening["request_id"], http.timeout.read)
        call._send(opening)
        yield call


@contextlib.asynccontextmanager
async def open_async_call(
    http: httpx.AsyncClient, request: dict[str, Any]
) -> AsyncIterator[AsyncCall]:
    opening = await asyncio.to_thread(_opening, request)
    with _translated():
        socket = await async_sockets.connect(**_connection(http))
    async with socket:
        call = AsyncCall(socket, opening["request_id"], http.timeout.read)
        await call._send(opening)
        yield call


def _connection(http: httpx.Client | httpx.AsyncClient) -> dict[str, Any]:
    url, key = http.base_url.join("generate/ws"), http.headers.get("authorization")
    return {
        "uri": str(url.copy_with(scheme=url.scheme.replace("http", "ws"))),
        "additional_headers": {"Authorization": key} if key else {},
        "open_timeout": http.timeout.connect,
        "compression": None,
        # With no limits, a caller may send everything before it reads.
        "max_size": None,
        "max_queue": None,
    }


def _opening(request: dict[str, Any]) -> dict[str, Any]:
    fields = _fields(**request)
    request_id = fields.get("request_id") or secrets.token_hex(16)
    return fields | {"request_id": request_id, "end_input": False}


def _fields(**request: Any) -> dict[str, Any]:
    parts = forms.form(**request)
    files = [{"name": name, "data": data} for key, (name, data) in parts if key == "files"]
    return {key: value for key, (_, value) in parts} | {"files": files}


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    """Failures as the client's other methods raise them."""
    try:
        yield
    except InvalidStatus as error:
        refusal = httpx.Response(error.response.status_code, content=bytes(error.response.body))
        raise replies.refusal(refusal) from None
    except ConnectionClosed as error:
        if error.rcvd and error.rcvd.code == _MESSAGE_TOO_BIG:
            raise RequestError("a message is over the server's MSTAR_MAX_BODY_MB", 413) from error
        raise RequestError(replies.CUT_OFF, 502) from error
    except TimeoutError as error:
        raise httpx.ReadTimeout("the server sent nothing in time") from error
    except (OSError, InvalidHandshake) as error:
        raise httpx.ConnectError(str(error)) from error
