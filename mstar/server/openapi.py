"""The OpenAPI document, from the types that parse each body and the served model's options.

FastAPI cannot see those types, since the routes read their bodies themselves.
"""

from typing import Any

import msgspec
from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from msgspec import Struct, structs

from mstar.api.fields import Json
from mstar.api.foreign_fields import InertFields
from mstar.api.openai import transcription
from mstar.api.openai.chat import ChatBody
from mstar.api.openai.images import ImagesBody, ImageSources
from mstar.api.openai.speech import SpeechBody
from mstar.api.openai.spoken_chat import SpokenBody
from mstar.api.openai.text import TextBody
from mstar.api.options import TokenLimits
from mstar.api.responses.request import ResponsesBody
from mstar.api.tokenization import DetokenizeBody, TokenizeBody, takes_text_prompts
from mstar.graph import Model
from mstar.media.sound.writer import MEDIA_TYPES
from mstar.server.responses import OPENAI_STYLE_PATHS
from mstar.server.routes.generate import GenerateForm
from mstar.server.routes.models import LoadAdapter, UnloadAdapter

_JSON, _FORM, _EVENTS = "application/json", "multipart/form-data", "text/event-stream"
_REFERENCE = "#/components/schemas/{name}"
_FILE = {"type": "string", "format": "binary"}
_FILES = {"type": "array", "items": _FILE}
# Per route, the task or the output modality that it needs, and the types that it answers in.
_ROUTES = {
    "/generate": (None, [_JSON, "application/x-ndjson"]),
    "/metrics": (None, ["text/plain"]),
    "/healthz": (None, ["text/plain"]),
    "/v1/load_lora_adapter": (None, ["text/plain"]),
    "/v1/unload_lora_adapter": (None, ["text/plain"]),
    "/v1/chat/completions": ("chat", [_JSON, _EVENTS]),
    "/v1/completions": ("completions", [_JSON, _EVENTS]),
    "/v1/responses": ("chat", [_JSON, _EVENTS]),
    "/tokenize": ("tokens", [_JSON]),
    "/detokenize": ("tokens", [_JSON]),
    "/v1/audio/speech": ("speech", [*MEDIA_TYPES.values(), _EVENTS]),
    "/v1/audio/voices": ("speech", [_JSON]),
    "/v1/audio/transcriptions": ("transcription", [_JSON, "text/plain", _EVENTS]),
    "/v1/audio/translations": ("translation", [_JSON, "text/plain", _EVENTS]),
    "/v1/images/generations": ("image", [_JSON]),
    "/v1/images/edits": ("image", [_JSON]),
}


class Error(Struct):
    detail: str


class OpenAIFault(Struct):
    message: str
    type: str
    param: None
    code: str | None


class OpenAIError(Struct):
    error: OpenAIFault


def describe_api(app: FastAPI, open_paths: tuple[str, ...] | None) -> Json:
    """Routes that the model lacks are left out. With a key, `open_paths` are those needing none."""
    model: Model = app.state.engine.model
    document = get_openapi(title=app.title, version=app.version, routes=app.routes)
    offered = {
        None,
        *model.tasks,
        *model.output_modalities,
        *["tokens"] * takes_text_prompts(model),
    }
    schemas, bodies = _bodies(model)
    document["components"] = {"schemas": schemas}
    if open_paths is not None:
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    for path, operations in list(document["paths"].items()):
        needed, kinds = _ROUTES.get(path, (None, None))
        if needed not in offered:
            del document["paths"][path]
            continue
        for operation in operations.values():
            answer = operation["responses"]["200"]
            if kinds:
                answer["content"] = {kind: {} for kind in kinds}
            operation["responses"] = {"200": answer, "default": _failure(path)}
            if path in bodies:
                content = {kind: {"schema": _named(name)} for kind, name in bodies[path].items()}
                operation["requestBody"] = {"required": True, "content": content}
            if open_paths is not None and path not in open_paths:
                operation["security"] = [{"key": []}]
    return document


