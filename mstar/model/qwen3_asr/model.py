"""Speech in, text out. Any text in the request is context: names and terms to expect."""

from collections import Counter
from collections.abc import Awaitable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated

import numpy as np
from msgspec import Meta
from msgspec.structs import replace

from mstar import graph
from mstar.graph.handles import Collected
from mstar.graph.transcription import Transcript, drop_repeats, find_loop
from mstar.media.recording import FRAME_SECONDS, Clip, Recording, ready_clip
from mstar.model.common.qwen_audio.config import HOP, SAMPLE_RATE
from mstar.model.qwen3_asr import languages
from mstar.model.qwen3_asr.config import read_config

_BEFORE_CONTEXT = "<|im_start|>system\n"
_BEFORE_AUDIO = "<|im_end|>\n<|im_start|>user\n<|audio_start|>"
# Every reply has the form "language English<asr_text>The words."
_AFTER_AUDIO = "<|audio_end|><|im_end|>\n<|im_start|>assistant\nlanguage"
_TAG = "<asr_text>"
# No slower than this to check, even where a request asks for shorter windows.
_QUICK_SECONDS = 30
_NAME_TOKENS = 12
_MIN_SAMPLES = SAMPLE_RATE // 2
# More than anyone says, even in a script that takes a token for each letter.
_TOKENS_PER_SECOND, _SPARE_TOKENS = 25, 64
# A clip on which the decoder gets stuck is tried again as two, unless it is shorter than this.
_MIN_SPLIT_SECONDS = 10
# A segment spans the sound that comes within 34 dB of its clip's loudest.
_AUDIBLE = 0.02


class Qwen3ASROptions(graph.TranscriptionOptions, kw_only=True):
    # The makers' name for the request's text.
    context: str = ""
    # The longest clip that the model is given, and so the longest segment.
    window_seconds: Annotated[float, Meta(ge=2, le=120)] = 30


@dataclass(kw_only=True)
class ASRPrompt(graph.Prompt):
    recording: Recording
    options: Qwen3ASROptions
    sampling: graph.Sampling
    language: str | None
    has_context: bool
    before_audio: list[int]
    after_audio: list[int]
    # What the cache has room for after the longest clip's prompt.
    room: int
    # What is left of the client's limit, which covers the whole recording.
    tokens_left: int | None
    tokens_per_language: Counter[str] = field(default_factory=Counter)
    was_cut: bool = False


