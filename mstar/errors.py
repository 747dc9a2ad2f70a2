"""The failures that mstar reports to clients and operators."""

import contextlib
from collections.abc import Iterator
from pathlib import Path


class RequestError(Exception):
    """One request failed. `status` is the HTTP status that fits the cause."""

    def __init__(self, message: str, status: int = 500) -> None:
        super().__init__(message)
        self.status = status


class BadRequest(RequestError):
    """The client sent something that cannot be served."""

    def __init__(self, message: str) -> None:
        super().__init__(message, 400)


class ContextLengthExceeded(BadRequest):
    """LiteLLM knows it by the opening words, and LangChain by the code.

    The code is in the message too, since not every frontend has a place for one.
    """

    code = "context_length_exceeded"

    def __init__(self, limit: int, cause: str) -> None:
        opening = f"This model's maximum context length is {limit} tokens"
        super().__init__(f"{opening} ({self.code}): {cause}")


class NotFound(RequestError):
    """The client named a model or an adapter that is not served."""

    def __init__(self, message: str) -> None:
        super().__init__(message, 404)


class Aborted(RequestError):
    """The client gave up."""

    def __init__(self) -> None:
        super().__init__("the request was aborted", 499)


class SpeechTruncated(RequestError):
    """For a reply that has no place for a finish reason."""

    def __init__(self) -> None:
        super().__init__("the speech reached the model's length limit, and was cut")


def status_of(error: BaseException) -> int:
    """A cancelled task or a closed generator means that the client gave up."""
    if isinstance(error, RequestError):
        return error.status
    return 500 if isinstance(error, Exception) else 499


class StartupError(Exception):
    """The engine or a frontend cannot start. The message says what to change."""


class ConfigError(StartupError):
    """The config is invalid. `path` leads to the entry at fault, and so to its line in a file.

    `at` is a path such as "node_groups[0].ranks", and opens the message. `key` is an entry inside
    it that the message names already.
    """

    def __init__(self, message: str, at: str = "", key: object = "") -> None:
        at = at.lstrip(".")
        super().__init__(f"{at}: {message}" if at else message)
        self.path = f"{at}.{key}".strip(".")


@contextlib.contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """For start-up. A full disk's own error names no file."""
    try:
        yield
    except OSError as error:
        raise StartupError(f"cannot write to {folder}: {error}") from None
