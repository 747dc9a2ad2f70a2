"""The settings that image processors and audio feature extractors have in common."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from mstar.processing.checkpoint import Checkpoint

Channels = tuple[float, float, float]


class PixelSettings(Struct, kw_only=True):
    image_mean: float | Channels = (0.5, 0.5, 0.5)
    image_std: float | Channels = (0.5, 0.5, 0.5)
    do_rescale: bool = True
    rescale_factor: Annotated[float, Meta(gt=0)] = 1 / 255
    do_normalize: bool = True

    @property
    def mean(self) -> list[float]:
        """Per channel, for pixels from 0 to 1, with the rescaling folded in."""
        return self._per_channel(self.image_mean if self.do_normalize else 0.0)

    @property
    def std(self) -> list[float]:
        return self._per_channel(self.image_std if self.do_normalize else 1.0)

    def _per_channel(self, given: float | Channels) -> list[float]:
        white = 255 * (self.rescale_factor if self.do_rescale else 1.0)
        return [value / white for value in (given if isinstance(given, tuple) else [given] * 3)]


class _LogMel(Struct):
    sampling_rate: Literal[16_000] = 16_000
    hop_length: Literal[160] = 160
    n_fft: Literal[400] = 400
    dither: Annotated[float, Meta(ge=0, le=0)] = 0.0
    padding_value: Annotated[float, Meta(ge=0, le=0)] = 0.0


def check_log_mel(checkpoint: Checkpoint) -> None:
    """Refuses a feature extractor that does not make Whisper's spectrogram, as `LogMel` does."""
    if checkpoint.processor_file("feature_extractor"):
        checkpoint.processor("feature_extractor", _LogMel)
