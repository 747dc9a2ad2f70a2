"""vLLM's routes from text to token ids and back."""

import functools

from fastapi import APIRouter, Request, Response

from mstar.api import tokenization
from mstar.server.bodies import read_json
from mstar.server.responses import Whole

router = APIRouter()


@router.post("/tokenize")
async def tokenize(http: Request) -> Response:
    arguments = http.app.state.engine, http.app.state.name, await read_json(http)
    return Whole(functools.partial(tokenization.tokenize, *arguments))


@router.post("/detokenize")
async def detokenize(http: Request) -> Response:
    arguments = http.app.state.engine, http.app.state.name, await read_json(http)
    return Whole(functools.partial(tokenization.detokenize, *arguments))
