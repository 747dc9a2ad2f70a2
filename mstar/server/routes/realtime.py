"""WebSocket /v1/realtime."""

import contextlib
from collections.abc import AsyncIterator

import msgspec
from fastapi import APIRouter, WebSocket, WebSocketDisconnect

from mstar.api.fields import Json
from mstar.api.models import choose_adapter
from mstar.api.realtime.session import RealtimeSession, takes_realtime
from mstar.api.realtime.settings import is_duplex
from mstar.errors import BadRequest, RequestError
from mstar.graph import Model
from mstar.server.responses import error_response
from mstar.server.routes.websocket import CLOSED
from mstar.server.socket_protocol import Incoming

router = APIRouter()


@router.websocket("/v1/realtime")
async def realtime(socket: WebSocket) -> None:
    state, query = socket.app.state, socket.query_params
    try:
        answerer = choose_adapter(state.engine, state.name, query.get("model")) or state.name
        opening = _opening(state.engine.model, query.get("intent")) | {"model": answerer}
    except RequestError as error:
        await socket.send_denial_response(error_response(socket.url.path, error))
        return
    session = RealtimeSession(state.engine, state.name, opening, state.socket_work)
    # Browsers offer this, and hang up unless it is chosen.
    await socket.accept("realtime" if "realtime" in socket.scope["subprotocols"] else None)
    with contextlib.suppress(*CLOSED):
        async with contextlib.aclosing(session.events(_incoming(socket))) as events:
            async for event in events:
                await socket.send_text(msgspec.json.encode(event).decode())


def _opening(model: Model, intent: str | None) -> Json:
    if intent not in (None, "transcription"):
        raise BadRequest(f"unknown intent {intent!r:.40}; the only one is 'transcription'")
    if not takes_realtime(model):
        raise RequestError("this model neither transcribes nor takes live audio", 404)
    if is_duplex(model) and not intent:
        return {}
    if "transcription" not in model.tasks:
        raise RequestError("this model does not transcribe", 404)
    return {"type": "transcription", "audio": {"input": {"turn_detection": {"type": "server_vad"}}}}


async def _incoming(socket: WebSocket) -> AsyncIterator[str | bytes]:
    while (event := await socket.receive())["type"] == "websocket.receive":
        with contextlib.closing(Incoming(event)) as message:
            yield message.take()
    # Raised, since a plain end would let the replies run on.
    raise WebSocketDisconnect
