"""The frames that both V-JEPA families read from a request."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mstar.graph import BadRequest, GenerateRequest, Media, Ref, Walk
from mstar.media import decode_frames, decode_image
from mstar.media.video import evenly_spaced


@dataclass
class Clip:
    # Each is uint8 [frames, height, width, 3].
    pieces: list[np.ndarray]
    # The frames to use, by their numbers across the pieces. Repeats are made on the device.
    order: list[int]

    def __len__(self) -> int:
        return len(self.order)

    def encode(self, walk: Walk, form: dict[str, Any] | None = None) -> Ref:
        return walk(pieces=self.pieces, order=self.order, form=form)


def files_of(request: GenerateRequest) -> list[Media]:
    if request.text or request.raw_prompt:
        raise BadRequest("this model takes no text")
    return request.media


def read_clip(files: list[Media], count: int | None, most: int, shortest_edge: int | None) -> Clip:
    """Exactly `count` evenly spaced frames. With no count, all that there are up to `most`."""
    kinds = [file.modality for file in files]
    if kinds == ["video"]:
        pieces = [decode_frames(files[0], count or most, shortest_edge)]
    elif set(kinds) == {"image"}:
        pieces = [np.asarray(decode_image(file))[None] for file in files]
    else:
        raise BadRequest("the request needs one video, or else pictures as its frames")
    total = sum(map(len, pieces))
    return Clip(pieces, evenly_spaced(total, count or min(total, most)))
