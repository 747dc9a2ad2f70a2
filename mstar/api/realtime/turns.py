"""Finds where a speaker's turns begin and end. Times are milliseconds into the session's sound."""

from dataclasses import dataclass

import numpy as np

from mstar.api.realtime.settings import ServerVad
from mstar.media.sound.live import SoundFrames
from mstar.media.sound.voice_activity import FRAME_SAMPLES, SAMPLE_RATE, VoiceActivity

FRAME_MS = 1000 * FRAME_SAMPLES // SAMPLE_RATE
# A recogniser would make up words for a click or a knock.
_SHORTEST_SPEECH_MS = 3 * FRAME_MS
# Speech goes on until the probability is this far below the threshold.
_HYSTERESIS = 0.15
# So that someone who never pauses still gets text: a long turn ends at any pause between words.
LONG_TURN_MS, LONGEST_TURN_MS = 20_000, 30_000
_WORD_PAUSE_MS = 2 * FRAME_MS
# The detector misses speech that peaks far under -40 dBFS, so that is raised, by 30 dB at most.
_LEAST_PEAK, _MOST_GAIN = 0.01, 30
# The peak that it goes by halves in about two seconds.
_PEAK_DECAY = 0.99


@dataclass
class Edge:
    starts: bool
    at_ms: int


class Turns:
    """From probabilities of speech. A turn includes its padding, and the silence that ends it."""

    def __init__(self, now_ms: int) -> None:
        self._now_ms = now_ms
        self.restart(now_ms)

    def restart(self, at_ms: int) -> None:
        """Forget the turn in progress. The next begins no earlier than `at_ms`."""
        self._earliest_ms = at_ms
        self._start_ms: int | None = None
        self._speech_ms = self._silence_ms = 0

    def step(self, probability: float, rule: ServerVad) -> Edge | None:
        self._now_ms += FRAME_MS
        is_speech = probability >= rule.threshold
        is_silence = probability < max(rule.threshold - _HYSTERESIS, rule.threshold / 2)
        if self._start_ms is None:
            if is_silence or not (is_speech or self._speech_ms):
                self._speech_ms = 0
                return None
            self._speech_ms += FRAME_MS
            if self._speech_ms < _SHORTEST_SPEECH_MS:
                return None
            began = self._now_ms - self._speech_ms - rule.prefix_padding_ms
            self._start_ms = max(began, self._earliest_ms)
            return Edge(True, self._start_ms)
        if is_speech:
            self._silence_ms = 0
        elif is_silence or self._silence_ms:
            self._silence_ms += FRAME_MS
        length, pause = self._now_ms - self._start_ms, rule.silence_duration_ms
        if length >= LONG_TURN_MS:
            pause = min(pause, _WORD_PAUSE_MS)
        if (is_silence and self._silence_ms >= pause) or length + FRAME_MS > LONGEST_TURN_MS:
            self.restart(self._now_ms)
            return Edge(False, self._now_ms)
        return None


class TurnDetector(Turns):
    """From sound."""

    def __init__(self, now_ms: int) -> None:
        super().__init__(now_ms)
        self._frames = SoundFrames(SAMPLE_RATE, FRAME_SAMPLES)
        self._voice = VoiceActivity()
        self._peak = 0.0

    def hear(self, sample_rate: int, samples: np.ndarray, rule: ServerVad) -> list[Edge]:
        """Takes 16-bit samples. For a thread to run."""
        frames = self._frames.add(sample_rate, samples.astype(np.float32) / 32768)
        frames = list(map(self._raised, frames))
        probabilities = self._voice.hear(np.stack(frames)).tolist() if frames else []
        return [edge for p in probabilities if (edge := self.step(p, rule))]

    def _raised(self, frame: np.ndarray) -> np.ndarray:
        self._peak = max(self._peak * _PEAK_DECAY, float(np.ptp(frame)) / 2)
        if self._peak >= _LEAST_PEAK:
            return frame
        gain = _LEAST_PEAK / max(self._peak, _LEAST_PEAK / _MOST_GAIN)
        return np.asarray((frame - frame.mean()) * gain, np.float32)
