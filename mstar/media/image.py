"""Pictures, as a person looking at the file would see them."""

import io

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from mstar.errors import BadRequest, RequestError
from mstar.media.allowance import spend
from mstar.protocol import Media

MAX_PIXELS, MAX_SIDE = 64_000_000, 65_535
# Pillow's other readers include ones that start outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM")


def decode_image(media: Media) -> Image.Image:
    """An upright RGB picture, with any transparency flattened onto white."""
    try:
        image = Image.open(io.BytesIO(media.data), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
            raise Image.DecompressionBombError
        spend(image.width * image.height)
        return _to_rgb(ImageOps.exif_transpose(image))
    except RequestError:
        raise
    except Image.DecompressionBombError:
        raise BadRequest(
            f"{media.label} has more than {MAX_PIXELS:,} pixels, or {MAX_SIDE:,} on a side"
        ) from None
    except UnidentifiedImageError:
        raise BadRequest(f"{media.label} is not one of: {', '.join(_FORMATS)}") from None
    except Exception as error:
        # A damaged file can raise nearly anything from inside a format's reader.
        raise BadRequest(f"{media.label} is corrupt: {error}") from None


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):
        # Pillow would clip 16-bit grey to white rather than scale it.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if not image.has_transparency_data:
        return image.convert("RGB")
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
