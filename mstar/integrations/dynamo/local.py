"""Dynamo's frontend and our worker on one machine, with no etcd or NATS."""

import asyncio
import importlib.util
import json
import logging
import os
import sys
import tempfile
from collections.abc import Callable

from mstar.errors import StartupError
from mstar.integrations.child import child_process, exited, stop, wait_until_serving
from mstar.integrations.dynamo.roles import WorkerRole
from mstar.integrations.kserve.signature import gives_only_arrays
from mstar.launch import Launch, bind
from mstar.registry import find_family
from mstar.telemetry.logs import logs_json
from mstar.telemetry.spans import chosen_exporter

log = logging.getLogger(__name__)

_LISTING_SECONDS = 60
_LOOPBACK_ONLY = (
    "DYN_TCP_RPC_HOST",
    "DYN_TCP_RESPONSE_STREAM_HOST",
    "DYN_EVENT_PLANE_HOST",
    "DYN_SYSTEM_HOST",
)


def require_packages(*modules: str) -> None:
    part = "dynamo-frontend" if "dynamo.frontend" in modules else "dynamo"
    for module in modules:
        if not (importlib.util.find_spec("dynamo") and importlib.util.find_spec(module)):
            raise StartupError(f"{module} is not installed; run 'mstar install {part}'")


def local_environment(discovery_folder: str) -> dict[str, str]:
    """What the frontend and the worker must both be told."""
    return dict.fromkeys(_LOOPBACK_ONLY, "127.0.0.1") | {
        "DYN_DISCOVERY_BACKEND": "file",
        "DYN_FILE_KV": discovery_folder,
        "DYN_REQUEST_PLANE": "tcp",
        "DYN_EVENT_PLANE": "zmq",
        # Its default is below the frontend's limit on bodies, and is reported with no reason.
        "DYN_TCP_MAX_MESSAGE_SIZE": os.environ.get("DYN_TCP_MAX_MESSAGE_SIZE", str(128 << 20)),
    }


def _frontend_flags(launch: Launch, host: str, port: int) -> tuple[list[str], int]:
    """And the port on which the frontend lists its models."""
    flags = ["--http-host", host, "--http-port", str(port)]
    if not gives_only_arrays(find_family(launch.config.model)):
        return flags, port
    if host != "0.0.0.0":
        raise StartupError(
            "Dynamo serves this model's arrays only through its KServe frontend, which listens on "
            f"every interface and not on {host} alone; pass --host 0.0.0.0 if that is safe here"
        )
    return [*flags, "--kserve-grpc-server", "--grpc-metrics-port", str(port + 2)], port + 2


async def serve(
    launch: Launch, host: str, port: int, mode: str, on_ready: Callable[[], None]
) -> int:
    require_packages("dynamo.runtime", "dynamo.frontend")
    flags, listing_port = _frontend_flags(launch, host, port)
    for used in {port, listing_port}:
        bind(host, used).close()
    with tempfile.TemporaryDirectory(prefix="mstar-dynamo-") as folder:
        os.environ.update(local_environment(folder))
        os.environ.setdefault("DYN_LOG", "warn,mm_routing=error,request_span=warn")
        # The frontend reads the tokenizer from this machine's disk.
        os.environ.setdefault("DYN_SELF_HOST_METADATA", "0")
        # Without this a streamed request gets its 200 before we can refuse it.
        os.environ.setdefault("DYN_HTTP_PRE_COMMIT_ERROR_PEEK_MS", "200")
        # After its usual 5 s, a burst of large requests would have the worker taken for dead.
        os.environ.setdefault("DYN_TCP_REQUEST_TIMEOUT", "60")
        if logs_json() or chosen_exporter():
            # Without the second, Dynamo gives a worker neither traceparent nor X-Request-Id.
            os.environ["DYN_LOGGING_CONSOLE_FORMAT"] = "jsonl" if logs_json() else "readable"
            os.environ["DYN_LOGGING_JSONL"] = "1"
        frontend_environment = dict(os.environ)
        uses = {
            "The mstar_* metrics": launch.telemetry.metrics,
            "The /v1/loras routes": launch.config.allow_runtime_lora,
        }
        if any(uses.values()) and "DYN_SYSTEM_PORT" not in os.environ:
            bind(host, port + 1).close()
            os.environ.update(DYN_SYSTEM_HOST=host, DYN_SYSTEM_PORT=str(port + 1))
            for use in filter(uses.get, uses):
                log.info("%s are on port %d", use, port + 1)
        # Dynamo reads those variables as it is imported.
        from mstar.integrations.dynamo import worker

        command = [sys.executable, "-m", "dynamo.frontend", *flags]
        with child_process(command, frontend_environment, grace=5) as frontend:

            async def watch_frontend() -> None:
                gone.cancel()
                try:
                    async with asyncio.timeout(_LISTING_SECONDS):
                        await wait_until_serving(
                            frontend, host, listing_port, "/v1/models", json.dumps(launch.name)
                        )
                except (TimeoutError, StartupError):
                    log.error("Dynamo's frontend did not list the model; its log above says why")
                    return
                on_ready()
                await exited(frontend)

            def interrupt_loading(_: object) -> None:
                if not gone.cancelled():
                    loading.reschedule(0)

            # Until `watch_frontend` starts, the frontend's exit interrupts the loading.
            gone = asyncio.ensure_future(exited(frontend))
            try:
                async with asyncio.timeout(None) as loading:
                    gone.add_done_callback(interrupt_loading)
                    status = await worker.serve(launch, WorkerRole(mode=mode), watch_frontend)
            except TimeoutError:
                if not loading.expired():
                    raise
                reason = f"the frontend exited with status {frontend.returncode}; see above"
                raise StartupError(reason) from None
            finally:
                gone.cancel()
            if status:
                stop(frontend)
            return status
