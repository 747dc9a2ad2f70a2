"""Raises faint speech to the level of the rest. Recognisers skip what is much quieter."""

import itertools

import numpy as np

from mstar.media.sound.decode import as_float
from mstar.media.sound.voice_activity import FRAME_SAMPLES, SAMPLE_RATE, find_speech

STEP_SECONDS = 0.1
# Every clip is measured, so only a few of its samples are.
_STRIDE = 11
# The steps on either side that a syllable is compared with.
_REACH = 4
# A syllable rises this far over the least near it, which hiss and hum do not.
_SYLLABLE_RISE = 1.6
# Sound is faint 11 dB under its clip's loudest, and anywhere under -45 dBFS.
_FAINT, _LEAST_REFERENCE = 0.28, 0.02
# What it is raised to, beside the loudest.
_RAISED = 0.6
# Within a stretch, what lies further under its loudest is a pause.
_DEEPEST = 0.01
# A pause between sentences: its level beside the loudest, its length, and the sound on either side.
_PAUSE, _PAUSE_STEPS, _SENTENCE_STEPS = 0.15, 6, 6
# Below this lies only rounding.
_NOTHING = 1e-6
# A shorter stretch is a sentence's soft words, unless it is 16 dB under.
_LONG_STRETCH_STEPS, _VERY_FAINT = 12, 0.16
_LEAST_VARYING_STEPS = 3


class Loudness:
    """A clip's level over time. It takes tens of microseconds, unlike the voice detector."""

    def __init__(self, samples: np.ndarray, sample_rate: int) -> None:
        self._size = size = round(STEP_SECONDS * sample_rate)
        steps = samples[: len(samples) // size * size].reshape(-1, size)
        self._levels = levels = amplitudes(steps[:, ::_STRIDE])
        around = np.concatenate([levels[:1]] * _REACH + [levels] + [levels[-1:]] * _REACH)
        around = around[np.arange(2 * _REACH + 1)[:, None] + np.arange(len(levels))]
        self._peaks = around.max(0)
        self._reference = max(float(levels.max(initial=0)), _LEAST_REFERENCE)
        # Per step, whether it may be part of a syllable, however faint.
        self.varying = levels > _SYLLABLE_RISE * around.min(0) + _NOTHING

    def faint_stretches(self) -> list[slice]:
        """The runs of steps that may hold faint speech. Most clips have none."""
        faint = self._peaks < _FAINT * self._reference
        if np.count_nonzero(faint & self.varying) < _LEAST_VARYING_STEPS:
            return []
        return [
            run
            for run in itertools.starmap(slice, _runs(faint))
            if self.varying[run].sum() >= _LEAST_VARYING_STEPS
            and (
                run.stop - run.start >= _LONG_STRETCH_STEPS
                or np.median(self._peaks[run]) < _VERY_FAINT * self._reference
            )
        ]

    def longest_pause(self) -> float | None:
        """The time of its middle, if the clip has a pause with a sentence on either side."""
        quiet = self._levels < _PAUSE * self._reference
        sound = np.flatnonzero(self.varying & ~quiet)
        if len(sound) < 2 * _SENTENCE_STEPS:
            return None
        begin, end = int(sound[_SENTENCE_STEPS - 1]), sound[-_SENTENCE_STEPS]
        first, stop = max(_runs(quiet[begin:end]), key=lambda run: run[1] - run[0], default=(0, 0))
        return (begin + (first + stop) / 2) * STEP_SECONDS if stop - first >= _PAUSE_STEPS else None

    def levelled(self, samples: np.ndarray, sample_rate: int) -> np.ndarray:
        """With the stretches raised in which the detector hears speech; else the same array."""
        size, gains = self._size, np.ones(len(self._levels))
        for run in self.faint_stretches():
            peaks = np.maximum(self._peaks[run], _DEEPEST * self._peaks[run].max())
            piece = as_float(samples[run.start * size : run.stop * size])
            speech = find_speech(_amplified(piece, self._reference / peaks, size), sample_rate)
            if speech.any():
                steps = np.flatnonzero(speech) * FRAME_SAMPLES / SAMPLE_RATE / STEP_SECONDS
                heard = peaks[np.minimum(steps.astype(int), len(peaks) - 1)]
                # The noise in a pause is raised no more than the speech around it.
                gains[run] = _RAISED * self._reference / np.maximum(peaks, np.quantile(heard, 0.2))
        return _amplified(as_float(samples), gains, size) if (gains > 1).any() else samples


def amplitudes(frames: np.ndarray) -> np.ndarray:
    """Of each row, without any constant offset."""
    frames, size = as_float(frames), frames.shape[1]
    # Several times as fast as `std`. Measured from its first sample, a frame's sums stay small.
    frames = frames - frames[:, :1]
    sums, squares = np.einsum("ij->i", frames), np.einsum("ij,ij->i", frames, frames)
    return np.sqrt(np.maximum(squares - sums * sums / size, 0) / size)


def _runs(flags: np.ndarray) -> list[tuple[int, int]]:
    padded = np.concatenate([[False], flags, [False]])
    edges = np.flatnonzero(padded[1:] != padded[:-1]).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def _amplified(samples: np.ndarray, gains: np.ndarray, size: int) -> np.ndarray:
    """`gains` has one for each `size` samples. An offset would be raised too, so it goes."""
    places, middles = np.arange(len(samples)), (np.arange(len(gains)) + 0.5) * size
    offsets = samples[: len(gains) * size].reshape(-1, size).mean(1)
    centred = samples - np.interp(places, middles, offsets)
    return np.asarray(centred * np.interp(places, middles, gains), np.float32)
