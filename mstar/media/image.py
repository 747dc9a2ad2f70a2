"""Pictures, as a person looking at the file would see them."""

import contextlib
import io
import warnings

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from mstar.errors import BadRequest, RequestError
from mstar.media.allowance import spend
from mstar.media.detect import HEIC
from mstar.protocol import Media

MAX_PIXELS, MAX_SIDE = 64_000_000, 65_535
# Pillow's other readers include ones that start outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")
# Pillow warns of damaged metadata, which would let any client fill the log.
warnings.filterwarnings("ignore", module=r"PIL\.")


def decode_image(media: Media) -> Image.Image:
    """An upright RGB picture, with any transparency flattened onto white.

    An animation gives its first frame.
    """
    try:
        image = _open(media)
        if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
            raise Image.DecompressionBombError
        spend(image.width * image.height)
        image.load()
        # Viewers show a picture whose EXIF data is damaged.
        with contextlib.suppress(Exception):
            ImageOps.exif_transpose(image, in_place=True)
        return _to_rgb(image)
    except RequestError:
        raise
    except Image.DecompressionBombError:
        raise BadRequest(
            f"{media.label} has more than {MAX_PIXELS:,} pixels, or {MAX_SIDE:,} on a side"
        ) from None
    except UnidentifiedImageError:
        raise BadRequest(f"{media.label} is not one of: {', '.join(_FORMATS)}, HEIC") from None
    except Exception as error:
        # A damaged file can raise nearly anything from inside a format's reader.
        raise BadRequest(f"{media.label} is corrupt: {error}") from None


def _open(media: Media) -> Image.Image:
    """Reads only the header."""
    try:
        return Image.open(io.BytesIO(media.data), formats=_FORMATS)
    except UnidentifiedImageError:
        if not HEIC.match(media.data):
            raise
    try:
        from pillow_heif import HeifImageFile
    except ImportError:
        raise BadRequest(
            f"{media.label} is HEIC, which this server reads only after 'mstar install heic'; "
            "send it as JPEG"
        ) from None
    return HeifImageFile(io.BytesIO(media.data))


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip deep grey rather than scale it."""
    values = np.asarray(image)
    if image.mode == "F":
        # White is 1, unless the values show it to be that of 8 or 16 bits.
        values = np.nan_to_num(values, posinf=0)
        white = next((most for most in (1, 255) if values.max() < 2 * most), 65535)
        grey = (values.clip(0, white) * (255 / white)).round()
    else:
        grey = values.clip(0, 65535) >> 8
    if (transparent := image.info.get("transparency")) is not None:
        grey[values == transparent] = 255
    return Image.fromarray(grey.astype(np.uint8))


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
    if not image.has_transparency_data:
        return image.convert("RGB")
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
