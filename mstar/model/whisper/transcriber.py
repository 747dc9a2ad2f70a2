"""One request's way through its recording. Whisper loops, skips and invents, so each result is
checked before it goes out, and what is doubtful is heard again in smaller parts.
"""

from __future__ import annotations

import asyncio
import itertools
import math
import statistics
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace

from mstar.graph import (
    Ref,
    Request,
    Sampling,
    Stream,
    TimedSegment,
    TimedWord,
    Transcript,
    find_loop,
)
from mstar.media.recording import FRAME_SECONDS, Clip
from mstar.model.whisper.config import POSITION_SECONDS
from mstar.model.whisper.words import split_words, time_words

if TYPE_CHECKING:
    from mstar.model.whisper.model import SpeechPrompt, Whisper

# The makers' test for a clip without speech: the model says so, and its text is unlikely.
_NO_SPEECH, _UNLIKELY = 0.6, -1.0
# It is less sure of itself on noise, where the waveform gives a second opinion.
_NO_SPEECH_IF_STEADY = 0.2
# No speech needs more tokens than these, in any script.
_SPARE_TOKENS, _TOKENS_PER_SECOND = 64, 30
# A shorter clip is not halved.
_MIN_HALVED_SECONDS = 4
# This much sound outside every segment may be speech that was skipped.
_SKIPPED_SECONDS = 1.0
# What is heard again must begin this far into the clip, which bounds the work.
_LEAST_PROGRESS = 1.0
# A segment takes in the pauses around it. Longer ones than the first are cut to the second.
_LONG_PAUSE, _KEPT_PAUSE = 0.3, 0.1


@dataclass
class _Attempt:
    """What the decoder made of a clip."""

    clip: Clip
    piece: Transcript
    no_speech: float
    # The encoder's output, when words are to be timed.
    audio: Ref | None


@dataclass
class _Span:
    """A segment as a range of an attempt's tokens, with times within the clip."""

    first: int
    stop: int
    start: float
    end: float
    closed: bool = False
    text: list[int] = field(default_factory=list)


