"""Silero VAD (MIT licence), run with NumPy on the weights in its makers' package."""

import functools
import importlib.util
from pathlib import Path

import numpy as np
import soxr
from numpy.lib.stride_tricks import sliding_window_view
from safetensors.numpy import load_file

from mstar.errors import RequestError

SAMPLE_RATE, FRAME_SAMPLES = 16_000, 512
# A frame is seen with the end of the one before it, and with its own end mirrored.
_CONTEXT = 64
_FFT_SIZE, _HOP = 256, 128
_STRIDES = {"conv1": 1, "conv2": 2, "conv3": 2, "conv4": 1}
_WIDTH = 128
# The makers' threshold.
_SPEECH = 0.5
_PEAK = 0.5
# It fires for a moment at the onset of a note or a knock.
_LEAST_SPEECH_FRAMES = 7


class VoiceActivity:
    """One speaker's. Raises `RequestError` if the weights are not installed."""

    def __init__(self) -> None:
        self._weights = _load_weights()
        self._context = np.zeros(_CONTEXT, np.float32)
        self._hidden = self._cell = np.zeros(_WIDTH, np.float32)

    def hear(self, frames: np.ndarray) -> np.ndarray:
        """The probability of speech in each of the next frames, given as [count, 512]."""
        weights = self._weights
        gates = (self._encode(frames) @ weights["lstm_cell.weight_ih"])[:, 0]
        gates += weights["lstm_cell.bias_ih"] + weights["lstm_cell.bias_hh"]
        states = np.stack([self._step(row) for row in gates])
        logits = np.maximum(states, 0) @ weights["final_conv.weight"] + weights["final_conv.bias"]
        return _sigmoid(logits[:, 0])

    def _encode(self, frames: np.ndarray) -> np.ndarray:
        """Products go frame by frame: a larger one would wake BLAS's threads, which then spin."""
        weights = self._weights
        before = np.concatenate([self._context[None], frames[:-1, -_CONTEXT:]])
        self._context = frames[-1, -_CONTEXT:].copy()
        padded = np.concatenate([before, frames, frames[:, -2 : -2 - _CONTEXT : -1]], axis=1)
        windows = sliding_window_view(padded, _FFT_SIZE, axis=1)[:, ::_HOP]
        x = np.hypot(*np.split(windows.copy() @ weights["stft_conv.weight"], 2, axis=-1))
        for name, stride in _STRIDES.items():
            edge = np.zeros_like(x[:, :1])
            taps = sliding_window_view(np.concatenate([edge, x, edge], axis=1), 3, axis=1)
            taps = taps[:, ::stride].reshape(len(frames), -1, 3 * x.shape[-1])
            x = np.maximum(taps @ weights[f"{name}.weight"] + weights[f"{name}.bias"], 0)
        return x

    def _step(self, from_input: np.ndarray) -> np.ndarray:
        gates = (from_input + self._hidden @ self._weights["lstm_cell.weight_hh"]).reshape(4, -1)
        admit, keep, _, show = _sigmoid(gates)
        self._cell = keep * self._cell + admit * np.tanh(gates[2])
        self._hidden = show * np.tanh(self._cell)
        return self._hidden


def find_speech(samples: np.ndarray, sample_rate: int) -> np.ndarray:
    """Per frame of a float32 clip of any level, whether it is speech. A second takes about 3 ms."""
    if sample_rate != SAMPLE_RATE:
        samples = soxr.resample(samples, sample_rate, SAMPLE_RATE)
    frames = samples[: len(samples) // FRAME_SAMPLES * FRAME_SAMPLES].reshape(-1, FRAME_SAMPLES)
    if len(frames) < _LEAST_SPEECH_FRAMES or not (peak := np.ptp(frames) / 2):
        return np.zeros(len(frames), bool)
    found = VoiceActivity().hear((frames - frames.mean()) / peak * _PEAK) > _SPEECH
    lasting = sliding_window_view(found, _LEAST_SPEECH_FRAMES).all(1)
    return np.convolve(lasting, np.ones(_LEAST_SPEECH_FRAMES)) > 0


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(0.5 * x)


@functools.cache
def _load_weights() -> dict[str, np.ndarray]:
    """Each as [inputs, outputs]. The package is only located, since importing it loads torch."""
    package = importlib.util.find_spec("silero_vad")
    path = Path(package.origin).parent if package and package.origin else None
    if not path or not (path := path / "data" / "silero_vad_16k.safetensors").exists():
        raise RequestError(
            "voice detection needs the package 'silero-vad' 6.3, which this server lacks", 501
        )
    return {
        name: array.reshape(len(array), -1).T.copy() if array.ndim > 1 else array
        for name, array in load_file(path).items()
    }
