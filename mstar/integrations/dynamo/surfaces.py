"""Which of Dynamo's surfaces a model gets, from what it declares."""

import hashlib
import os
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from dynamo.llm import (
    ModelInput,
    ModelRuntimeConfig,
    ModelType,
    RouterConfig,
    RouterMode,
    WorkerType,
    register_model,
)
from dynamo.runtime import Endpoint
from msgspec import json, msgpack

from mstar.api.fields import Json
from mstar.api.realtime.session import RealtimeSession, takes_realtime
from mstar.engine import Engine
from mstar.errors import StartupError, writing_to
from mstar.graph import Model, TextModel
from mstar.integrations.dynamo import media
from mstar.integrations.dynamo.peers import sign_card
from mstar.integrations.dynamo.roles import WorkerRole
from mstar.integrations.dynamo.tensors import tensor_config, tensors
from mstar.integrations.dynamo.text_mode import text_chat, text_completion
from mstar.integrations.dynamo.token_mode.handlers import TokenPrompts, hand_off, token_chat
from mstar.integrations.dynamo.token_mode.refusals import frontend_tokenizer, with_refusals
from mstar.integrations.dynamo.token_mode.template import chat_template
from mstar.integrations.kserve.service import Service
from mstar.processing.tokenizer_loader import has_tokenizer
from mstar.processing.transformers_cache import cache_folder

_CARD_SUFFIXES = (".json", ".jinja", ".txt", ".model")
_TEXT_SURFACES = (
    ("chat", ModelType.Chat, text_chat),
    ("completions", ModelType.Completions, text_completion),
)
# Dynamo's names for the parsers of our formats.
_TOOL_PARSERS = {
    "hermes": "hermes",
    "llama3": "llama3_json",
    "qwen_xml": "qwen3_coder",
    "mistral_list": "mistral",
    "mistral_args": "mistral",
}


@dataclass
class Surface:
    """A request does not say which surface it came by, so each has an endpoint of its own."""

    name: str
    model_input: ModelInput
    model_type: ModelType
    translate: Callable[[Any], AsyncGenerator[Json]]
    # Further arguments of `register_model`.
    card: dict[str, Any] = field(default_factory=dict)
    # Only token mode has files for the frontend to read.
    folder: Path | None = None
    # `translate` then gets a stream of events, not one request.
    bidirectional: bool = False

    async def register(self, endpoint: Endpoint, name: str, adapter: str | None = None) -> None:
        """Publishes the model's card, or an adapter's, which is the same but for its name."""
        path = str(self.folder or name)
        card: dict[str, Any] = {"worker_type": WorkerType.Aggregated, **self.card}
        if adapter:
            card |= {"lora_name": adapter, "base_model_path": path}
        if adapter and (tensors := card.get("tensor_model_config")):
            card["tensor_model_config"] = tensors | {"name": adapter}
        await register_model(self.model_input, self.model_type, endpoint, path, name, **card)


async def surfaces_of(
    engine: Engine, name: str, worker_role: WorkerRole, scratch: Path
) -> list[Surface]:
    """At least one. `scratch` is a folder that lasts as long as the worker."""
    model, text, found = engine.model, ModelInput.Text, []
    no_files = {"skip_model_assets": True}
    has_tokens = worker_role.mode == "token" and _takes_tokens(model)
    if worker_role.engine_role and not has_tokens:
        raise StartupError(
            "roles need Dynamo's token mode, "
            "which is for models that chat or complete with no audio"
        )
    if has_tokens:
        found.append(await _token_surface(engine, name, worker_role, scratch))
        if worker_role.role != "aggregated":
            return found
    for task, kind, handle in () if has_tokens else _TEXT_SURFACES:
        if task in model.tasks:
            found.append(Surface(task, text, kind, partial(handle, engine, name), no_files))
    if "speech" in model.tasks:
        speech = partial(media.speech, engine, name)
        found.append(Surface("speech", text, ModelType.Audios, speech, no_files))
    if "image" in model.output_modalities:
        images = partial(media.images, engine, name)
        found.append(Surface("images", text, ModelType.Images, images))
    if takes_realtime(model):

        def session(events: AsyncIterator[Json]) -> AsyncGenerator[Json]:
            return RealtimeSession(engine, name).events(events)

        found.append(Surface("realtime", text, ModelType.Realtime, session, bidirectional=True))
    if not found or set(model.output_modalities) - {"text", "audio", "image"}:
        card = {"tensor_model_config": tensor_config(engine, name)}
        translate = partial(tensors, Service(engine), name)
        found.append(Surface("tensors", ModelInput.Tensor, ModelType.TensorBased, translate, card))
    for surface in found if worker_role.publish_events else ():
        if not surface.folder:
            # A frontend that routes by the cache would otherwise refuse what has no tokens.
            surface.card = surface.card | {"router_config": RouterConfig(RouterMode.RoundRobin)}
    return found


