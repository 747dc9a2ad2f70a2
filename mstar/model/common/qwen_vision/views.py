"""Turns pictures and videos into the tower's inputs."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from PIL import Image

from mstar.graph import BadRequest, Media
from mstar.media import decode_image, decode_video
from mstar.model.common.qwen_vision.config import Preprocessing, VisionConfig

_MAX_ASPECT = 200
_LOW_DETAIL_PIXELS = 512 * 512
# The makers' bounds on the tokens of a video's view.
MIN_FRAME_TOKENS, MAX_FRAME_TOKENS = 128, 768
# Enough for a wide frame of that many tokens.
_DECODED_EDGE = 1280


@dataclass
class View:
    """What the tower attends over at once: a picture, or neighbouring frames of a video."""

    # uint8 [frames, height, width, 3]. A picture has one frame, which the tower repeats.
    pixels: np.ndarray
    # Its tokens form a grid of this size.
    rows: int
    columns: int
    # Halfway between the times of its first and last frames.
    second: float
    # For a `Splice`.
    key: bytes

    @property
    def tokens(self) -> int:
        return self.rows * self.columns


class VisionProcessor:
    def __init__(self, config: VisionConfig, preprocessing: Preprocessing) -> None:
        self._side, self._frames = config.token_side, config.temporal_patch_size
        self._areas = preprocessing.size.shortest_edge, preprocessing.size.longest_edge
        self._resample = Image.Resampling(preprocessing.resample)

    def picture(self, media: Media) -> View:
        image, (least, most) = decode_image(media), self._areas
        if media.detail == "low":
            most = min(most, max(least, _LOW_DETAIL_PIXELS))
        return self._view([image], self._fit(media, image, least, most), 0.0)

    def video(
        self,
        media: Media,
        fps: float,
        max_frames: int,
        areas: Callable[[int], tuple[float, float]] | None = None,
    ) -> list[View]:
        """`areas` gives, from the number of frames, the least and most pixels of each."""
        video = decode_video(media, fps=fps, max_frames=max_frames, longest_edge=_DECODED_EDGE)
        step, missing = self._frames, -len(video.frames) % self._frames
        frames = video.frames + video.frames[-1:] * missing
        times = video.times + video.times[-1:] * missing
        usual = MIN_FRAME_TOKENS * self._side**2, MAX_FRAME_TOKENS * self._side**2
        size = self._fit(media, frames[0], *(areas(len(frames)) if areas else usual))
        return [
            self._view(frames[n : n + step], size, (times[n] + times[n + step - 1]) / 2)
            for n in range(0, len(frames), step)
        ]

    def _fit(self, media: Media, image: Image.Image, least: float, most: float) -> tuple[int, int]:
        """The columns and rows of tokens that are nearest to its shape and within the bounds."""
        if max(image.size) > _MAX_ASPECT * min(image.size):
            raise BadRequest(f"one side of {media.label} is over {_MAX_ASPECT} times the other")
        columns, rows = (round(side / self._side) for side in image.size)
        area = image.width * image.height
        if columns * rows * self._side**2 > most:
            shrink = math.sqrt(area / most)
            columns, rows = (max(1, math.floor(side / shrink / self._side)) for side in image.size)
        elif columns * rows * self._side**2 < least:
            growth = math.sqrt(least / area)
            columns, rows = (math.ceil(side * growth / self._side) for side in image.size)
        return columns, rows

    def _view(self, frames: list[Image.Image], grid: tuple[int, int], second: float) -> View:
        columns, rows = grid
        size = columns * self._side, rows * self._side
        pixels = np.stack([np.asarray(f.resize(size, self._resample)) for f in frames])
        digest = hashlib.sha256(f"{pixels.shape}".encode())
        digest.update(pixels.data)
        return View(pixels, rows, columns, second, digest.digest())
