"""OpenAI's routes for text."""

import asyncio

from fastapi import APIRouter, Request, Response

from mstar.api.fields import parse_json
from mstar.api.openai.completion import Completion
from mstar.api.openai.spoken_chat import chat_completion
from mstar.api.openai.text import TextCompletion
from mstar.server.bodies import read_body, read_json
from mstar.server.responses import Whole, server_sent

# A larger body has files in it, which take too long to decode on the event loop.
_SMALL_BODY = 2**20

router = APIRouter(prefix="/v1")


@router.post("/chat/completions")
async def chat_completions(http: Request) -> Response:
    state, body = http.app.state, await read_body(http)
    arguments = state.engine, state.name, parse_json(body, "the body")
    if len(body) > _SMALL_BODY:
        return _respond(await asyncio.to_thread(chat_completion, *arguments))
    return _respond(chat_completion(*arguments))


@router.post("/completions")
async def completions(http: Request) -> Response:
    state = http.app.state
    return _respond(TextCompletion(state.engine, state.name, await read_json(http)))


def _respond(task: Completion) -> Response:
    return server_sent(task.events()) if task.stream else Whole(task.whole)
