"""A prompt as runs of text and pictures."""

from dataclasses import dataclass
from typing import NamedTuple, Self

from mstar.graph import StartupError, TextPrompt, Tokenizer
from mstar.model.bagel.options import Phase
from mstar.model.bagel.pictures import Picture

PATCH = "<|image_pad|>"

Piece = list[int] | Picture


class Markers(NamedTuple):
    text_start: int
    text_end: int
    picture_start: int
    picture_end: int
    # Embeddings replace these two: the ViT's and the autoencoder's.
    patch: int
    latent: int

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> Self:
        text, picture = ("<|im_start|>", "<|im_end|>"), ("<|vision_start|>", "<|vision_end|>")
        names = (*text, *picture, PATCH, "<|vision_pad|>")
        ids = {name: n for name in names if (n := tokenizer.backend.token_to_id(name)) is not None}
        if missing := [name for name in names if name not in ids]:
            raise StartupError(f"the tokenizer lacks {', '.join(missing)}")
        return cls(*ids.values())


@dataclass(frozen=True)
class Canvas:
    """The picture to make, in latent tokens."""

    rows: int
    columns: int
    phases: list[Phase]

    @property
    def tokens(self) -> int:
        return self.rows * self.columns + 2


@dataclass(kw_only=True)
class BagelPrompt(TextPrompt):
    context: list[Piece]
    # Before a picture this is the last text, which guidance contrasts with its absence. It is
    # empty if the prompt ends in a picture.
    ending: list[int]
    canvas: Canvas | None
    thinks: bool
