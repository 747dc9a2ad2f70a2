"""The class that Triton's Python backend loads. It must run on numpy 1 as well as 2."""

import asyncio
import concurrent.futures
import contextlib
import json
import logging
import os
import signal
import threading
from collections.abc import Coroutine
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import triton_python_backend_utils as pb_utils

from mstar.engine import Engine, load_config
from mstar.errors import RequestError, StartupError
from mstar.integrations.triton.repository import CONFIG_FILE, transport_from
from mstar.integrations.triton.translate import Inference
from mstar.launch import configure_logging

log = logging.getLogger(__name__)

T = TypeVar("T")
_FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
# Triton reports a cancellation only when asked.
_CANCEL_POLL_SECONDS = 0.2
# By name, since Triton adds its classes to pb_utils only after importing this module.
_ERROR_CODES = {400: "INVALID_ARG", 404: "NOT_FOUND", 499: "CANCELLED", 503: "UNAVAILABLE"}


class TritonPythonModel:
    """The engine runs on a thread of its own, so `execute` never holds up other requests."""

    def initialize(self, args: dict[str, str]) -> None:
        _check_tensors_survive()
        declared = json.loads(args["model_config"]).get("parameters", {})
        parameters = {key: value["string_value"] for key, value in declared.items()}
        configure_logging(parameters.get("log_level", "INFO"))
        self._engine = Engine(
            load_config(Path(args["model_repository"]) / CONFIG_FILE),
            timeout=float(parameters.get("timeout", 600)),
            cache_dir=Path(parameters["cache_dir"]) if "cache_dir" in parameters else None,
            transport=transport_from(parameters),
        )
        self._open: set[concurrent.futures.Future[None]] = set()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._submit(self._engine.start()).result()
        self._watch = None
        if parameters.get("stop_server_on_failure") == "true":
            self._watch = self._submit(self._stop_server_on_failure())

    def is_ready(self) -> bool:
        return self._engine.health() is None

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            inputs = {t.name(): t.as_numpy().reshape(-1).tolist() for t in request.inputs()}
            inference = Inference(self._engine, inputs, request.parameters())
            answering = self._submit(_answer(inference, request.get_response_sender()))
            self._open.add(answering)
            answering.add_done_callback(self._open.discard)

    def finalize(self) -> None:
        if self._watch:
            self._watch.cancel()
        self._submit(self._engine.close()).result()
        concurrent.futures.wait(list(self._open), timeout=5)
        self._loop.call_soon_threadsafe(self._loop.stop)

    async def _stop_server_on_failure(self) -> None:
        """Older Triton never asks `is_ready`, and would go on reporting good health."""
        await self._engine.wait_for_failure()
        os.kill(os.getppid(), signal.SIGTERM)

    def _submit(self, work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)


def _check_tensors_survive() -> None:
    """Some Triton builds corrupt tensors under numpy 2, and give no error."""
    try:
        survived = pb_utils.Tensor("probe", np.array([1, 2], np.int32)).as_numpy().tolist() == [
            1,
            2,
        ]
    except Exception:
        survived = False
    if not survived:
        raise StartupError(
            f"this Triton does not work with numpy {np.__version__}; give it numpy<2"
        )


async def _answer(inference: Inference, sender: Any) -> None:
    work = asyncio.create_task(_send_responses(inference, sender))
    while not (await asyncio.wait([work], timeout=_CANCEL_POLL_SECONDS))[0]:
        if sender.is_cancelled():
            work.cancel()
    if work.cancelled():
        sender.send(flags=_FINAL)
    elif error := work.exception():
        if not isinstance(error, RequestError):
            log.error("A Triton request failed", exc_info=error)
        code = getattr(
            pb_utils.TritonError, _ERROR_CODES.get(getattr(error, "status", 0), "INTERNAL")
        )
        sender.send(
            pb_utils.InferenceResponse(error=pb_utils.TritonError(str(error), code)), _FINAL
        )


async def _send_responses(inference: Inference, sender: Any) -> None:
    async with contextlib.aclosing(inference.responses()) as responses:
        async for outputs, last in responses:
            tensors = [pb_utils.Tensor(name, array) for name, array in outputs.items()]
            sender.send(pb_utils.InferenceResponse(tensors), _FINAL if last else 0)
