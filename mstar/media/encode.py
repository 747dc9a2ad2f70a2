"""A model's output arrays in their wire formats."""

import io
from typing import Any

import numpy as np
from PIL import Image

from mstar.errors import RequestError
from mstar.protocol import Chunk

_QUICK_BYTES = 1 << 20


def is_slow_to_encode(modality: str, item: Any, dtype: str) -> bool:
    """Whether it needs a thread, so as not to hold up other streams.

    A plain copy keeps the interpreter's lock anyway, and a thread would make it into fresh pages.
    """
    if getattr(item, "nbytes", 0) <= _QUICK_BYTES:
        return modality == "image"
    return modality in ("image", "audio") or item.dtype != dtype


def encode_item(modality: str, item: Any, sample_rate: int | None, dtype: str = "float32") -> Chunk:
    array = np.asarray(item)
    # A client could not tell such samples from silence, and a robot would act on such actions.
    if modality in ("audio", "action") and not np.isfinite(array).all():
        raise RequestError(f"the model failed: its {modality} output is NaN or infinite")
    if modality == "audio":
        pcm = (array.clip(-1, 1) * 32767).round().astype("<i2")
        return Chunk(modality, pcm.tobytes(), {"sample_rate": sample_rate})
    if modality == "image":
        file = io.BytesIO()
        Image.fromarray(array).save(file, "PNG", compress_level=1)
        return Chunk(modality, file.getvalue())
    metadata = {"shape": list(array.shape), "dtype": dtype}
    return Chunk(
        modality, array.astype(np.dtype(dtype).newbyteorder("<"), copy=False).tobytes(), metadata
    )
