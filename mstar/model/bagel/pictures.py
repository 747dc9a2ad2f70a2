"""Brings a picture to the sizes that the two encoders were trained on."""

import hashlib
from dataclasses import dataclass

import numpy as np
from PIL import Image

from mstar.graph import Media
from mstar.media import decode_image
from mstar.model.bagel.config import BagelConfig

_LEAST_VIT_SIDE = 224
_MOST_PIXELS = 1344**2


@dataclass(frozen=True)
class View:
    """A picture as one encoder reads it."""

    # uint8 [height, width, 3]
    pixels: np.ndarray
    tokens: int
    key: bytes


@dataclass(frozen=True)
class Picture:
    vit: View
    # Only where the reply is a picture too.
    vae: View | None

    @property
    def views(self) -> list[View]:
        return [self.vae, self.vit] if self.vae else [self.vit]

    def __len__(self) -> int:
        """In tokens. Each view lies between two markers."""
        return sum(view.tokens + 2 for view in self.views)


def read_picture(media: Media, config: BagelConfig, with_latents: bool) -> Picture:
    largest, patch = config.largest_side, config.vit.patch_size
    whole = _resized(decode_image(media), largest // 2, largest, config.latent_pixels)
    most = config.vit_side // (2 if media.detail == "low" else 1) * patch
    small = _resized(whole, min(_LEAST_VIT_SIDE, most // 2), most, patch)
    return Picture(
        _view(small, patch), _view(whole, config.latent_pixels) if with_latents else None
    )


def fitted_size(size: tuple[int, int], least: int, most: int, unit: int) -> tuple[int, int]:
    """Sides in whole units: the shorter at least `least`, unless the longer would pass `most`."""

    def scaled(factor: float) -> tuple[int, int]:
        width, height = (unit * max(1, round(round(side * factor) / unit)) for side in size)
        return width, height

    size = scaled(max(least / min(size), min(1, most / max(size))))
    if (area := size[0] * size[1]) > _MOST_PIXELS:
        size = scaled(_MOST_PIXELS / area)
    return scaled(most / max(size)) if max(size) > most else size


def _resized(image: Image.Image, least: int, most: int, unit: int) -> Image.Image:
    return image.resize(fitted_size(image.size, least, most, unit), Image.Resampling.BICUBIC)


def _view(image: Image.Image, unit: int) -> View:
    digest = hashlib.sha256(repr(image.size).encode())
    digest.update((pixels := np.asarray(image)).data)
    return View(pixels, image.width * image.height // unit**2, digest.digest())
