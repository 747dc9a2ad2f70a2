"""How every frontend reports a failure."""

import logging
from typing import Any

from mstar.errors import ContextLengthExceeded, NotFound, RequestError

log = logging.getLogger(__name__)


def as_request_error(error: BaseException) -> RequestError:
    """Any other kind is a fault of ours, and is logged."""
    if isinstance(error, RequestError):
        return error
    log.error("A request failed", exc_info=error)
    return RequestError(repr(error))


def openai_error(error: RequestError) -> dict[str, Any]:
    kind, code = openai_error_type(error), openai_error_code(error)
    return {"error": {"message": str(error), "type": kind, "param": None, "code": code}}


def openai_error_code(error: RequestError) -> str | None:
    if isinstance(error, ContextLengthExceeded):
        return error.code
    return "model_not_found" if isinstance(error, NotFound) else None


def openai_error_type(error: RequestError) -> str:
    return "invalid_request_error" if error.status < 500 else "server_error"
