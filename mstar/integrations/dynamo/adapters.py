"""Adapters as Dynamo knows them: a model card each, and endpoints that load and unload them."""

import asyncio
import os
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from typing import Annotated, Any

from dynamo.llm import LoRADownloader, lora_name_to_id, unregister_model
from dynamo.runtime import Endpoint
from msgspec import Meta, Struct

from mstar.api.errors import as_request_error
from mstar.api.fields import Json
from mstar.api.models import check_adapter_name, named_adapters, require_model
from mstar.config.strict import convert
from mstar.engine import Engine
from mstar.errors import BadRequest
from mstar.integrations.dynamo.surfaces import Surface


class _Named(Struct):
    lora_name: Annotated[str, Meta(min_length=1)]


class _Source(Struct):
    uri: str


class _Load(_Named):
    source: _Source


class AdapterCards:
    """Keeps a card for each of the engine's adapters on each of its surfaces."""

    def __init__(
        self, engine: Engine, name: str, surfaces: Sequence[tuple[Endpoint, Surface]]
    ) -> None:
        self._engine = engine
        self._name = name
        # The frontend opens no Realtime session under an adapter's name.
        self._surfaces = [entry for entry in surfaces if not entry[1].bidirectional]
        self._changing = asyncio.Lock()

    async def publish(self, adapter: str) -> None:
        try:
            for endpoint, surface in self._surfaces:
                await surface.register(endpoint, self._name, adapter)
        except Exception as error:
            hint = "names that differ only in case or punctuation are the same to it"
            raise BadRequest(f"Dynamo refused the adapter {adapter!r} ({hint}): {error}") from None

    def handlers(self) -> dict[str, Callable[[Any], AsyncGenerator[Json]]]:
        """By the names of the endpoints that Dynamo's /v1/loras routes call."""
        actions = {"load_lora": self._load, "unload_lora": self._unload, "list_loras": self._list}
        return {endpoint: _with_status(action) for endpoint, action in actions.items()}

    async def _load(self, request: Json) -> Json:
        asked, engine = convert(request, _Load, BadRequest), self._engine
        check_adapter_name(self._name, adapter := asked.lora_name)
        folder = await _download(asked.source.uri)
        swaps = os.environ.get("DYN_LORA_HOTSWAP_ENABLED", "").lower() in ("1", "true", "yes", "on")
        async with self._changing:
            held = engine.adapters.get(adapter)
            # Dynamo's operator repeats its requests, and expects success.
            if swaps or held != folder:
                await engine.load_adapter(adapter, folder, replace=swaps)
            if held is None:
                try:
                    await self.publish(adapter)
                except BadRequest:
                    await engine.unload_adapter(adapter)
                    raise
        return _outcome(adapter, "loaded")

    async def _unload(self, request: Json) -> Json:
        adapter = convert(request, _Named, BadRequest).lora_name
        check_adapter_name(self._name, adapter)
        async with self._changing:
            require_model(self._engine, self._name, adapter)
            # First, so that routers stop sending its requests.
            for endpoint, _ in self._surfaces:
                await unregister_model(endpoint, lora_name=adapter)
            await self._engine.unload_adapter(adapter)
        return _outcome(adapter, "unloaded")

    async def _list(self, _: Json) -> Json:
        ids = {adapter: lora_name_to_id(adapter) for adapter in named_adapters(self._engine)}
        return {"loras": ids, "count": len(ids)}


def _with_status(
    action: Callable[[Json], Awaitable[Json]],
) -> Callable[[Any], AsyncGenerator[Json]]:
    async def handle(request: Any) -> AsyncGenerator[Json]:
        try:
            reply = {"status": "success"} | await action(request)
        except Exception as error:
            reply = {"status": "error", "message": str(as_request_error(error))}
        yield reply

    return handle


async def _download(uri: str) -> str:
    try:
        return await LoRADownloader().download_if_needed(uri)
    except Exception as error:
        raise BadRequest(f"cannot fetch {uri!r}: {error}") from None


def _outcome(adapter: str, state: str) -> Json:
    message = f"LoRA adapter {adapter!r} is {state}"
    return {"message": message, "lora_name": adapter, "lora_id": lora_name_to_id(adapter)}