class Qwen3ASR(graph.Recogniser):
    default_weights = "Qwen/Qwen3-ASR-1.7B"
    options_type = Qwen3ASROptions

    def declare(self) -> None:
        self.config = read_config(self.checkpoint)
        audio, text = self.config.audio_config, self.config.text_config
        self.audio_encoder = graph.Node(
            "audio_encoder",
            graph.lazy("mstar.model.qwen3_asr.network:load_encoder", self.config),
            [audio.attention()],
            max_cpu_batch=4,
            parallel=("tp",),
        )
        # A short clip's launches take longer than its arithmetic, so a further one costs little.
        self.encode = self.audio_encoder.walk("prefill", gathers=True)
        self.LLM = graph.TokenNode(
            "LLM",
            graph.lazy("mstar.model.qwen3_asr.network:load_decoder", self.config),
            [text.attention()],
            vocab_size=text.vocab_size,
            parallel=("tp", "sp"),
        )

    def warm_up(self) -> None:
        super().warm_up()
        _ = self._tag

    def prepares_quickly(self, request: graph.GenerateRequest) -> bool:
        ready = all(ready_clip(media, SAMPLE_RATE, _QUICK_SECONDS) for media in request.media)
        return ready and self.is_brief(request)

    def check_language(self, language: str) -> None:
        languages.requested_code(language)

    def prepare(self, request: graph.GenerateRequest, options: Qwen3ASROptions) -> ASRPrompt:
        media = self.recording_of(request, options)
        language = languages.requested_code(options.language) if options.language else None
        text = str(request.raw_prompt or request.text).strip()
        if text and options.context:
            raise graph.BadRequest("give the context as the prompt or as 'context', not as both")
        context = text or options.context.strip()
        forced = f" {languages.NAMES[language]}{_TAG}" if language else ""
        after = self.tokenizer.encode(_AFTER_AUDIO + forced)
        window, encoder = options.window_seconds, self.config.audio_config
        recording = Recording(media, SAMPLE_RATE, window, self.settings.max_audio_seconds)
        frames = _frame_count(min(window, recording.duration))
        self.check_segments("encoder_attn", encoder.blocks(frames))
        opening, closing = map(self.tokenizer.encode, (_BEFORE_CONTEXT, _BEFORE_AUDIO))
        audio_tokens = encoder.token_count(frames) + (0 if language else _NAME_TOKENS)
        reply = _plausible_tokens(min(window, recording.duration))
        if not recording.is_long:
            reply = options.max_output_tokens or reply
        taken = len(opening) + len(closing) + len(after) + audio_tokens + reply
        before = opening + self.last_tokens(context, self.capacity["kv_cache"] - taken) + closing
        text_tokens = len(before) + len(after)
        longest = text_tokens + audio_tokens
        return ASRPrompt(
            prompt_tokens=text_tokens + encoder.token_count(_frame_count(recording.duration)),
            recording=recording,
            options=options,
            sampling=self.sampling(options),
            language=language,
            has_context=bool(context),
            before_audio=before,
            after_audio=after,
            # A long recording's limit is spread over its clips, so it need not fit at once.
            room=self.output_budget(
                "kv_cache", longest, None if recording.is_long else options.max_output_tokens
            ),
            tokens_left=options.max_output_tokens,
        )

    async def run(self, request: graph.Request, job: ASRPrompt) -> None:
        async def transcribe(clip: Clip) -> list[Transcript]:
            heard = clip if job.options.ignore_eos else await clip.levelled()
            return await self._transcribe(request, job, heard)

        windows, duration = job.recording.windows(), job.recording.duration
        limited = job.tokens_left is not None
        await self.output_windows(request, windows, transcribe, limited=limited, duration=duration)
        heard = job.tokens_per_language
        language = job.language or max(sorted(heard), key=heard.__getitem__, default=None)
        summary = Transcript(
            duration=duration,
            language=language,
            segments=[] if job.options.timestamps else None,
            finish_reason="length" if job.was_cut else "stop",
        )
        request.output("text", summary)

    async def _transcribe(
        self, request: graph.Request, job: ASRPrompt, clip: Clip
    ) -> list[Transcript]:
        guarded = not job.options.ignore_eos
        if job.tokens_left == 0 or (guarded and clip.is_silent):
            return []
        plausible = _plausible_tokens(clip.seconds)
        allowed = job.tokens_left or plausible
        limit = min(job.room, allowed, plausible if guarded else allowed)
        name, text = self._enqueue(request, job, clip, limit)
        language, reply = job.language, await text
        if name:
            language = languages.detected_code(self.tokenizer.decode((await name).items))
        overran = reply.finish_reason == "length" and limit != job.tokens_left
        if guarded and (overran or find_loop(reply.items) is not None):
            if clip.seconds >= _MIN_SPLIT_SECONDS:
                halves = [await self._transcribe(request, job, half) for half in clip.halves()]
                return [piece for half in halves for piece in half]
            drop_repeats(reply)
        job.was_cut |= reply.finish_reason == "length"
        if job.tokens_left is not None:
            job.tokens_left -= len(reply.items)
        if language:
            job.tokens_per_language[language] += len(reply.items)
        return [self._report(job, clip, language, reply)]

    def _enqueue(
        self, request: graph.Request, job: ASRPrompt, clip: Clip, limit: int
    ) -> tuple[Awaitable[Collected] | None, Awaitable[Collected]]:
        """The tokens of the language's name, unless that is forced, and those of the words."""
        samples = clip.samples
        if len(samples) < _MIN_SAMPLES:
            samples = np.pad(samples, (0, _MIN_SAMPLES - len(samples)))
        pad, count = self.config.audio_token_id, self.config.audio_config.token_count
        ids = [pad] * count(len(samples) // HOP) + job.after_audio
        splice = graph.Splice(pad, [self.encode(samples=samples)])
        # Sampling is seeded by the sequence's name.
        kv = request.sequence("kv_cache", f"{clip.start:.2f}-{clip.end:.2f}")
        if job.has_context:
            # In a call of its own, the context goes into the prefix cache for the next clip.
            self.LLM.prefill(job.before_audio, kv)
        else:
            ids = job.before_audio + ids
        text, sampling = request.stream("new_token"), job.sampling
        if job.options.timestamps and sampling.logprobs is None:
            sampling = replace(sampling, logprobs=0)
        if job.language:
            first = self.LLM.prefill(ids, kv, sampling=sampling, splice=splice, emit=text)
            self.LLM.decode.loop(first, kv, sampling=sampling, limit=limit - 1, emit=text)
            return None, request.collect(text)
        name = request.stream("language")
        greedy = graph.Sampling(stop_tokens=frozenset([self._tag]))
        first = self.LLM.prefill(ids, kv, sampling=greedy, splice=splice, emit=name)
        self.LLM.decode.loop(first, kv, sampling=greedy, limit=_NAME_TOKENS - 1, emit=name)
        self.LLM.decode.loop(self._tag, kv, sampling=sampling, limit=limit, emit=text)
        return request.collect(name), request.collect(text)

    def _report(
        self, job: ASRPrompt, clip: Clip, language: str | None, reply: Collected
    ) -> Transcript:
        spaced = clip.start > 0 and reply.items and language not in languages.WITHOUT_SPACES
        piece = Transcript(
            token_ids=reply.items,
            logprobs=[] if job.sampling.logprobs is None else reply.logprobs,
            prefix=" " if spaced else "",
            # Any other cut leaves the later clips to be transcribed.
            finish_reason="length" if job.tokens_left == 0 else "stop",
            stop_token=reply.stop_token,
        )
        if job.options.timestamps and reply.items:
            start, end = _audible_span(clip)
            segment = graph.TimedSegment(
                text=piece.prefix + self.tokenizer.decode(reply.items),
                start=round(start, 2),
                end=round(end, 2),
                tokens=reply.items,
                window_start=round(clip.start, 2),
                temperature=job.sampling.temperature,
                avg_logprob=sum(entry.chosen for entry in reply.logprobs) / len(reply.items),
            )
            piece.segments = [segment]
        return piece

    @cached_property
    def _tag(self) -> int:
        ids = self.tokenizer.encode(_TAG)
        if len(ids) != 1:
            raise graph.StartupError(
                f"the tokenizer in {self.checkpoint.folder} has no {_TAG} token"
            )
        return ids[0]


def _plausible_tokens(seconds: float) -> int:
    return _SPARE_TOKENS + round(_TOKENS_PER_SECOND * seconds)


def _frame_count(seconds: float) -> int:
    return max(_MIN_SAMPLES, round(seconds * SAMPLE_RATE)) // HOP


def _audible_span(clip: Clip) -> tuple[float, float]:
    [frames] = np.nonzero(clip.levels >= _AUDIBLE * clip.levels.max(initial=0))
    if not len(frames):
        return clip.start, clip.end
    first, last = int(frames[0]), int(frames[-1]) + 1
    return clip.start + first * FRAME_SECONDS, clip.start + last * FRAME_SECONDS
