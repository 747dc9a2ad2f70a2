"""What the families that speak a text have in common."""

from typing import Annotated

from msgspec import Meta, Struct

MAX_CHARACTERS = 20_000


class ChunkSettings(Struct, kw_only=True):
    first_chunk_frames: Annotated[int, Meta(ge=1, le=64)] = 1
    chunk_frames: Annotated[int, Meta(ge=1, le=64)] = 8

    def __post_init__(self) -> None:
        if self.first_chunk_frames > self.chunk_frames:
            raise ValueError("first_chunk_frames cannot be more than chunk_frames")

    @property
    def chunk_sizes(self) -> list[int]:
        first, most = self.first_chunk_frames, self.chunk_frames
        return sorted({min(first << doublings, most) for doublings in range(most.bit_length() + 1)})
