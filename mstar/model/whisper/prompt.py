"""A request's options, and what `prepare` makes of them."""

from dataclasses import dataclass
from typing import Literal

from mstar.graph import Prompt, Sampling, TranscriptionOptions
from mstar.media.recording import Recording


class WhisperOptions(TranscriptionOptions, kw_only=True):
    # None leaves it to the checkpoint.
    task: Literal["transcribe", "translate"] | None = None


@dataclass(kw_only=True)
class SpeechPrompt(Prompt):
    recording: Recording
    options: WhisperOptions
    sampling: Sampling
    # The tokens that go before every window's opening.
    hint: list[int]
    # None has it detected in each window.
    language: str | None
    task: str
    # Whether the decoder writes timestamps.
    timed: bool
    # The most tokens that one window can give.
    room: int
