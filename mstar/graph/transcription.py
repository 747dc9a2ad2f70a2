"""What every speech recogniser shares: its options, its reports and the pacing of long audio."""

import asyncio
import itertools
from collections import deque
from collections.abc import AsyncIterable, Awaitable, Callable, Sequence
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct, field

from mstar.errors import BadRequest
from mstar.graph.handles import Collected
from mstar.graph.options import Options, TextOptions
from mstar.graph.request import Request
from mstar.graph.text import TextModel
from mstar.protocol import GenerateRequest, Media, TokenLogprobs

T = TypeVar("T")

# People repeat themselves too, but not this often and at this length.
_LOOP_REPEATS, _LOOP_TOKENS = 4, 48
# On a CPU a step's time grows with its batch, so every window in progress delays a short clip.
_GPU_WINDOWS, _CPU_WINDOWS = 8, 1
# A shorter recording waits for no other.
_LONG_SECONDS = 120
# More than any text has to a token, so that a huge prompt is not tokenized whole.
_TOKEN_CHARACTERS = 16


class TranscriptionOptions(TextOptions, kw_only=True):
    # An ISO 639-1 code. None detects the language.
    language: str | None = None
    timestamps: list[Literal["segment", "word"]] = field(default_factory=list)


class TranscriptionSettings(Struct, kw_only=True):
    max_audio_seconds: Annotated[float, Meta(gt=0)] = 4 * 3600
    # Shared among the recordings in progress. None leaves it to the device.
    parallel_windows: Annotated[int, Meta(ge=1)] | None = None


class TimedWord(Struct):
    word: str
    start: float
    end: float


class TimedSegment(Struct, kw_only=True):
    """Times are seconds from the start of the recording."""

    text: str
    start: float
    end: float
    tokens: list[int]
    # Where the audio that the model was given began.
    window_start: float
    temperature: float
    avg_logprob: float
    no_speech_prob: float = 0.0


class Transcript(Struct, kw_only=True):
    """The next piece of a transcript, for `request.output("text", ...)`.

    The client gets `prefix` and the decoded tokens as text, and the findings as metadata.
    """

    token_ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    prefix: str = ""
    finish_reason: str = "stop"
    stop_token: int | None = None
    # The findings. `duration` is that of the whole recording.
    duration: float | None = None
    language: str | None = None
    # "translate" if the text is not in that language.
    task: str | None = None
    segments: list[TimedSegment] | None = None
    words: list[TimedWord] | None = None

    @property
    def metadata(self) -> dict[str, Any]:
        names = ("duration", "language", "task", "segments", "words")
        found = {name: getattr(self, name) for name in names}
        return {name: msgspec.to_builtins(v) for name, v in found.items() if v is not None}


