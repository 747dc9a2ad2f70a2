"""Cuts a call's sound into the overlapping spans that the encoder reads, one per frame.

Frame k is made of 15 spectra, of which the last is centred on the frame's first sample. It can
therefore run once 12.5 ms of it have arrived, which hides the delay of resampling.
"""

import numpy as np

from mstar.graph import BadRequest, Media
from mstar.media import SoundFrames
from mstar.model.nemotron_duplex.config import FRAME_SAMPLES, INPUT_RATE

HOP, TAPER, SPECTRA = 160, 400, 15
SPAN = (SPECTRA - 1) * HOP + TAPER
_AHEAD = TAPER // 2
_EMPHASIS = np.float32(0.97)


class Spans:
    """One call's. An item is `SPAN` float32 samples as bytes, which reach the device in a batch."""

    def __init__(self, max_seconds: float) -> None:
        self._hops = SoundFrames(INPUT_RATE, HOP, max_seconds)
        self._last_sample = np.zeros(1, np.float32)
        self._held = np.zeros(0, np.float32)
        self._has_begun = False

    def read(self, part: str | Media) -> list[bytes]:
        return self._cut(self._hops.read(part))

    def finish(self) -> list[bytes]:
        """Silence completes a frame that has begun."""
        spans = self._cut(self._hops.finish())
        if not len(self._held):
            raise BadRequest("this model answers only while it hears audio, and none was sent")
        if not self._has_begun or len(self._held) > SPAN - _AHEAD:
            spans += self._cut([np.zeros(HOP, np.float32)])
        return spans

    def _cut(self, hops: list[np.ndarray]) -> list[bytes]:
        samples = np.concatenate([self._last_sample, *hops])
        self._last_sample = samples[-1:].copy()
        held = np.concatenate([self._held, samples[1:] - _EMPHASIS * samples[:-1]])
        if not self._has_begun and len(held) > _AHEAD:
            self._has_begun = True
            held = np.pad(np.pad(held, (_AHEAD, 0), "reflect"), (SPAN - TAPER, 0))
        starts = range(0, len(held) - SPAN + 1, FRAME_SAMPLES)
        self._held = held[len(starts) * FRAME_SAMPLES :].copy()
        return [held[start : start + SPAN].tobytes() for start in starts]