def _takes_tokens(model: Model) -> bool:
    """In token mode the frontend drops audio parts, and it needs a tokenizer."""
    has_audio = "audio" in model.input_modalities + model.output_modalities
    writes = not {"chat", "completions"}.isdisjoint(model.tasks)
    return writes and not has_audio and has_tokenizer(model.tokenizer_files)


async def _token_surface(
    engine: Engine, name: str, worker_role: WorkerRole, scratch: Path
) -> Surface:
    model, limits = engine.model, ModelRuntimeConfig()
    limits.context_length = max(model.capacity.values())
    limits.max_num_seqs = engine.config.max_concurrent_requests
    if isinstance(model, TextModel) and (calls := model.call_format):
        limits.tool_call_parser = _TOOL_PARSERS[calls.style]
    if isinstance(model, TextModel) and model.reasoning_format:
        # It reads <think> tags, which `MistralRewriter` puts in the place of Mistral's.
        limits.reasoning_parser = "qwen3"
    card: dict[str, Any] = {"runtime_config": limits, **_worker_type(worker_role)}
    card["max_gpu_lora_count"] = engine.max_loras
    if worker_role.use_encoder:
        # Without it the frontend would skip the encode workers, and not say so.
        limits.set_engine_specific("encoder_result_handoff", "true")
    if worker_role.role != "encode":
        card["kv_cache_block_size"] = engine.page_size
        limits.total_kv_blocks = await engine.total_pages()
        if engine.config.max_batch_tokens:
            limits.max_num_batched_tokens = engine.config.max_batch_tokens
        limits.enable_local_indexer = worker_role.publish_events
    kinds = ModelType.Completions
    if template := chat_template(model):
        # Passed as a file, so that the frontend renders the very template that we would.
        path = scratch / "chat_template.jinja"
        path.write_text(template := with_refusals(template, model))
        card["custom_template_path"] = str(path)
        kinds = ModelType.Chat | ModelType.Completions
    prompts = TokenPrompts(model)
    translate = partial(token_chat, engine, name, prompts)
    if worker_role.role in ("encode", "prefill"):
        kinds = ModelType.Empty
        translate = partial(hand_off, engine, name, prompts, worker_role.role)
    folder, block = _lasting_folder(model), card.get("kv_cache_block_size")
    sign_card(limits, folder, template, limits.context_length, block, worker_role.use_encoder)
    return Surface("tokens", ModelInput.Tokens, kinds, translate, card, folder)


def _worker_type(worker_role: WorkerRole) -> dict[str, Any]:
    """The worker's type, and each set of other types that would make the model whole."""
    encode = [WorkerType.Encode] * worker_role.use_encoder
    kind, needs = {
        "aggregated": (WorkerType.Aggregated, [encode] if encode else None),
        "prefill": (WorkerType.Prefill, [[WorkerType.Decode, *encode]]),
        "decode": (WorkerType.Decode, [[WorkerType.Prefill]]),
        "encode": (
            WorkerType.Encode,
            [[WorkerType.Prefill, WorkerType.Decode], [WorkerType.Aggregated]],
        ),
    }[worker_role.role]
    return {"worker_type": kind, "needs": needs}


def _lasting_folder(model: Model) -> Path:
    """The files from which the frontend gets our tokens, in a folder named by their content.

    Dynamo turns away a worker whose folder has another path than its peers' do.
    """
    checkpoint, name = model.checkpoint, type(model).__name__
    paths = sorted(path for path in checkpoint.folder.iterdir() if path.suffix in _CARD_SUFFIXES)
    files = {path.name: path.read_bytes() for path in paths}
    config, settings = (
        checkpoint.read(file, dict) if file in files else {}
        for file in ("config.json", "tokenizer_config.json")
    )
    # Without these the frontend would not list the model.
    required = {"architectures": [name], "model_type": name.lower()}
    config |= {key: value for key, value in required.items() if not config.get(key)}
    ends = {"eos_token_id": model.end_tokens} if isinstance(model, TextModel) else {}
    settings |= model.tokenizer.special_tokens | {"added_tokens_decoder": {}}
    files |= {
        "config.json": json.encode(config | ends),
        "generation_config.json": json.encode(ends),
        "tokenizer.json": frontend_tokenizer(model).to_str().encode(),
        "tokenizer_config.json": json.encode(settings),
    }
    digest = hashlib.blake2b(msgpack.encode(files), digest_size=8).hexdigest()
    folder = cache_folder(os.environ) / "dynamo" / digest
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for file, content in files.items():
            (unfinished := folder / f".{uuid.uuid4()}").write_bytes(content)
            unfinished.replace(folder / file)
    return folder
