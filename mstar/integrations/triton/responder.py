"""Sends one request's responses to Triton, and notices its cancellation."""

import asyncio
import contextlib
import re
import shutil
from pathlib import Path
from typing import Any

import triton_python_backend_utils as pb_utils

from mstar.api.errors import as_request_error
from mstar.errors import Aborted, RequestError
from mstar.integrations.kserve.service import Responses
from mstar.integrations.kserve.signature import Tensors
from mstar.integrations.triton.call_thread import CallThread
from mstar.integrations.uploads import bytes_in

# Triton reports a cancellation only when asked.
_CANCEL_POLL_SECONDS = 0.4
_CHECKED_BYTES = 1 << 20
# By name, since Triton adds its classes to pb_utils only after importing this module.
_ERROR_CODES = {
    400: "INVALID_ARG",
    404: "NOT_FOUND",
    409: "ALREADY_EXISTS",
    413: "INVALID_ARG",
    429: "UNAVAILABLE",
    499: "CANCELLED",
    503: "UNAVAILABLE",
    504: "UNAVAILABLE",
}


class Responder:
    """Only the call thread calls Triton, so no call can follow the final response."""

    def __init__(self, sender: Any, call_thread: CallThread, decoupled: bool) -> None:
        self._sender = sender
        self._call_thread = call_thread
        self._decoupled = decoupled

    async def run(self, responses: Responses) -> None:
        work = asyncio.create_task(self._send_all(responses))
        while not (await asyncio.wait([work], timeout=_CANCEL_POLL_SECONDS))[0]:
            if await self._call_thread.call(self._is_cancelled):
                work.cancel()
        if work.cancelled() and self._decoupled:
            await self._call_thread.call(self._send, None, True)
        elif error := Aborted() if work.cancelled() else work.exception():
            await self._call_thread.call(self._send, _failure(as_request_error(error)), True)

    async def _send_all(self, responses: Responses) -> None:
        async with contextlib.aclosing(responses):
            async for outputs, last in responses:
                _require_shared_memory(bytes_in(outputs))
                # Tokens that come in the meantime go out together next time.
                await self._call_thread.call(self._send, _response(outputs), last)

    def _is_cancelled(self) -> bool:
        return self._sender is not None and self._sender.is_cancelled()

    def _send(self, response: Any, last: bool) -> None:
        if self._sender is not None:
            self._sender.send(response, pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL * last)
            if last:
                self._sender = None


def _require_shared_memory(size: int) -> None:
    """If Triton cannot store a final response, its client hangs, since no error may follow."""
    if size < _CHECKED_BYTES:
        return
    # The stub's own region is already counted as used, and is mostly free.
    maps = Path("/proc/self/maps").read_text()
    regions = {Path(name) for name in re.findall(r"/dev/shm/triton\S+$", maps, re.MULTILINE)}
    room = shutil.disk_usage("/dev/shm").free + sum(path.stat().st_size for path in regions)
    if size + _CHECKED_BYTES > room:
        raise RequestError(f"a response of {size >> 20} MiB does not fit in Triton's shared memory")


def _response(outputs: Tensors) -> Any:
    return pb_utils.InferenceResponse([pb_utils.Tensor(*item) for item in outputs.items()])


def _failure(error: RequestError) -> Any:
    code = getattr(pb_utils.TritonError, _ERROR_CODES.get(error.status, "INTERNAL"))
    return pb_utils.InferenceResponse(error=pb_utils.TritonError(str(error), code))
