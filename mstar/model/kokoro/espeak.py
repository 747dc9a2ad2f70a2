"""eSpeak NG, in a process of its own.

The library keeps global state, and a fault in it must cost one request and not the server. Run as
a script, this file is that process: it answers each line of JSON with another.
"""

import contextlib
import ctypes
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from mstar.processes import Sidecar

_SECONDS_PER_CALL = 30
# From speak_lib.h.
_SYNCHRONOUS, _DONT_EXIT, _UTF8 = 2, 0x8000, 1
_IPA_WITH_TIES = 0x02 | 0x80 | ord("^") << 8


class Espeak:
    """Safe to share between threads. The process starts when needed, and ends with this object."""

    def __init__(self) -> None:
        # It serves in order of arrival. A plain lock may go back to the thread that just had it.
        self._thread = ThreadPoolExecutor(1, "mstar-espeak")
        self._sidecar: Sidecar | None = None

    def transcribe(self, voice: str, phrases: list[str]) -> list[str]:
        """IPA, with "^" between the letters of one phoneme. Raises `ChildProcessError`."""
        return self._thread.submit(self._ask, voice, phrases).result()

    def _ask(self, voice: str, phrases: list[str]) -> list[str]:
        if not (self._sidecar and self._sidecar.is_alive()):
            self._sidecar = Sidecar(__file__)
        link = self._sidecar.socket
        link.settimeout(_SECONDS_PER_CALL)
        with contextlib.suppress(OSError, ValueError), link.makefile("rb") as answers:
            link.sendall(json.dumps([voice, phrases]).encode() + b"\n")
            return json.loads(answers.readline())
        self._sidecar.kill()
        raise ChildProcessError


def _serve() -> None:
    import espeakng_loader

    answers = os.fdopen(0, "w", closefd=False)
    library = ctypes.CDLL(espeakng_loader.get_library_path())
    library.espeak_TextToPhonemes.restype = ctypes.c_char_p
    # The library has room for only a short path.
    os.chdir(Path(espeakng_loader.get_data_path()).parent)
    library.espeak_Initialize(_SYNCHRONOUS, 0, b".", _DONT_EXIT)
    current = None
    for line in sys.stdin.buffer:
        voice, phrases = json.loads(line)
        if voice != current and library.espeak_SetVoiceByName(voice.encode()):
            sys.exit(f"eSpeak NG has no voice {voice!r}")
        current = voice
        print(json.dumps([_transcribe(library, p) for p in phrases]), file=answers, flush=True)


def _transcribe(library: ctypes.CDLL, phrase: str) -> str:
    text = ctypes.create_string_buffer(phrase.encode())
    cursor, clauses = ctypes.c_void_p(ctypes.addressof(text)), []
    # Only a null cursor is the end. At an empty rest, a character may still be held back.
    while cursor:
        clauses.append(library.espeak_TextToPhonemes(ctypes.byref(cursor), _UTF8, _IPA_WITH_TIES))
    return b" ".join(filter(None, clauses)).decode(errors="ignore")


if __name__ == "__main__":
    _serve()
