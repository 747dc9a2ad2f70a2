"""Carries a unary model's requests to the streaming model's engine, in another stub process.

Triton's own calls between models would each hold one of its 32 threads until the reply, and
2.51 cannot cancel them. This is a Unix socket, with one connection per request.
"""

import asyncio
import contextlib
import hashlib
import os
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from mstar.api.errors import as_request_error
from mstar.api.sockets import SocketWork
from mstar.errors import BadRequest, RequestError, StartupError
from mstar.integrations.kserve.service import Inference, Responses, Service
from mstar.integrations.kserve.signature import Tensors
from mstar.launch import DRAIN_SECONDS

_BACKLOG = 4096


class _Reply(Struct, array_like=True):
    outputs: Tensors
    status: int = 200
    reason: str = ""


@contextlib.asynccontextmanager
async def serve_relay(model: str, service: Service) -> AsyncIterator[None]:
    """Each instance of the model has a socket of its own, as has a version that replaces it.

    Leaving the block lets open requests finish: Triton counts them against the unary model only,
    and so would unload this one from under them.
    """
    working = SocketWork()

    async def converse(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            work = asyncio.create_task(_reply(service, await _read(reader, Inference | None)))
            hang_up = asyncio.create_task(reader.read(1))
            try:
                await asyncio.wait([work, hang_up], return_when=asyncio.FIRST_COMPLETED)
                if work.done():
                    await _write(writer, work.result())
            finally:
                work.cancel()
                hang_up.cancel()

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        working.start(converse(reader, writer))

    path = _claim_socket(_folder(model))
    server = await asyncio.start_unix_server(accept, path, backlog=_BACKLOG)
    try:
        yield
    finally:
        server.close()
        path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            path.parent.rmdir()
        await working.finish(DRAIN_SECONDS)


class Relay:
    """Stands in for the `Service` of the named model. Its instances take requests in turn."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._folder = _folder(model)
        self._turn = 0

    async def answer(self, inference: Inference) -> Responses:
        if np.any(inference.inputs.get("stream", False)):
            raise BadRequest(f"this model gives one response; stream from {self._model}")
        yield (await self._exchange(inference)).outputs, True

    async def health(self) -> str | None:
        try:
            await self._exchange(None)
        except RequestError as error:
            return str(error)
        return None

    async def _exchange(self, request: Inference | None) -> _Reply:
        reader, writer = await self._connect()
        try:
            await _write(writer, request)
            reply: _Reply = await _read(reader, _Reply)
        except (OSError, EOFError):
            raise RequestError(f"model {self._model!r} has stopped", 503) from None
        finally:
            writer.close()
        if reply.status != 200:
            raise RequestError(reply.reason, reply.status)
        return reply

    async def _connect(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        paths = sorted(self._folder.glob("*")) if _is_private(self._folder) else []
        first = self._turn = (self._turn + 1) % max(1, len(paths))
        for path in paths[first:] + paths[:first]:
            with contextlib.suppress(OSError):
                return await asyncio.open_unix_connection(path)
        raise RequestError(f"model {self._model!r}, whose engine answers, is not loaded", 503)


async def _reply(service: Service, request: Inference | None) -> _Reply:
    """None asks only whether the engine can serve."""
    try:
        if request is None:
            reason = await service.health()
            return _Reply({}, 503, reason) if reason else _Reply({})
        [(outputs, _)] = [response async for response in service.answer(request)]
        return _Reply(outputs)
    except Exception as failure:
        error = as_request_error(failure)
        return _Reply({}, error.status, str(error))


def _folder(model: str) -> Path:
    """Stubs are children of the server. Its start time tells containers with one /tmp apart."""
    server = os.getppid()
    started = Path(f"/proc/{server}/stat").read_text().rpartition(")")[2].split()[19]
    digest = hashlib.sha256(f"{started}/{model}".encode()).hexdigest()[:16]
    return Path(tempfile.gettempdir(), f"mstar-triton-{server}-{digest}")


def _is_private(folder: Path) -> bool:
    try:
        status = folder.lstat()
    except FileNotFoundError:
        return False
    return status.st_uid == os.getuid() and not status.st_mode & 0o077


def _claim_socket(folder: Path) -> Path:
    folder.mkdir(0o700, exist_ok=True)
    if not _is_private(folder):
        raise StartupError(f"{folder} is open to other users; remove it")
    for path in folder.iterdir():
        # Left by a stub that was killed.
        if not Path("/proc", path.name).exists():
            path.unlink(missing_ok=True)
    return folder / str(os.getpid())


async def _write(writer: asyncio.StreamWriter, message: Inference | _Reply | None) -> None:
    data = msgspec.msgpack.encode(message, enc_hook=_pack)
    writer.writelines([len(data).to_bytes(8), data])
    await writer.drain()


async def _read(reader: asyncio.StreamReader, shape: Any) -> Any:
    size = int.from_bytes(await reader.readexactly(8))
    return msgspec.msgpack.decode(await reader.readexactly(size), type=shape, dec_hook=_unpack)


def _pack(array: np.ndarray) -> tuple[str, tuple[int, ...], Any]:
    data = list(array.flat) if array.dtype == object else array.tobytes()
    return array.dtype.name, array.shape, data


def _unpack(_: type, packed: list[Any]) -> np.ndarray:
    dtype, shape, data = packed
    flat = np.array(data, object) if dtype == "object" else np.frombuffer(data, dtype)
    return flat.reshape(shape)
