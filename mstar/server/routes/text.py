"""OpenAI's routes for text."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from fastapi import APIRouter, Request, Response

from mstar.api.fields import parse_json
from mstar.api.openai.completion import Completion
from mstar.api.openai.spoken_chat import chat_completion
from mstar.api.openai.text import TextCompletion
from mstar.api.responses.request import STATELESS
from mstar.api.responses.response import ModelResponse
from mstar.engine import Engine
from mstar.errors import RequestError
from mstar.server.bodies import read_body, read_json
from mstar.server.responses import Whole, named_events, server_sent

T = TypeVar("T")

# A larger body has files in it, which take too long to decode on the event loop.
_SMALL_BODY = 2**20

router = APIRouter(prefix="/v1")


@router.post("/chat/completions")
async def chat_completions(http: Request) -> Response:
    return _respond(await _parse_chat(http, chat_completion))


@router.post("/responses")
async def responses(http: Request) -> Response:
    task = await _parse_chat(http, ModelResponse)
    return named_events(task.events()) if task.stream else Whole(task.whole)


@router.api_route(
    "/responses/{rest:path}", methods=["GET", "POST", "DELETE"], include_in_schema=False
)
async def stored_response() -> Response:
    raise RequestError(f"{STATELESS}, and has only POST /v1/responses", 404)


@router.post("/completions")
async def completions(http: Request) -> Response:
    state = http.app.state
    return _respond(TextCompletion(state.engine, state.name, await read_json(http)))


async def _parse_chat(http: Request, parse: Callable[[Engine, str, Any], T]) -> T:
    state, body = http.app.state, await read_body(http)
    arguments = state.engine, state.name, parse_json(body, "the body")
    if len(body) > _SMALL_BODY:
        return await asyncio.to_thread(parse, *arguments)
    return parse(*arguments)


def _respond(task: Completion) -> Response:
    return server_sent(task.events()) if task.stream else Whole(task.whole)
