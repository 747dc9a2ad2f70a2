"""Segments and words with their times, from an attempt's timestamp tokens."""

import asyncio
import itertools
from dataclasses import dataclass, field

import numpy as np

from mstar.graph import TimedSegment, TimedWord, Transcript
from mstar.media.recording import FRAME_SECONDS, Clip
from mstar.model.whisper.attempt import Attempt, Decoder
from mstar.model.whisper.config import POSITION_SECONDS
from mstar.model.whisper.words import split_words, time_words

# A segment takes in the pauses around it. Longer ones than the first are cut to the second.
_LONG_PAUSE, _KEPT_PAUSE = 0.3, 0.1


@dataclass
class Span:
    """A segment as a range of an attempt's tokens, with times within the clip."""

    first: int
    stop: int
    start: float
    end: float
    closed: bool = False
    text: list[int] = field(default_factory=list)


def find_spans(attempt: Attempt, first_timestamp: int) -> list[Span]:
    spans: list[Span] = []
    seconds = attempt.clip.seconds
    for index, token in enumerate(attempt.piece.token_ids):
        time = min(seconds, (token - first_timestamp) * POSITION_SECONDS)
        if not spans or spans[-1].closed:
            start = max(time, spans[-1].end if spans else 0)
            spans.append(Span(index, index, start, seconds))
        elif time < 0:
            spans[-1].text.append(token)
        else:
            spans[-1].end, spans[-1].closed = max(time, spans[-1].start), True
        spans[-1].stop = index + 1
    return spans


async def add_times(
    decoder: Decoder, attempt: Attempt, spans: list[Span], pieces: list[Transcript]
) -> None:
    if "segment" in decoder.prompt.options.timestamps:
        for span, piece in zip(spans, pieces, strict=True):
            if (text := decoder.model.tokenizer.decode(span.text)).strip():
                piece.segments = [_segment(decoder, attempt, span, piece, text)]
    if attempt.audio and any(span.text for span in spans):
        for piece, words in zip(pieces, await _time_words(decoder, attempt, spans), strict=True):
            piece.words = words


def _segment(
    decoder: Decoder, attempt: Attempt, span: Span, piece: Transcript, text: str
) -> TimedSegment:
    clip, start, end = attempt.clip, span.start, span.end
    if len(sound := start + np.flatnonzero(sounding(clip, start, end)) * FRAME_SECONDS):
        first, last = float(sound[0]), float(sound[-1]) + FRAME_SECONDS
        start = first - _KEPT_PAUSE if first - start > _LONG_PAUSE else start
        end = last + _KEPT_PAUSE if end - last > _LONG_PAUSE else end
    return TimedSegment(
        text=text,
        start=round(clip.start + start, 3),
        end=round(clip.start + end, 3),
        tokens=piece.token_ids,
        window_start=round(clip.start, 3),
        temperature=decoder.prompt.sampling.temperature,
        avg_logprob=decoder.mean_logprob(piece),
        no_speech_prob=attempt.no_speech,
    )


async def _time_words(
    decoder: Decoder, attempt: Attempt, spans: list[Span]
) -> list[list[TimedWord]]:
    model, clip, task = decoder.model, attempt.clip, decoder.prompt.task
    language, texts = attempt.piece.language or "", [span.text for span in spans]
    opening = model.tokens.opening(language, task, timed=False)
    match = await model.align(
        audio=attempt.audio,
        tokens=[*opening, *itertools.chain(*texts)],
        first_row=len(opening) - 1,
        positions=max(1, int(clip.seconds / POSITION_SECONDS)),
    )
    words = split_words(model.tokenizer, texts, language if task == "transcribe" else "en")
    return await asyncio.to_thread(time_words, words, match, clip)


def sounding(clip: Clip, start: float, end: float) -> np.ndarray:
    return clip.sounding[round(start / FRAME_SECONDS) : round(end / FRAME_SECONDS)]
