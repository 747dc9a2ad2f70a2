"""openpi's policy protocol, at the root: a robot sends observations and gets actions, in order."""

import asyncio
import contextlib
import logging
import time
from typing import Any

import numpy as np
from fastapi import APIRouter, Request, Response, WebSocket
from fastapi.responses import PlainTextResponse

from mstar.api.models import choose_adapter
from mstar.engine import Engine
from mstar.errors import BadRequest, RequestError
from mstar.graph import Policy
from mstar.protocol import GenerateRequest
from mstar.server.responses import error_response
from mstar.server.routes import openpi_codec
from mstar.server.routes.websocket import CLOSED
from mstar.server.socket_protocol import Incoming

log = logging.getLogger(__name__)
router = APIRouter()

# A smaller observation is read sooner than a thread could take it.
_INLINE_BYTES = 1 << 20
_MAX_OPTION_NUMBERS = 1 << 20


@router.get("/healthz")
async def health(http: Request) -> Response:
    reason = http.app.state.engine.health()
    return PlainTextResponse(f"{reason or 'OK'}\n", 503 if reason else 200)


@router.websocket("/")
async def serve_robot(socket: WebSocket) -> None:
    state = socket.app.state
    try:
        if not isinstance(policy := state.engine.model, Policy):
            raise RequestError("this model is not a robot's policy", 404)
        adapter = choose_adapter(state.engine, state.name, socket.query_params.get("model"))
    except RequestError as refusal:
        await socket.send_denial_response(error_response("/", refusal))
        return
    await socket.accept()
    with contextlib.suppress(*CLOSED):
        metadata = {"model": adapter or state.name} | policy.describe()
        await socket.send_bytes(openpi_codec.encode(metadata))
        await _Connection(socket, state.engine, policy, adapter).serve()


class _Connection:
    def __init__(
        self, socket: WebSocket, engine: Engine, policy: Policy, adapter: str | None
    ) -> None:
        self._socket = socket
        self._engine = engine
        self._policy = policy
        self._adapter = adapter
        self._work = socket.app.state.socket_work
        self._last_timing: dict[str, float] = {}

    async def serve(self) -> None:
        """Goes on reading during an answer, so that a robot which leaves aborts its request."""
        answering: asyncio.Task[None] | None = None
        try:
            while (event := await self._socket.receive())["type"] == "websocket.receive":
                with contextlib.ExitStack() as unanswered:
                    unanswered.callback((message := Incoming(event)).close)
                    if answering:
                        await answering
                    answering = self._work.start(self._answer(message.take()))
                    answering.add_done_callback(message.close)
                    unanswered.pop_all()
        finally:
            if answering:
                answering.cancel()

    async def _answer(self, frame: bytes | str) -> None:
        began = time.perf_counter()
        with contextlib.suppress(*CLOSED):
            try:
                with self._engine.request_scope():
                    actions = await self._infer(frame)
            except RequestError as error:
                # The client takes any text for an error.
                await self._socket.send_text(f"{error.status}: {error}")
                return
            timing = {"infer_ms": _ms_since(began)} | self._last_timing
            reply = {"actions": actions, "server_timing": timing}
            await self._socket.send_bytes(openpi_codec.encode(reply))
            self._last_timing = {"prev_total_ms": _ms_since(began)}

    async def _infer(self, frame: bytes | str) -> np.ndarray:
        self._work.admit()
        if len(frame) > _INLINE_BYTES:
            request = await asyncio.to_thread(self._request, frame)
        else:
            request = self._request(frame)
        [chunk] = [chunk async for chunk in self._engine.generate(request) if chunk.data]
        return np.frombuffer(chunk.data, "<f4").reshape(chunk.metadata["shape"])

    def _request(self, frame: bytes | str) -> GenerateRequest:
        observation = openpi_codec.decode(frame)
        try:
            request = self._policy.read_observation(observation)
        except RequestError:
            raise
        except Exception as error:
            # With no reply, the robot would wait for ever.
            log.exception("Reading an observation failed")
            raise RequestError(f"reading the observation failed: {error!r}") from error
        for name in observation.keys() & self._policy.options_type.__struct_fields__:
            request.options[name] = _plain(name, observation[name])
        request.adapter = self._adapter
        if isinstance(asked := observation.get("model"), str) and asked:
            request.adapter = choose_adapter(self._engine, self._socket.app.state.name, asked)
        return request


def _plain(name: str, value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    if not 0 < value.size <= _MAX_OPTION_NUMBERS:
        raise BadRequest(f"{name!r} may hold from 1 to {_MAX_OPTION_NUMBERS:,} numbers")
    return value.tolist()


def _ms_since(moment: float) -> float:
    return 1e3 * (time.perf_counter() - moment)
