"""One request as its client sees it, which may be several requests to the engine, or none."""

import contextlib
import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from time import perf_counter

from mstar.errors import status_of
from mstar.telemetry.trace import Trace

# What a frontend passes on of a request's headers.
HEADERS = ("x-request-id", "traceparent", "tracestate")
_MAX_ID, _MAX_HEADER = 128, 512
_UNSAFE = re.compile(r"[^!-~]")


def _safe_id(given: str | None) -> str:
    """Whatever a proxy sent, as text for a header and a log line. Proxies join ids with commas."""
    return _UNSAFE.sub("_", (given or "").partition(",")[0].strip()[:_MAX_ID])


class RequestScope:
    """A `session` is a socket's. Each request inside it gets a scope of its own."""

    def __init__(
        self,
        request_id: str | None,
        headers: Mapping[str, str],
        route: str | None,
        session: bool,
        publish: Callable[["RequestScope"], None] | None,
    ) -> None:
        self.x_request_id = _safe_id(headers.get("x-request-id"))
        self.id = _safe_id(request_id) or self.x_request_id or secrets.token_hex(16)
        self.trace_context = {
            name: headers[name][:_MAX_HEADER] for name in HEADERS[1:] if name in headers
        }
        self.route = route
        self.is_session = session
        self.began, self.closed = perf_counter(), 0.0
        # The HTTP status of the first failure that the frontend reported.
        self.failure = 0
        self.traces: list[Trace] = []
        self._incomplete = self._children = 0
        self._publish = publish

    @property
    def echoed_id(self) -> str:
        return self.x_request_id or self.id

    @property
    def was_refused(self) -> bool:
        """Before the engine took it. 499 is a client that left."""
        return not self.traces and (400 <= self.failure < 499 or self.failure == 503)

    def fail(self, status: int) -> None:
        self.failure = self.failure or status

    def name_next(self, request_id: str | None) -> str:
        """The id of the next request to the engine. One that the client chose becomes ours too."""
        if self.traces:
            return request_id or f"{self.id}-{len(self.traces)}"
        self.id = request_id or self.id
        return self.id

    def add(self, trace: Trace) -> None:
        self.traces.append(trace)
        self._incomplete += 1
        trace.x_request_id, trace.on_complete = self.x_request_id, self._complete_one

    def _complete_one(self) -> None:
        self._incomplete -= 1
        self._publish_if_complete()

    def _publish_if_complete(self) -> None:
        if self.closed and not self._incomplete and self._publish:
            self._publish(self)

    def _child(self, request_id: str | None) -> "RequestScope":
        self._children += 1
        headers = self.trace_context | {"x-request-id": self.echoed_id}
        name = request_id or f"{self.id[: _MAX_ID - 12]}-{self._children}"
        return RequestScope(name, headers, self.route, False, self._publish)


_CURRENT: ContextVar[RequestScope | None] = ContextVar("request_scope", default=None)


def current_scope() -> RequestScope | None:
    # A copy of the context may outlive its block, as in a connection's next request.
    scope = _CURRENT.get()
    return scope if scope and not scope.closed else None


def current_request_id() -> str:
    """For the id of a reply, so that the log can be searched for it."""
    scope = current_scope()
    return scope.id if scope and not scope.is_session else secrets.token_hex(16)


@contextlib.contextmanager
def open_scope(
    publish: Callable[[RequestScope], None] | None,
    request_id: str | None = None,
    headers: Mapping[str, str] | None = None,
    route: str | None = None,
    session: bool = False,
) -> Iterator[RequestScope]:
    """`publish` is called once the block has been left and its requests have left the workers.

    Without `headers`, this is part of the request or the session that is open, if there is one.
    """
    outer = current_scope() if headers is None else None
    if outer and not outer.is_session:
        yield outer
        return
    if outer:
        scope = outer._child(request_id)
    else:
        scope = RequestScope(request_id, headers or {}, route, session, publish)
    _CURRENT.set(scope)
    try:
        yield scope
    except BaseException as error:
        # A session or a generator may be closed after its last reply.
        if isinstance(error, Exception) or not (scope.traces or session):
            scope.fail(status_of(error))
        raise
    finally:
        # A generator may be closed in another context, where a token would not be valid.
        _CURRENT.set(outer)
        scope.closed = perf_counter()
        scope._publish_if_complete()
