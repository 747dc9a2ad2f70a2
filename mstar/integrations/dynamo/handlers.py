"""What every surface shares: cancellation, error types and the model's own options."""

import asyncio
import contextlib
import io
import sys
import threading
from collections.abc import AsyncGenerator, Callable
from typing import Any

from dynamo.llm.exceptions import EngineShutdown, HttpError, InvalidArgument

from mstar.api.errors import as_request_error
from mstar.api.fields import Json
from mstar.api.models import require_model
from mstar.engine import Engine
from mstar.errors import RequestError
from mstar.integrations.uploads import within_upload_memory

Handler = Callable[[Any, Any], AsyncGenerator[Json]]


def as_handler(
    engine: Engine, name: str, translate: Callable[[Any], AsyncGenerator[Json]]
) -> Handler:
    """Adds cancellation and Dynamo's error types."""

    async def handle(request: Any, context: Any) -> AsyncGenerator[Json]:
        # Dynamo does not interrupt a handler whose client has gone, so the work runs beside it.
        replies: asyncio.Queue[Json | None] = asyncio.Queue(1)

        async def produce() -> None:
            is_session, headers = not isinstance(request, dict), context.trace_headers() or {}
            with (
                engine.request_scope(context.id(), headers=headers, session=is_session),
                within_upload_memory(engine, request),
            ):
                if not is_session:
                    # Another worker may have an adapter that we lack, so no other name will do.
                    require_model(engine, name, request.get("model"))
                async with contextlib.aclosing(translate(request)) as events:
                    async for event in events:
                        await replies.put(event)

        work = asyncio.create_task(produce())
        stopped = context.async_killed_or_stopped()
        stopped.add_done_callback(lambda _: work.cancel())
        # With a reply still queued there is no need to wake the loop below: it checks `work`.
        work.add_done_callback(lambda _: None if replies.full() else replies.put_nowait(None))
        try:
            while not (work.done() and replies.empty()) and (reply := await replies.get()):
                yield reply
            if not work.cancelled() and (error := work.exception()):
                # Dynamo prints what we raise with its causes, and takes a ValueError for a 400.
                raise _for_dynamo(as_request_error(error), engine) from None
        finally:
            work.cancel()
            stopped.cancel()

    return handle


class QuietStderr(io.TextIOBase):
    """For `sys.stderr`, to which Dynamo's threads print every error that a handler raises.

    Those quote input, and are not JSON. The request has its line in the log already.
    """

    def write(self, text: str) -> int:
        if threading.current_thread() is threading.main_thread():
            print(text, end="", file=sys.__stderr__, flush=True)
        return len(text)


def _for_dynamo(error: RequestError, engine: Engine) -> Exception:
    if error.status == 400:
        return InvalidArgument(str(error))
    if engine.health():
        # This also makes routers avoid us, so one request's 503 must not raise it.
        return EngineShutdown(str(error))
    # The router takes a 408 or 504 for a dead worker. `ConnectionTimeout` would reach the client as
    # a 504, but only after the request had been migrated and had timed out again.
    return HttpError(500 if error.status in (408, 504) else error.status, str(error))
