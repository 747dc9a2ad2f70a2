"""Registers the engine with Dynamo and serves until told to stop."""

import asyncio
import contextlib
import logging
import os
import re
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path

from dynamo.llm import ModelInput, ModelRuntimeConfig, ModelType, WorkerType, register_model
from dynamo.runtime import DistributedRuntime, Endpoint

from mstar.engine import Engine
from mstar.errors import StartupError
from mstar.integrations.dynamo.handlers import Handler, as_handler, text_chat, token_chat
from mstar.launch import DRAIN_SECONDS, Launch, Shutdown

log = logging.getLogger(__name__)

# Routers need a moment to learn that we have left, before we stop taking requests.
_DEREGISTER_SECONDS = 1


async def serve(launch: Launch, companion: Callable[[], Awaitable[None]] | None = None) -> int:
    """`companion` starts once the model is registered. If it returns, that is a failure."""
    shutdown = Shutdown()
    async with launch.engine() as engine:
        if "chat" not in engine.model.tasks:
            raise StartupError(f"Dynamo serves chat, which {launch.config.model!r} does not do")
        runtime = _connect()
        endpoint = runtime.endpoint(_endpoint_path(launch.name))
        with tempfile.TemporaryDirectory(prefix="mstar-template-") as folder:
            handler = await _register(engine, launch.name, endpoint, Path(folder))
            serving = asyncio.ensure_future(
                endpoint.serve_endpoint(handler, graceful_shutdown=True)
            )
            runtime.set_health_status(True)
            log.info("Registered %r with Dynamo", launch.name)
            companions = [companion()] if companion else []
            asked = await shutdown.wait(
                engine.wait_for_failure(), asyncio.shield(serving), *companions
            )
            runtime.set_health_status(False)
            await endpoint.unregister_endpoint_instance()
            await asyncio.sleep(_DEREGISTER_SECONDS)
            runtime.shutdown()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(serving, DRAIN_SECONDS)
    return 0 if asked else 1


def _connect() -> DistributedRuntime:
    discovery = os.environ.get("DYN_DISCOVERY_BACKEND", "etcd")
    try:
        return DistributedRuntime(
            asyncio.get_running_loop(),
            discovery,
            os.environ.get("DYN_REQUEST_PLANE", "tcp"),
            event_plane=os.environ.get("DYN_EVENT_PLANE"),
        )
    except Exception as error:
        raise StartupError(f"cannot join Dynamo through {discovery}: {error}") from error


def _endpoint_path(name: str) -> str:
    """Each model is a component of its own, so that one model's requests never reach another."""
    namespace = os.environ.get("DYN_NAMESPACE", "dynamo")
    if suffix := os.environ.get("DYN_NAMESPACE_WORKER_SUFFIX"):
        namespace = f"{namespace}-{suffix}"
    return f"{namespace}.{re.sub('[^a-z0-9_-]', '-', name.lower())}.generate"


async def _register(engine: Engine, name: str, endpoint: Endpoint, scratch: Path) -> Handler:
    model, role = engine.model, WorkerType.Aggregated
    if "audio" in model.input_modalities + model.output_modalities:
        # In token mode the frontend drops audio parts, so these models get the OpenAI body itself.
        await register_model(
            ModelInput.Text, ModelType.Chat, endpoint, name, name,
            worker_type=role, skip_model_assets=True,
        )  # fmt: skip
        return as_handler(engine, text_chat(engine, name))
    limits = ModelRuntimeConfig()
    limits.context_length = max(model.capacity.values())
    limits.max_num_seqs = engine.config.max_concurrent_requests
    surfaces, template_path = ModelType.Completions, None
    if template := model.tokenizer.chat_template:
        # Passed as a file, so that the frontend renders the very template that we would.
        template_path = scratch / "chat_template.jinja"
        template_path.write_text(template if isinstance(template, str) else template["default"])
        surfaces = ModelType.Chat | ModelType.Completions
    await register_model(
        ModelInput.Tokens, surfaces, endpoint, str(model.checkpoint.folder), name,
        worker_type=role, runtime_config=limits,
        custom_template_path=str(template_path) if template_path else None,
    )  # fmt: skip
    return as_handler(engine, token_chat(engine))
