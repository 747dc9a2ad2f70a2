"""Validates grammars in another process, since the compiler cannot be interrupted.

A few bytes of schema can take it minutes and gigabytes. Run as a script, this file indexes the
tokens once. Then, for each socket that it is sent, it forks a process with limits, which reads a
grammar there and writes back its error.
"""

from __future__ import annotations

import contextlib
import json
import os
import resource
import signal
import socket
import sys
import threading
from pathlib import Path
from typing import TYPE_CHECKING

from mstar.fair_queue import LEVEL_SECONDS, charge
from mstar.processes import Sidecar

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# A worker's step may have to wait for a new grammar. Usual ones take milliseconds.
MAX_CPU_SECONDS = 0.5
# A grammar that outlasts this first attempt gets its full one among the costly jobs.
_FIRST_CPU_SECONDS = LEVEL_SECONDS[0]
MAX_BYTES = 512 * 2**20
# The compiler recurses along `$ref`s, and a long chain would overflow a usual stack and end the
# process. This is several times what a grammar of the largest size can use.
STACK_BYTES = 256 * 2**20
# Ample for the process to start on a busy host.
_TIMEOUT_SECONDS = 30
_BEGUN = b"+"


def index_tokens(path: Path, end_tokens: list[int]) -> LLTokenizer:
    # Imported late, so that all else works on a host without it.
    from llguidance import LLTokenizer

    return LLTokenizer(str(path), eos_token=end_tokens)


def start_matcher(tokens: LLTokenizer, grammar: str) -> LLMatcher:
    """Call it on a stack of `STACK_BYTES`."""
    from llguidance import LLMatcher, LLParserLimits

    matcher = LLMatcher(tokens, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    # Some errors show only in the first mask.
    matcher.compute_bitmask()
    return matcher


class GrammarValidator:
    """Safe to share between threads. The process starts when needed, and ends with this object."""

    def __init__(self, path: Path, end_tokens: list[int]) -> None:
        self._arguments = [str(path), json.dumps(end_tokens)]
        self._lock = threading.Lock()
        self._sidecar: Sidecar | None = None

    def find_error(self, grammar: str) -> str | None:
        """None for a sound grammar. Raises `OSError` if the check could not be run."""
        for seconds in (_FIRST_CPU_SECONDS, MAX_CPU_SECONDS):
            charge(seconds)
            if (answer := self._try(grammar, seconds)) != _BEGUN:
                return json.loads(answer.removeprefix(_BEGUN))
        return f"it takes over {MAX_BYTES >> 20} MiB or {MAX_CPU_SECONDS} s to compile"

    def _try(self, grammar: str, seconds: float) -> bytes:
        ours, theirs = socket.socketpair()
        with ours, ours.makefile("rb") as answers:
            with theirs, self._lock:
                if not (self._sidecar and self._sidecar.is_alive()):
                    self._sidecar = Sidecar(__file__, *self._arguments)
                sidecar = self._sidecar
                socket.send_fds(sidecar.socket, [b"."], [theirs.fileno()])
            ours.settimeout(_TIMEOUT_SECONDS)
            try:
                ours.sendall(json.dumps([grammar, seconds]).encode() + b"\n")
                answer = answers.read()
            except TimeoutError:
                with self._lock:
                    sidecar.kill()
                raise
        if not answer:
            raise ChildProcessError("the process that checks them ended")
        return answer


def _serve(path: Path, end_tokens: list[int]) -> None:
    """Until the parent closes its end of standard input, or dies."""
    tokens: LLTokenizer | str
    try:
        tokens = index_tokens(path, end_tokens)
    except (ImportError, ValueError) as error:
        tokens = f"this checkpoint's output cannot be constrained: {error}"
    # The kernel then reaps the forks.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    threading.stack_size(STACK_BYTES)
    control = socket.socket(fileno=0)
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as client:
            if not os.fork():
                try:
                    control.close()
                    _limit_this_process()
                    thread = threading.Thread(target=_answer, args=(client, tokens))
                    thread.start()
                    thread.join()
                finally:
                    os._exit(0)


def _limit_this_process() -> None:
    """Each limit ends the process, whatever it is doing and whether or not its parent lives."""
    held = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    # The host's own limit may be lower already.
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_AS, (held + STACK_BYTES + MAX_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.alarm(2 * _TIMEOUT_SECONDS)


def _answer(client: socket.socket, tokens: LLTokenizer | str) -> None:
    with contextlib.suppress(OSError, ValueError), client.makefile("rb") as lines:
        grammar, seconds = json.loads(lines.readline())
        client.sendall(_BEGUN)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            error = (
                tokens if isinstance(tokens, str) else start_matcher(tokens, grammar).get_error()
            )
        except BaseException as raised:
            # A panic in Rust is no `Exception`.
            error = repr(raised)
        signal.setitimer(signal.ITIMER_PROF, 0)
        client.sendall(json.dumps(error or None).encode())


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), json.loads(sys.argv[2]))
