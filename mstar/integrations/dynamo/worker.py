"""Registers the engine with Dynamo and serves until told to stop."""

import asyncio
import atexit
import contextlib
import gc
import logging
import os
import re
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path

from dynamo.runtime import DistributedRuntime, Endpoint

from mstar.api.models import named_adapters
from mstar.engine import Engine
from mstar.errors import BadRequest, StartupError
from mstar.integrations.dynamo.adapters import AdapterCards
from mstar.integrations.dynamo.events import publish_events
from mstar.integrations.dynamo.handlers import QuietStderr, as_handler
from mstar.integrations.dynamo.peers import closing_namespace, wait_for_matching_peers
from mstar.integrations.dynamo.roles import WorkerRole
from mstar.integrations.dynamo.surfaces import Surface, surfaces_of
from mstar.launch import DRAIN_SECONDS, Launch, Shutdown

log = logging.getLogger(__name__)

# Routers need a moment to learn that we have left, before we stop taking requests.
_DEREGISTER_SECONDS = 1


async def serve(
    launch: Launch, worker_role: WorkerRole, companion: Callable[[], Awaitable[None]] | None = None
) -> int:
    """`companion` starts once the model is registered. If it returns, that is a failure."""
    if launch.telemetry.metrics and os.environ.get("DYN_SYSTEM_PORT", "-1") == "-1":
        raise StartupError(
            "a Dynamo worker exports metrics on its system port; set DYN_SYSTEM_PORT"
        )
    if launch.config.allow_runtime_lora:
        # Without it the system port has no /v1/loras routes.
        os.environ["DYN_LORA_ENABLED"] = "true"
    shutdown = Shutdown()
    async with launch.engine(worker_role.engine_role) as engine:
        runtime = _connect()
        with (
            tempfile.TemporaryDirectory(prefix="mstar-template-") as folder,
            contextlib.redirect_stderr(QuietStderr()),
        ):
            surfaces = await surfaces_of(engine, launch.name, worker_role, Path(folder))
            # Dynamo's operator takes a worker's health from an endpoint called "generate".
            names = ["generate", *(surface.name for surface in surfaces[1:])]
            component = _component(launch.name, worker_role.role)
            endpoints = [runtime.endpoint(f"{component}.{name}") for name in names]
            has_tokens = surfaces[0].folder is not None
            # With a companion, the deployment is ours alone.
            if has_tokens and not companion:
                limits = surfaces[0].card["runtime_config"]
                matching = asyncio.create_task(wait_for_matching_peers(endpoints[0], limits))
                asked = await shutdown.wait(matching, engine.wait_for_failure())
                if asked or engine.health():
                    runtime.shutdown()
                    return 0 if asked else 1
                matching.result()
            if worker_role.publish_events and has_tokens:
                await publish_events(engine, endpoints[0])
            served = list(zip(endpoints, surfaces, strict=True))
            adapters = AdapterCards(engine, launch.name, served)
            try:
                # Before the model's own card, so that a frontend finds them all together.
                for adapter in named_adapters(engine):
                    await adapters.publish(adapter)
            except BadRequest as error:
                raise StartupError(str(error)) from None
            started = [await _start(engine, launch.name, *entry) for entry in served]
            if launch.config.allow_runtime_lora:
                for name, handler in adapters.handlers().items():
                    endpoints.append(runtime.endpoint(f"{component}.{name}"))
                    started.append(endpoints[-1].serve_endpoint(handler))
            serving = asyncio.gather(*started)
            if metrics := engine.metrics:
                callback = endpoints[0].metrics.register_prometheus_expfmt_callback
                callback(lambda: metrics.exposition().decode())
            # Later collections then skip the long-lived objects, and so cannot stall streams.
            gc.collect()
            gc.freeze()
            atexit.register(gc.unfreeze)
            peers = await endpoints[0].client()
            runtime.set_health_status(True)
            log.info("Registered %r with Dynamo", launch.name)
            companions = [companion()] if companion else []
            asked = await shutdown.wait(
                engine.wait_for_failure(), asyncio.shield(serving), *companions
            )
            runtime.set_health_status(False)
            is_last = set(peers.instance_ids()) <= {endpoints[0].connection_id()}
            ends_version = is_last and os.environ.get("DYN_NAMESPACE_WORKER_SUFFIX")
            async with contextlib.AsyncExitStack() as leaving:
                if asked and ends_version and worker_role.role == "aggregated":
                    spare = runtime.endpoint(f"{component}-leaving.generate")
                    await leaving.enter_async_context(closing_namespace(spare, launch.name))
                for endpoint in endpoints:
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


def _component(name: str, role: str) -> str:
    """Each model and role is a component of its own, so that requests never reach another."""
    namespace = os.environ.get("DYN_NAMESPACE", "dynamo")
    if suffix := os.environ.get("DYN_NAMESPACE_WORKER_SUFFIX"):
        namespace = f"{namespace}-{suffix}"
    component = re.sub("[^a-z0-9_-]", "-", name.lower())
    return f"{namespace}.{component}" + ("" if role == "aggregated" else f"-{role}")


async def _start(
    engine: Engine, name: str, endpoint: Endpoint, surface: Surface
) -> Awaitable[None]:
    """Registers a surface. What it returns ends when the endpoint has drained."""
    await surface.register(endpoint, name)
    handler = as_handler(engine, name, surface.translate)
    if surface.bidirectional:
        return endpoint.serve_bidirectional_endpoint(handler, graceful_shutdown=True)
    return endpoint.serve_endpoint(handler, graceful_shutdown=True)
