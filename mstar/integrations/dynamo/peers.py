"""Joins and leaves a model's other workers so that a rolling update loses no request."""

import asyncio
import contextlib
import hashlib
import json
import logging
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

from dynamo.llm import (
    FpmEventSubscriber,
    ModelInput,
    ModelRuntimeConfig,
    ModelType,
    RouterConfig,
    RouterMode,
    WorkerType,
    register_model,
    unregister_model,
)
from dynamo.llm.exceptions import EngineShutdown
from dynamo.runtime import Endpoint

log = logging.getLogger(__name__)

_KEY = "mstar_card"
# Discovery does not say when it has listed everyone, so the first look waits this long too.
_POLL_SECONDS = 0.5
# For the frontend to hear that a namespace is closing, and to finish tokenizing.
_NOTICE_SECONDS = 2


def sign_card(limits: ModelRuntimeConfig, *compared: object) -> None:
    """Dynamo's own checksum is not open to Python, so we publish one of what goes into it."""
    digest = hashlib.blake2b(repr(compared).encode(), digest_size=8).hexdigest()
    limits.set_engine_specific(_KEY, json.dumps(digest))


async def wait_for_matching_peers(endpoint: Endpoint, limits: ModelRuntimeConfig) -> None:
    """Returns once no worker with another card is registered.

    The frontend uses only the workers whose card matches the first one's. It does not tell the
    others, which would pass their probes while an update removed the useful workers.
    """
    ours, has_warned = limits.get_engine_specific(_KEY), False
    # Only the planner's subscriber gives Python the cards.
    subscriber = FpmEventSubscriber(endpoint)
    subscriber.start_tracking()
    try:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            cards = map(json.loads, subscriber.get_model_cards().values())
            theirs = [card["runtime_config"] for card in cards if card["model_input"] == "Tokens"]
            if all(config.get("runtime_data", {}).get(_KEY) == ours for config in theirs):
                return
            if not has_warned:
                has_warned = True
                log.error(
                    "Other workers serve this model with another config.json, tokenizer, chat "
                    "template, context length, page size or cache folder, so Dynamo would reject "
                    "this one. It stays unready until they leave. To serve beside them, give it "
                    "another DYN_NAMESPACE_WORKER_SUFFIX."
                )
    finally:
        subscriber.shutdown()


@contextlib.asynccontextmanager
async def closing_namespace(spare: Endpoint, name: str) -> AsyncIterator[None]:
    """For its last worker, whose leaving would fail the requests that are being tokenized.

    The frontend picks a namespace before that, and a worker afterwards. It passes over a namespace
    that lacks a role, so we declare a need for one.
    """
    await register_model(
        ModelInput.Text,
        ModelType.Chat,
        spare,
        name,
        name,
        skip_model_assets=True,
        worker_type=WorkerType.Decode,
        needs=[[WorkerType.Prefill]],
        router_config=RouterConfig(RouterMode.RoundRobin),
    )
    # A need counts only while its endpoint is served. The runtime's shutdown ends that.
    asyncio.ensure_future(spare.serve_endpoint(_refuse))  # noqa: RUF006
    await asyncio.sleep(_NOTICE_SECONDS)
    yield
    await unregister_model(spare)


async def _refuse(_: Any) -> AsyncGenerator[None]:
    raise EngineShutdown("the worker is leaving")
    yield
