"""Sets up logging in each of mstar's processes, as text or as one JSON object a line."""

import json
import logging
import os
import re
import sys
import threading
import traceback
from datetime import UTC, datetime
from typing import Any

from mstar.telemetry.writer import BackgroundWriter

FORMATS = ("text", "json")
# It also carries the flag's value to the processes that we start.
_FORMAT_VARIABLE = "MSTAR_LOG_FORMAT"
_STDERR = 2
_FLUSH_SECONDS = 1
_needs_no_quotes = re.compile(r"[\w.:/+-]+", re.ASCII).fullmatch

log = logging.getLogger(__name__)


def logs_json() -> bool:
    """Dynamo's variables are read as Dynamo reads them."""
    if named := os.environ.get(_FORMAT_VARIABLE) or os.environ.get("DYN_LOGGING_CONSOLE_FORMAT"):
        return named.strip().lower() in ("json", "jsonl")
    return os.environ.get("DYN_LOGGING_JSONL", "").lower() in ("1", "true", "on", "yes")


def configure_logging(
    level: str | int, log_format: str | None = None, rank: int | None = None
) -> None:
    """`rank` is a worker's."""
    if log_format:
        os.environ[_FORMAT_VARIABLE] = log_format
    if logs_json() or not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    logging.getLogger("mstar").setLevel(level)
    if logging.root.handlers:
        return
    logging.root.addHandler(handler := _Handler())
    handler.setFormatter(_Formatter(rank))
    logging.captureWarnings(True)
    sys.excepthook = _log_uncaught
    threading.excepthook = lambda raised: _log_uncaught(*raised[:3])


def flush_logs() -> None:
    """For a process that is about to end without running its exit handlers."""
    for handler in logging.root.handlers:
        handler.flush()


def announce(text: str, level: int = logging.INFO) -> None:
    """Prints whatever the log level, after what has been logged. An error goes to stderr."""
    flush_logs()
    if logs_json():
        text = _Formatter().format(logging.LogRecord("mstar", level, "", 0, text, None, None))
    print(text, file=sys.stderr if level >= logging.ERROR else sys.stdout, flush=True)


def _log_uncaught(*exc_info: Any) -> None:
    if exc_info[0] is not SystemExit:
        log.critical("Uncaught exception", exc_info=exc_info)


class _Handler(logging.Handler):
    """A slow or blocked stderr loses lines instead of stalling the event loop or a step."""

    def __init__(self) -> None:
        super().__init__()
        self._writer = BackgroundWriter(_STDERR)
        self._dropped = 0

    def emit(self, record: logging.LogRecord) -> None:
        try:
            text = self.format(record)
        except Exception:
            self.handleError(record)
            return
        if self._dropped:
            notice = f"Dropped {self._dropped} log lines, as stderr did not keep up"
            lost = logging.LogRecord(log.name, logging.WARNING, "", 0, notice, None, None)
            text = f"{self.format(lost)}\n{text}"
        is_taken = self._writer.write(f"{text}\n".encode(errors="backslashreplace"))
        self._dropped = 0 if is_taken else self._dropped + 1
        if record.levelno >= logging.CRITICAL:
            # The process is about to end.
            self.flush()

    def flush(self) -> None:
        self._writer.flush(_FLUSH_SECONDS)


class _Formatter(logging.Formatter):
    """A record may have a dict of `fields`, which become keys of its JSON object."""

    def __init__(self, rank: int | None = None) -> None:
        super().__init__()
        self._rank = rank
        self._is_json = logs_json()

    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        time, frames = moment.replace("+00:00", "Z"), self._traceback(record)
        if self._is_json:
            line = {"time": time, "level": record.levelname, "target": record.name}
            line["message"] = record.getMessage()
            more = {"worker": self._rank, "traceback": frames, **getattr(record, "fields", {})}
            return json.dumps(line | {k: v for k, v in more.items() if v is not None}, default=str)
        source = "" if self._rank is None else f"worker {self._rank}: "
        text = f"{time} {record.levelname} {source}{record.getMessage()}"
        return f"{text}\n{frames}" if frames else text

    def _traceback(self, record: logging.LogRecord) -> str | None:
        if not (record.exc_info and (error := record.exc_info[1])):
            return None
        # Only the server's process sees a request's text, which an exception may quote.
        may_quote = self._rank is None and record.levelno < logging.CRITICAL
        if may_quote and not log.isEnabledFor(logging.DEBUG):
            return _without_messages(error)
        return self.formatException(record.exc_info)


def _without_messages(error: BaseException) -> str:
    chain: list[BaseException] = []
    cause: BaseException | None = error
    while cause and cause not in chain:
        chain.append(cause)
        cause = cause.__cause__ or (None if cause.__suppress_context__ else cause.__context__)
    return "\n".join(
        f"Traceback (most recent call last):\n{''.join(traceback.format_tb(raised.__traceback__))}"
        f"{type(raised).__name__} (its message is logged with --log-level DEBUG)"
        for raised in reversed(chain)
    )


def as_pairs(fields: dict[str, Any]) -> str:
    """In logfmt, so that no value can pass for another field or line."""
    return " ".join(f"{key}={_quoted(value)}" for key, value in fields.items())


def _quoted(value: object) -> object:
    return json.dumps(value) if isinstance(value, str) and not _needs_no_quotes(value) else value
