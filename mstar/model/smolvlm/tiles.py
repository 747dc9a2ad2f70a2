"""Cuts pictures and videos into the encoder's square tiles."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from mstar.graph import Checkpoint, Media
from mstar.media import decode_image, decode_video
from mstar.model.smolvlm.config import Preprocessing

IMAGE, _BORDER, _OVERVIEW = "<image>", "<fake_token_around_image>", "<global-img>"


@dataclass
class Tiling:
    """A grid of tiles, row by row, then the whole picture as one. The grid may be empty."""

    # Each is uint8 [3, side, side].
    tiles: list[np.ndarray]
    rows: int
    columns: int

    def prompt(self, tokens_per_tile: int) -> str:
        """The text that replaces the picture's placeholder."""
        tile, text = IMAGE * tokens_per_tile, ""
        for row, column in itertools.product(range(1, self.rows + 1), range(1, self.columns + 1)):
            text += f"{_BORDER}<row_{row}_col_{column}>{tile}" + "\n" * (column == self.columns)
        return text + "\n" * bool(self.rows) + f"{_BORDER}{_OVERVIEW}{tile}{_BORDER}"


class Tiler:
    def __init__(self, checkpoint: Checkpoint, preprocessing: Preprocessing) -> None:
        from transformers.models.idefics3.image_processing_pil_idefics3 import (
            Idefics3ImageProcessorPil,
        )

        self._processor: Any = Idefics3ImageProcessorPil.from_pretrained(checkpoint.folder)
        self._tile = preprocessing.max_image_size.longest_edge
        self._stock_edge = preprocessing.size.longest_edge

    def __call__(self, media: Media, fps: float, max_frames: int) -> Iterator[Tiling]:
        """One tiling for a picture. A video is a picture per frame, each of one tile."""
        if media.modality == "image":
            yield self._cut(decode_image(media), media.detail)
            return
        video = decode_video(media, fps=fps, max_frames=max_frames, longest_edge=self._tile)
        for frame in video.frames:
            yield self._cut(frame, "low")

    def _cut(self, image: Image.Image, detail: str) -> Tiling:
        # Rounding down to whole tiles means that only a picture smaller than one is enlarged.
        fitting_edge = max(1, max(image.size) // self._tile) * self._tile
        edges = {"low": self._tile, "high": self._stock_edge}
        edge = edges.get(detail, min(fitting_edge, self._stock_edge))
        processed = self._processor(
            [[image]],
            size={"longest_edge": edge},
            return_row_col_info=True,
            # The encoder does these on its device; bytes are a quarter the size to send.
            do_rescale=False,
            do_normalize=False,
            do_pad=False,
        )
        tiles = [np.asarray(tile, np.uint8) for tile in processed["pixel_values"][0]]
        return Tiling(tiles, processed["rows"][0][0], processed["cols"][0][0])