class Transcriber:
    def __init__(self, model: Whisper, request: Request, prompt: SpeechPrompt) -> None:
        self._model, self._request, self._prompt = model, request, prompt
        self._tokens = model.tokens
        self._options = prompt.options
        self._language = prompt.language
        self._detecting = asyncio.Lock()
        self._tokens_left = prompt.options.max_output_tokens

    async def transcribe(self, window: Clip) -> list[Transcript]:
        pieces = await self._hear(window) or [Transcript(language=self._prompt.language)]
        for piece in pieces:
            piece.duration = self._prompt.recording.duration
            if self._options.logprobs is None:
                piece.logprobs = []
            if "segment" in self._options.timestamps:
                piece.segments = piece.segments or []
            if "word" in self._options.timestamps:
                piece.words = piece.words or []
        return pieces

    async def _hear(self, clip: Clip, doubted: bool = False) -> list[Transcript]:
        """A `doubted` clip is one that the model has passed over before."""
        guarded = not self._options.ignore_eos
        if guarded and clip.is_silent:
            return []
        if self._tokens_left == 0:
            return [Transcript(finish_reason="length")]
        attempt = await self._attempt_speech(clip, doubted)
        if attempt is None:
            return []
        piece = attempt.piece
        if guarded and len(piece.token_ids) != self._tokens_left:
            places = [i for i, t in enumerate(piece.token_ids) if t < self._tokens.first_timestamp]
            repeat = find_loop([piece.token_ids[place] for place in places])
            stuck = repeat is not None or piece.finish_reason == "length"
            if stuck and clip.seconds >= _MIN_HALVED_SECONDS:
                return [p for half in clip.halves() for p in await self._hear(half, doubted)]
            if repeat is not None:
                attempt.piece = _part(piece, 0, places[repeat])
        if self._prompt.timed:
            return await self._follow_segments(attempt, guarded)
        return [self._spend(attempt.piece)]

    async def _attempt_speech(self, clip: Clip, doubted: bool) -> _Attempt | None:
        """Until the language is known, clips go one at a time. The first with speech decides."""
        async with self._detecting:
            if self._language is None:
                if attempt := await self._attempt(clip, doubted, self._prompt.sampling):
                    self._language = attempt.piece.language
                return attempt
        return await self._attempt(clip, doubted, self._prompt.sampling)

    async def _attempt(self, clip: Clip, doubted: bool, sampling: Sampling) -> _Attempt | None:
        """None if the clip has no speech."""
        language, stream = self._language, self._request.stream("new_token")
        audio = self._enqueue(clip, sampling, stream)
        got = await self._request.collect(stream)
        piece = Transcript(
            token_ids=got.items[1 if language else 2 :],
            logprobs=got.logprobs[1:],
            finish_reason=got.finish_reason,
            stop_token=got.stop_token,
            language=language or self._model.language_of(got.items[1]),
        )
        no_speech = math.exp(got.logprobs[0].chosen)
        suspect, guarded = no_speech > _NO_SPEECH, not self._options.ignore_eos
        if guarded and no_speech > _NO_SPEECH_IF_STEADY and clip.is_steady:
            return None
        if guarded and (suspect or doubted):
            if sampling.logprobs is None:
                # Most clips never get here, and are spared the cost of log-probabilities.
                return await self._attempt(clip, doubted, replace(sampling, logprobs=0))
            if self._mean_logprob(piece) < _UNLIKELY or (suspect and doubted):
                return None
        return _Attempt(clip, piece, no_speech, audio)

    def _enqueue(self, clip: Clip, sampling: Sampling, stream: Stream) -> Ref | None:
        """`stream` gets the no-speech token, the language if that is unknown, and the transcript.

        The sequences go when this returns, so no page is held while the program waits.
        """
        model, prompt, decoder = self._model, self._prompt, self._model.decoder
        context = self._request.sequence("cross_kv_cache")
        kv = self._request.sequence("kv_cache", f"at {clip.start:.2f} s")
        audio = model.encode(samples=clip.samples)
        model.write_context(context.segment(model.config.max_source_positions), audio=audio)

        def probe(how: Sampling) -> Ref:
            start, scratch = [self._tokens.decoder_start_token_id], kv.segment(commit=False)
            return decoder.prefill(start, scratch, context, sampling=how, emit=stream)

        probe(Sampling(mask="no speech", logprobs=0))
        language = self._language or probe(Sampling(mask="language"))
        ids = [*prompt.hint, *model.opening(language, self._options.task, prompt.timed)]
        masks = ("first timestamp", "timed") if prompt.timed else ("first text", "text")
        opening, rest = (replace(sampling, mask=mask) for mask in masks)
        first = decoder.prefill(ids, kv, context, sampling=opening, emit=stream)
        limit = self._limit(clip) - 1
        decoder.decode.loop(first, kv, context, sampling=rest, limit=limit, emit=stream)
        return audio if "word" in self._options.timestamps else None

    def _limit(self, clip: Clip) -> int:
        plausible = _SPARE_TOKENS + round(_TOKENS_PER_SECOND * clip.seconds)
        own = self._prompt.room if self._options.ignore_eos else plausible
        return min(self._prompt.room, self._tokens_left or own)

    async def _follow_segments(self, attempt: _Attempt, guarded: bool) -> list[Transcript]:
        """The attempt's segments, and between and after them whatever speech it left out."""
        clip, whole, spans = attempt.clip, attempt.piece, self._spans(attempt)
        checked = guarded and whole.finish_reason == "stop"
        # The model leaves a segment open to say that it should be heard with what follows.
        resumes = checked and len(spans) > 1 and spans[-2].end >= _LEAST_PROGRESS
        left_open = spans.pop() if resumes and not spans[-1].closed else None
        segments = [self._spend(_part(whole, span.first, span.stop)) for span in spans]
        segments[-1].finish_reason, segments[-1].stop_token = whole.finish_reason, whole.stop_token
        await self._add_times(attempt, spans, segments)
        pieces = []
        for span, segment, following in zip(spans, segments, [*spans[1:], None], strict=True):
            pieces.append(segment)
            gap = clip.part(span.end, following.start if following else None)
            sound = _sounding(clip, span.end, span.end + gap.seconds).sum() * FRAME_SECONDS
            if left_open and not following and (left_open.text or sound):
                pieces += await self._hear(gap)
            elif checked and span.end >= _LEAST_PROGRESS and sound >= _SKIPPED_SECONDS:
                pieces += await self._hear(gap, doubted=True)
        return pieces

    def _spans(self, attempt: _Attempt) -> list[_Span]:
        spans: list[_Span] = []
        seconds = attempt.clip.seconds
        for index, token in enumerate(attempt.piece.token_ids):
            time = min(seconds, (token - self._tokens.first_timestamp) * POSITION_SECONDS)
            if not spans or spans[-1].closed:
                start = max(time, spans[-1].end if spans else 0)
                spans.append(_Span(index, index, start, seconds))
            elif time < 0:
                spans[-1].text.append(token)
            else:
                spans[-1].end, spans[-1].closed = max(time, spans[-1].start), True
            spans[-1].stop = index + 1
        return spans

    async def _add_times(
        self, attempt: _Attempt, spans: list[_Span], pieces: list[Transcript]
    ) -> None:
        if "segment" in self._options.timestamps:
            for span, piece in zip(spans, pieces, strict=True):
                if (text := self._model.tokenizer.decode(span.text)).strip():
                    piece.segments = [self._segment(attempt, span, piece, text)]
        if attempt.audio and any(span.text for span in spans):
            for piece, words in zip(pieces, await self._time_words(attempt, spans), strict=True):
                piece.words = words

    def _segment(
        self, attempt: _Attempt, span: _Span, piece: Transcript, text: str
    ) -> TimedSegment:
        clip, start, end = attempt.clip, span.start, span.end
        if len(sound := start + np.flatnonzero(_sounding(clip, start, end)) * FRAME_SECONDS):
            first, last = float(sound[0]), float(sound[-1]) + FRAME_SECONDS
            start = first - _KEPT_PAUSE if first - start > _LONG_PAUSE else start
            end = last + _KEPT_PAUSE if end - last > _LONG_PAUSE else end
        return TimedSegment(
            text=text,
            start=round(clip.start + start, 3),
            end=round(clip.start + end, 3),
            tokens=piece.token_ids,
            window_start=round(clip.start, 3),
            temperature=self._prompt.sampling.temperature,
            avg_logprob=self._mean_logprob(piece),
            no_speech_prob=attempt.no_speech,
        )

    async def _time_words(self, attempt: _Attempt, spans: list[_Span]) -> list[list[TimedWord]]:
        model, clip, task = self._model, attempt.clip, self._options.task
        language, texts = attempt.piece.language or "", [span.text for span in spans]
        opening = model.opening(language, task, timed=False)
        match = await model.align(
            audio=attempt.audio,
            tokens=[*opening, *itertools.chain(*texts)],
            first_row=len(opening) - 1,
            positions=max(1, int(clip.seconds / POSITION_SECONDS)),
        )
        words = split_words(model.tokenizer, texts, language if task == "transcribe" else "en")
        return await asyncio.to_thread(time_words, words, match, clip)

    def _mean_logprob(self, piece: Transcript) -> float:
        scored = zip(piece.token_ids, piece.logprobs, strict=True)
        text = [entry.chosen for token, entry in scored if token < self._tokens.first_timestamp]
        return statistics.fmean(text) if text else -math.inf

    def _spend(self, piece: Transcript) -> Transcript:
        if self._tokens_left is not None:
            self._tokens_left -= len(piece.token_ids)
        return piece


def _sounding(clip: Clip, start: float, end: float) -> np.ndarray:
    return clip.sounding[round(start / FRAME_SECONDS) : round(end / FRAME_SECONDS)]


def _part(piece: Transcript, first: int, stop: int) -> Transcript:
    return Transcript(
        token_ids=piece.token_ids[first:stop],
        logprobs=piece.logprobs[first:stop],
        language=piece.language,
    )
