"""What the page needs to know of the served model."""

from collections import defaultdict
from typing import Any

from fastapi import APIRouter, Request
from msgspec import NODEFAULT, inspect

from mstar.api.models import named_adapters
from mstar.engine import Engine
from mstar.graph import Model, Options, Policy, Recogniser

router = APIRouter()

_PLAIN_KINDS = {
    inspect.IntType: "integer",
    inspect.FloatType: "number",
    inspect.StrType: "text",
    inspect.BoolType: "choice",
    inspect.LiteralType: "choice",
}


@router.get("/playground/model", include_in_schema=False)
async def describe(http: Request) -> dict[str, Any]:
    engine: Engine = http.app.state.engine
    model, options = engine.model, inspect.type_info(engine.model.options_type)
    assert isinstance(options, inspect.StructType)
    voices = getattr(model, "voices", None)
    return {
        "name": http.app.state.name,
        "adapters": list(named_adapters(engine)),
        "random_weights": model.checkpoint.random,
        "panels": panels_of(type(model)),
        "tasks": model.tasks,
        "inputs": model.input_modalities,
        "outputs": model.output_modalities,
        "policy": isinstance(model, Policy),
        "live": bool(model.client_streams),
        "voices": list(voices.names) if voices else [],
        "default_voice": voices.default if voices else None,
        "options": [_describe_option(field, model.options_type) for field in options.fields],
        "ranks": _describe_ranks(engine),
    }


def panels_of(family: type[Model]) -> list[str]:
    tasks, outputs = family.tasks, family.output_modalities
    offered = {
        # A recogniser's chat is only another way to ask for a transcript.
        "chat": "chat" in tasks and not issubclass(family, Recogniser),
        "transcribe": "transcription" in tasks,
        "speak": "speech" in tasks,
        "draw": "image" in outputs,
        "complete": "completions" in tasks,
    }
    offered["run"] = not any(offered.values()) or bool(set(outputs) - {"text", "audio", "image"})
    return [panel for panel, applies in offered.items() if applies]


def _describe_option(field: inspect.Field, options: type[Options]) -> dict[str, Any]:
    union = field.type.types if isinstance(field.type, inspect.UnionType) else (field.type,)
    first, *others = (kind for kind in union if not isinstance(kind, inspect.NoneType))
    return {
        "name": field.encode_name,
        "kind": "json" if others else _PLAIN_KINDS.get(type(first), "json"),
        "choices": getattr(first, "values", (True, False)),
        "default": None if field.default is NODEFAULT else field.default,
        "output": options.output_of(field.name),
    }


def _describe_ranks(engine: Engine) -> list[dict[str, Any]]:
    placement = engine.placement
    walks: defaultdict[tuple[int, str], list[str]] = defaultdict(list)
    for (node, walk), instances in placement.replicas.items():
        for instance in instances:
            for rank in instance.ranks:
                walks[rank, node].append(walk)
    return [
        {
            "rank": rank,
            "device": engine.devices[rank],
            "nodes": [
                {
                    "name": node,
                    "walks": walks[rank, node],
                    "tp_size": instance.tp_size,
                    "sp_size": instance.sp_size,
                }
                for node, instance in placement.hosted[rank].items()
            ],
        }
        for rank in placement.ranks
    ]
