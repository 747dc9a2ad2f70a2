"""OpenAI's routes for text."""

from typing import Any

from fastapi import APIRouter, Request, Response

from mstar.server.bodies import read_json
from mstar.server.responses import Whole, server_sent
from mstar.tasks.chat import ChatCompletion
from mstar.tasks.completion import Completion
from mstar.tasks.text import TextCompletion

router = APIRouter(prefix="/v1")


@router.get("/models")
async def models(http: Request) -> dict[str, Any]:
    state = http.app.state
    model = {"id": state.name, "object": "model", "created": state.created, "owned_by": "mstar"}
    return {"object": "list", "data": [model]}


@router.post("/chat/completions")
async def chat_completions(http: Request) -> Response:
    state = http.app.state
    return _respond(ChatCompletion(state.engine, state.name, await read_json(http)))


@router.post("/completions")
async def completions(http: Request) -> Response:
    state = http.app.state
    return _respond(TextCompletion(state.engine, state.name, await read_json(http)))


def _respond(task: Completion) -> Response:
    return server_sent(task.events()) if task.stream else Whole(task.whole)
