"""OpenAI's list of models, and vLLM's routes that load and unload adapters."""

from typing import Annotated

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from msgspec import Meta, Struct

from mstar.api.fields import Json, given_fields
from mstar.api.models import check_adapter_name, named_adapters
from mstar.api.tokenization import takes_text_prompts
from mstar.config.strict import convert, describe_unknown
from mstar.errors import BadRequest, NotFound
from mstar.server.bodies import read_json

router = APIRouter(prefix="/v1")
# Only for a server with `allow_runtime_lora`.
adapter_router = APIRouter(prefix="/v1")

_Text = Annotated[str, Meta(min_length=1, max_length=4096)]


class LoadAdapter(Struct):
    lora_name: _Text
    lora_path: _Text
    load_inplace: bool = False


class UnloadAdapter(Struct):
    lora_name: _Text
    # vLLM takes it too, and also goes by the name alone.
    lora_int_id: int | None = None


@router.get("/models")
async def models(http: Request) -> Json:
    return {"object": "list", "data": list(_cards(http).values())}


@router.get("/models/{name:path}")
async def model(http: Request, name: str) -> Json:
    if name not in (cards := _cards(http)):
        raise NotFound(describe_unknown("model", name, cards))
    return cards[name]


@adapter_router.post("/load_lora_adapter")
async def load_lora_adapter(http: Request) -> Response:
    state, body = http.app.state, convert(await _fields(http), LoadAdapter, BadRequest)
    check_adapter_name(state.name, body.lora_name)
    await state.engine.load_adapter(body.lora_name, body.lora_path, replace=body.load_inplace)
    return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")


@adapter_router.post("/unload_lora_adapter")
async def unload_lora_adapter(http: Request) -> Response:
    body = convert(await _fields(http), UnloadAdapter, BadRequest)
    await http.app.state.engine.unload_adapter(body.lora_name)
    return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")


async def _fields(http: Request) -> Json:
    return given_fields(await read_json(http))


def _cards(http: Request) -> dict[str, Json]:
    state = http.app.state
    shared = {"object": "model", "created": state.created, "owned_by": "mstar"}
    if takes_text_prompts(state.engine.model):
        shared["max_model_len"] = state.engine.max_model_len
    cards = {state.name: {"id": state.name, **shared, "root": state.name, "parent": None}}
    for adapter, source in named_adapters(state.engine).items():
        cards[adapter] = {"id": adapter, **shared, "root": source, "parent": state.name}
    return cards
