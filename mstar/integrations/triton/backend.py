"""The class that Triton's Python backend loads. It must run on numpy 1 as well as 2."""

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import gc
import json
import logging
import os
import shutil
import signal
import threading
from collections.abc import Coroutine
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import triton_python_backend_utils as pb_utils
import uvloop

from mstar.engine import Engine
from mstar.errors import ConfigError, StartupError
from mstar.integrations.kserve.service import Inference, Service
from mstar.integrations.triton.call_thread import CallThread
from mstar.integrations.triton.metrics import MetricsMirror
from mstar.integrations.triton.multi_lora import follow_multi_lora, read_multi_lora, with_adapters
from mstar.integrations.triton.parameters import ENGINE_MODEL, arguments_from, on_instance_device
from mstar.integrations.triton.relay import Relay, serve_relay
from mstar.integrations.triton.repository import CONFIG_FILE
from mstar.integrations.triton.responder import Responder
from mstar.integrations.uploads import bytes_in
from mstar.launch import resolve_launch
from mstar.processes import die_with_parent
from mstar.registry import find_family
from mstar.telemetry.logs import configure_logging, flush_logs
from mstar.telemetry.scope import HEADERS

log = logging.getLogger(__name__)

T = TypeVar("T")
_ROOMY_SHM_BYTES = 1 << 30
_LARGE_BYTES = 4 << 20


class TritonPythonModel:
    """Requests are answered on a loop in another thread, so `execute` never holds one up.

    The streaming model runs the engine. The unary one relays to it.
    """

    def initialize(self, args: dict[str, str]) -> None:
        # The stub's own way out hangs once Triton has been killed.
        die_with_parent()
        _check_tensors_survive()
        declared = json.loads(args["model_config"])
        parameters = {k: v["string_value"] for k, v in declared.get("parameters", {}).items()}
        self._decoupled = pb_utils.using_decoupled_model_transaction_policy(declared)
        self._open: set[concurrent.futures.Future[None]] = set()
        self._call_thread = CallThread()
        self._cleanup = contextlib.AsyncExitStack()
        self._loop = uvloop.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._service: Service | Relay
        try:
            if ENGINE_MODEL in parameters:
                self._service = Relay(parameters[ENGINE_MODEL])
            else:
                self._service = self._submit(self._start(args, declared, parameters)).result()
        except BaseException:
            self.finalize()
            raise
        # Later collections then skip the long-lived objects, and so cannot stall streams.
        gc.collect()
        gc.freeze()

    def is_ready(self) -> bool:
        """Newer Triton asks this for the model's readiness route."""
        return self._submit(self._service.health()).result() is None

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            responses = self._service.answer(inference := _inference(request))
            responder = Responder(request.get_response_sender(), self._call_thread, self._decoupled)
            answering = self._submit(responder.run(responses))
            self._open.add(answering)
            answering.add_done_callback(self._open.discard)
            if bytes_in(inference.inputs) > _LARGE_BYTES:
                # Copies would otherwise pile up faster than the loop can admit or refuse them.
                self._submit(asyncio.sleep(0.001)).result()

    def finalize(self) -> None:
        self._submit(self._cleanup.aclose()).result()
        concurrent.futures.wait(list(self._open), timeout=5)
        self._loop.call_soon_threadsafe(self._loop.stop)
        flush_logs()

    async def _start(
        self, args: dict[str, str], declared: dict[str, Any], parameters: dict[str, str]
    ) -> Service:
        if not self._decoupled:
            raise ConfigError("a model that runs an engine must be decoupled")
        arguments = arguments_from(parameters, Path(args["model_repository"], CONFIG_FILE))
        configure_logging(arguments.log_level, arguments.log_format)
        _warn_of_small_shm()
        launch = resolve_launch(arguments)
        if _count_instances(declared) > 1 and find_family(launch.config.model).client_streams:
            raise ConfigError("a live call must stay with one engine, so use one instance")
        device = int(args["model_instance_device_id"])
        config = on_instance_device(launch.config, args["model_instance_kind"], device)
        version = Path(args["model_repository"], args["model_version"])
        listed = read_multi_lora(version)
        config = with_adapters(config, listed)
        engine = dataclasses.replace(launch, config=config, name=args["model_name"]).engine()
        service = Service(await self._cleanup.enter_async_context(engine))
        await self._cleanup.enter_async_context(serve_relay(args["model_name"], service))
        if engine.metrics:
            labels = {"model": args["model_name"], "version": args["model_version"]}
            labels["model_instance"] = args["model_instance_name"]
            self._cleanup.callback(MetricsMirror(engine.metrics.collect, labels).close)
        if config.allow_runtime_lora:
            following = asyncio.create_task(follow_multi_lora(engine, version, listed))
            self._cleanup.callback(following.cancel)
        if arguments.stop_server_on_failure:
            self._cleanup.callback(asyncio.create_task(_stop_server_on_failure(engine)).cancel)
        return service

    def _submit(self, work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)


async def _stop_server_on_failure(engine: Engine) -> None:
    """Older Triton never asks `is_ready`, and would go on reporting good health."""
    await engine.wait_for_failure()
    os.kill(os.getppid(), signal.SIGTERM)


def _warn_of_small_shm() -> None:
    if (free := shutil.disk_usage("/dev/shm").free) < _ROOMY_SHM_BYTES:
        log.warning(
            "/dev/shm has %d MiB free. Triton passes the inputs and outputs of all open requests "
            "through it, and fails those that do not fit; give it 2 GiB, as with --shm-size=2g",
            free >> 20,
        )


def _count_instances(declared: dict[str, Any]) -> int:
    groups = declared["instance_group"]
    return sum(group["count"] * max(1, len(group.get("gpus", ()))) for group in groups)


def _inference(request: Any) -> Inference:
    # Copied, as Triton takes its memory back when `execute` returns.
    inputs = {tensor.name(): tensor.as_numpy().copy() for tensor in request.inputs()}
    parameters, flags = json.loads(request.parameters() or "{}"), request.flags()
    # The generate routes know nothing of sequences, and leave these among the parameters.
    named = parameters.pop("sequence_id", 0)
    starts, ends = (parameters.pop(f"sequence_{edge}", False) for edge in ("start", "end"))
    # Forwarded headers come as parameters, in the client's own capitals.
    headers = {k.lower(): str(parameters.pop(k)) for k in list(parameters) if k.lower() in HEADERS}
    # If Triton traces the request, its span is our parent. It ignores a caller's "not sampled".
    if not headers.get("traceparent", "").endswith("-00"):
        headers |= json.loads(request.trace().get_context() or "{}")
    return Inference(
        inputs,
        parameters,
        request.correlation_id() or (named if type(named) is int else str(named)),
        bool(starts or flags & pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START),
        bool(ends or flags & pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END),
        request_id=request.request_id(),
        headers=headers,
    )


def _check_tensors_survive() -> None:
    """Some Triton builds corrupt tensors under numpy 2, and give no error."""
    if np.__version__.startswith("1."):
        # It needs no probe, and this one would crash Triton 2.51.
        return
    probe = np.array([1, 2], np.int32)
    try:
        # Through DLPack the stub builds the array itself, as it does for a request's inputs.
        survived = np.array_equal(pb_utils.Tensor.from_dlpack("probe", probe).as_numpy(), probe)
    except Exception:
        survived = False
    if not survived:
        raise StartupError(
            f"this Triton does not work with numpy {np.__version__}; give it numpy<2"
        )