def _failure(path: str) -> Json:
    if path in ("/health", "/healthz"):
        return {"description": "The reason why the server cannot serve"}
    schema = _named("OpenAIError" if path.startswith(OPENAI_STYLE_PATHS) else "Error")
    return {"description": "The cause of the failure", "content": {_JSON: {"schema": schema}}}


def _bodies(model: Model) -> tuple[Json, dict[str, dict[str, str]]]:
    """The schemas, and per route the name of one for each type of body that it takes."""
    options = model.options_type
    common = InertFields, options
    speaks = {"text", "audio"} <= set(model.output_modalities)
    types = [
        _joined("ModelOptions", options),
        _joined("GenerateForm", GenerateForm),
        _joined("ChatRequest", *common, TokenLimits, SpokenBody if speaks else ChatBody),
        _joined("CompletionRequest", *common, TokenLimits, TextBody),
        _joined("ResponseRequest", *common, TokenLimits, ResponsesBody),
        _joined("TokenizeRequest", *common, ChatBody, TokenizeBody),
        _joined("DetokenizeRequest", InertFields, DetokenizeBody),
        _joined("SpeechRequest", *common, SpeechBody),
        _joined("RecordingForm", *common, transcription.TranscriptionForm),
        _joined("ImageRequest", *common, ImagesBody),
        _joined("ImageEditRequest", *common, ImagesBody, ImageSources),
        _joined("ImageEditForm", *common, ImagesBody),
    ]
    _, schemas = msgspec.json.schema_components(
        [*types, LoadAdapter, UnloadAdapter, Error, OpenAIError], ref_template=_REFERENCE
    )
    for schema in schemas.values():
        schema["additionalProperties"] = False
    _describe_forms(schemas)
    # It takes a prompt in place of the messages.
    del schemas["TokenizeRequest"]["required"]
    return schemas, {
        "/generate": {_FORM: "GenerateForm"},
        "/v1/chat/completions": {_JSON: "ChatRequest"},
        "/v1/completions": {_JSON: "CompletionRequest"},
        "/v1/responses": {_JSON: "ResponseRequest"},
        "/tokenize": {_JSON: "TokenizeRequest"},
        "/detokenize": {_JSON: "DetokenizeRequest"},
        "/v1/audio/speech": {_JSON: "SpeechRequest"},
        "/v1/audio/transcriptions": {_FORM: "RecordingForm"},
        "/v1/audio/translations": {_FORM: "RecordingForm"},
        "/v1/images/generations": {_JSON: "ImageRequest"},
        "/v1/images/edits": {_JSON: "ImageEditRequest", _FORM: "ImageEditForm"},
        "/v1/load_lora_adapter": {_JSON: "LoadAdapter"},
        "/v1/unload_lora_adapter": {_JSON: "UnloadAdapter"},
    }


def _describe_forms(schemas: Json) -> None:
    """What their types leave out: the uploads, and what some of the text must be."""
    fields = schemas["GenerateForm"]["properties"]
    fields["files"] = _FILES
    for name in ("input_modalities", "output_modalities", "model_kwargs"):
        fields[name] = {"type": "string", "default": fields[name]["default"]}
    fields["model_kwargs"] |= {"contentMediaType": _JSON, "contentSchema": _named("ModelOptions")}
    for form, name, upload in (
        ("RecordingForm", "file", _FILE),
        ("ImageEditForm", "image", _FILES),
    ):
        schemas[form]["properties"][name] = upload
        schemas[form]["required"].append(name)
    fields = schemas["RecordingForm"]["properties"]
    for name in transcription.SET_BY_FIELD:
        fields.pop(name, None)
    for name in ("include", "timestamp_granularities", "keywords", "languages"):
        fields[f"{name}[]"] = fields.pop(name)


def _joined(name: str, *parts: type[Struct]) -> type[Struct]:
    """One type with the fields of all. Of two with one name, the later counts."""
    fields: dict[str, Any] = {}
    for part in parts:
        for own in structs.fields(part):
            defaults = {"default": own.default, "default_factory": own.default_factory}
            fields[own.name] = own.name, own.type, msgspec.field(**defaults)
    return msgspec.defstruct(name, fields.values(), kw_only=True)


def _named(name: str) -> Json:
    return {"$ref": _REFERENCE.format(name=name)}
