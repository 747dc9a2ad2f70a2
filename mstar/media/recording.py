"""Long recordings, cut at pauses into clips that a model can take."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mstar.media.sound.decode import (
    PADDING_SECONDS,
    as_float,
    plain_samples,
    resampled,
    sound_blocks,
)
from mstar.media.sound.loudness import STEP_SECONDS, Loudness, amplitudes
from mstar.media.sound.voice_activity import FRAME_SAMPLES, SAMPLE_RATE, find_speech
from mstar.protocol import Media

FRAME_SECONDS, VOICE_FRAME_SECONDS = 0.02, FRAME_SAMPLES / SAMPLE_RATE
# A pause between phrases lasts this long; the gap inside a word does not.
_PAUSE_FRAMES = 15
# -66 dBFS. Models make up words for silence, so it must never reach them.
_SILENT_LEVEL = 5e-4
_GLANCE_STRIDE = 32
_SYLLABLE_FRAMES, _STEADY_RANGE = 8, 1.3
# Speech seldom falls 20 dB under its loud moments.
_SPEECH_RANGE = 0.1
# Models also make up words for a scrap of sound, so no cut leaves less than this.
_MIN_TAIL_SECONDS = 2


@dataclass(eq=False)
class Clip:
    """Mono samples that begin `start` seconds into their recording."""

    # Float32, or int16 where the file had those, which halves what a worker is sent.
    samples: np.ndarray
    sample_rate: int
    start: float = 0.0

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.sample_rate

    @property
    def end(self) -> float:
        return self.start + self.seconds

    @cached_property
    def levels(self) -> np.ndarray:
        """The amplitude of each whole frame, without any constant offset."""
        return self._levels(1)

    def _levels(self, stride: int) -> np.ndarray:
        size = round(FRAME_SECONDS * self.sample_rate)
        frames = self.samples[: len(self.samples) // size * size].reshape(-1, size)
        return amplitudes(frames[::stride])

    @cached_property
    def loudness(self) -> Loudness:
        return Loudness(self.samples, self.sample_rate)

    def varying_seconds(self) -> float:
        """How much of it may be speech, by its level alone."""
        return np.count_nonzero(self.loudness.varying) * STEP_SECONDS

    async def levelled(self) -> "Clip":
        """With any faint speech raised to the level of the rest."""
        if not self.loudness.faint_stretches():
            return self
        samples = await asyncio.to_thread(self.loudness.levelled, self.samples, self.sample_rate)
        return self if samples is self.samples else Clip(samples, self.sample_rate, self.start)

    async def speech(self) -> np.ndarray:
        """The times in this clip of the voice detector's frames that hold speech."""
        found = await asyncio.to_thread(find_speech, as_float(self.samples), self.sample_rate)
        return np.flatnonzero(found) * VOICE_FRAME_SECONDS

    @property
    def is_silent(self) -> bool:
        """Ask it of a `levelled` clip, in which no speech is this faint."""
        # A few frames are enough to show that nearly any clip is not.
        if self._levels(_GLANCE_STRIDE).max(initial=0) >= _SILENT_LEVEL:
            return False
        return bool(self.levels.max(initial=0) < _SILENT_LEVEL)

    @property
    def is_steady(self) -> bool:
        """As even as hiss or hum, with no syllable that stands out."""
        levels = np.convolve(self.levels, np.ones(_SYLLABLE_FRAMES), "valid")
        return bool(levels.max() < _STEADY_RANGE * np.median(levels))

    @cached_property
    def sounding(self) -> np.ndarray:
        """Per frame, whether it is loud enough beside the clip's loud frames to be speech."""
        loud = np.quantile(self.levels, 0.98) if len(self.levels) else 0
        return self.levels > max(loud * _SPEECH_RANGE, _SILENT_LEVEL)

    def part(self, begin: float, end: float | None = None) -> "Clip":
        """Between two times, counted from this clip's start."""
        rate = self.sample_rate
        first, last = round(begin * rate), None if end is None else round(end * rate)
        return Clip(self.samples[first:last], rate, self.start + first / rate)

    def split(self, earliest: float, latest: float) -> tuple["Clip", "Clip"]:
        """Cut at the quietest moment between two times. Among equals the latest wins."""
        power = np.square(self.levels, dtype=float)
        around = np.convolve(power, np.hanning(_PAUSE_FRAMES + 2), "same")
        first, last = round(earliest / FRAME_SECONDS), round(latest / FRAME_SECONDS)
        cut = (last - int(around[first : last + 1][::-1].argmin())) * FRAME_SECONDS
        return self.part(0, cut), self.part(cut)

    def halves(self) -> tuple["Clip", "Clip"]:
        return self.split(self.seconds / 3, self.seconds * 2 / 3)


def ready_clip(media: Media, sample_rate: int, max_seconds: float) -> Clip | None:
    """The file's samples, if they need no decoding, resampling or cutting."""
    plain = plain_samples(media)
    if plain and plain[0] == sample_rate and len(plain[1]) <= max_seconds * sample_rate:
        return Clip(plain[1], sample_rate)
    return None


class Recording:
    """A file, checked to its end. One longer than a window is decoded again as it is needed.

    That keeps hours of samples out of memory. Make it in `prepare`, since it can take seconds.
    """

    def __init__(
        self, media: Media, sample_rate: int, window_seconds: float, max_seconds: float
    ) -> None:
        self._media, self._sample_rate = media, sample_rate
        self._window_seconds, self._max_seconds = window_seconds, max_seconds
        self._whole = ready_clip(media, sample_rate, min(window_seconds, max_seconds))
        if self._whole:
            self.duration = self._whole.seconds
            return
        kept, seconds, fits = [], 0.0, True
        for rate, block in sound_blocks(media, max_seconds):
            seconds += len(block) / rate
            # Rounded, so that the sum over many blocks has no stray digits.
            self.duration = round(seconds, 7)
            if fits := self.duration <= window_seconds + PADDING_SECONDS:
                kept.append((rate, block))
        if fits:
            parts = list(resampled(kept, sample_rate))
            samples = np.concatenate(parts) if parts[1:] else parts[0]
            self._whole = Clip(samples, sample_rate).part(0, window_seconds)
            # Measured here, to spare the conductor's loop.
            _ = self._whole.loudness

    @property
    def is_long(self) -> bool:
        return self._whole is None

    async def windows(self) -> AsyncIterator[Clip]:
        """Clips of at most a window each, which join to the whole with no gap or overlap."""
        if self._whole:
            yield self._whole
            return
        clips = self._cut()
        while clip := await asyncio.to_thread(next, clips, None):
            yield clip

    def _cut(self) -> Iterator[Clip]:
        window, rate = self._window_seconds, self._sample_rate
        tail = min(_MIN_TAIL_SECONDS, window / 4)
        blocks = resampled(sound_blocks(self._media, self._max_seconds), rate)
        rest = Clip(np.zeros(0, np.float32), rate)
        while True:
            parts, wanted = [rest.samples], (window + tail) * rate - len(rest.samples)
            while wanted > 0 and (block := next(blocks, None)) is not None:
                parts.append(block)
                wanted -= len(block)
            rest = Clip(np.concatenate(parts), rate, rest.start)
            if rest.seconds <= window:
                yield rest
                return
            clip, rest = rest.split(window * 2 / 3, min(window, rest.seconds - tail))
            yield clip