class Recogniser(TextModel):
    """One that also translates lists "translation" in `tasks`, and has a `task` option."""

    input_modalities = ("audio", "text")
    tasks: ClassVar[tuple[str, ...]] = ("transcription", "chat")
    options_type: ClassVar[type[Options]] = TranscriptionOptions
    settings_type: ClassVar[type[Struct]] = TranscriptionSettings
    # The values that the `timestamps` option may hold.
    timestamps: ClassVar[tuple[str, ...]] = ("segment",)

    _recordings_in_progress = 0

    def warm_up(self) -> None:
        super().warm_up()
        language_name("en")

    @property
    def _parallel_windows(self) -> int:
        return self.settings.parallel_windows or (_CPU_WINDOWS if self.on_cpu else _GPU_WINDOWS)

    @cached_property
    def _window_slots(self) -> asyncio.Semaphore:
        return asyncio.Semaphore(self._parallel_windows)

    def recording_of(self, request: GenerateRequest, options: TranscriptionOptions) -> Media:
        """The request's one file, after the checks that all recognisers need."""
        if len(request.media) != 1:
            raise BadRequest(f"this model takes one recording, not {len(request.media)}")
        if isinstance(request.raw_prompt, list):
            raise BadRequest("this model takes its prompt as text, not as token ids")
        for kind in options.timestamps:
            if kind not in self.timestamps:
                raise BadRequest(f"this model gives no {kind} timestamps")
        if options.timestamps and options.stop:
            raise BadRequest("stop strings and timestamps cannot be used together")
        return request.media[0]

    def follows_hint(self, option: str, value: str) -> bool:
        try:
            if option == "language":
                self.check_language(value)
        except BadRequest:
            return False
        return super().follows_hint(option, value)

    def check_language(self, language: str) -> None:
        """Raises `BadRequest` for one that the model cannot be told to expect."""

    def last_tokens(self, prompt: str, most: int) -> list[int]:
        """Clients send the transcript so far as the prompt, and its end is what matters."""
        if most < 1:
            return []
        return self.tokenizer.encode_text(prompt[-most * _TOKEN_CHARACTERS :])[-most:]

    async def output_windows(
        self,
        request: Request,
        windows: AsyncIterable[T],
        transcribe: Callable[[T], Awaitable[list[Transcript]]],
        *,
        limited: bool,
        duration: float = 0,
    ) -> None:
        """Transcribe a few windows at a time, and output the results in order.

        Those of a request that is `limited` in tokens go one by one, until a piece is cut short.
        On a CPU, recordings of a long `duration` take turns.
        """
        running: deque[asyncio.Future[list[Transcript]]] = deque()

        async def output_oldest() -> bool:
            for piece in (pieces := await running.popleft()):
                request.output("text", piece)
            return limited and any(piece.finish_reason == "length" for piece in pieces)

        def share() -> int:
            return 1 if limited else self._parallel_windows // self._recordings_in_progress

        async def in_turn(window: T) -> list[Transcript]:
            async with self._window_slots:
                return await transcribe(window)

        begin = in_turn if self.on_cpu and duration > _LONG_SECONDS else transcribe

        self._recordings_in_progress += 1
        try:
            async for window in windows:
                running.append(asyncio.ensure_future(begin(window)))
                while running and (len(running) >= share() or running[0].done()):
                    if await output_oldest():
                        return
            while running:
                await output_oldest()
        finally:
            self._recordings_in_progress -= 1
            for task in running:
                task.cancel()


def language_code(language: str) -> str:
    """From a tag such as "en-US", which browsers and phones send, or a name in English."""
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    code = language.lower().replace("_", "-").partition("-")[0]
    return TO_LANGUAGE_CODE.get(code, code)


def language_name(code: str) -> str:
    """As OpenAI's routes give it: in English and in lower case."""
    from transformers.models.whisper.tokenization_whisper import LANGUAGES

    return LANGUAGES.get(code, code)


def find_loop(tokens: Sequence[int]) -> int | None:
    """If a phrase repeats as only a stuck decoder repeats it: where its first repeat begins."""
    pairs = set(itertools.pairwise(tokens))
    # A loop reuses most of its pairs, which rules out ordinary text at once.
    if len(tokens) - len(pairs) < _LOOP_TOKENS - _LOOP_TOKENS // _LOOP_REPEATS:
        return None
    for period in range(1, len(tokens) // _LOOP_REPEATS + 1):
        matched, needed = 0, max(_LOOP_TOKENS, _LOOP_REPEATS * period) - period
        for index in range(period, len(tokens)):
            matched = matched + 1 if tokens[index] == tokens[index - period] else 0
            if matched == needed:
                return index + 1 - matched
    return None


def drop_repeats(reply: Collected) -> None:
    """Keep the first turn of each loop, and whatever the decoder said after it got out."""
    while (start := find_loop(reply.items)) is not None:
        end = max(_end_of_turns(reply.items, start, period) for period in range(1, start + 1))
        del reply.items[start:end], reply.logprobs[start:end]


def _end_of_turns(tokens: list[int], start: int, period: int) -> int:
    for index in range(start, len(tokens)):
        if tokens[index] != tokens[index - period]:
            return index - (index - start) % period
    return len(tokens)
