"""What a sequence was made from. It names the sequence's pages, and can make them again."""

import bisect
import hashlib
from array import array
from itertools import chain
from typing import Any, Self

from msgspec import Struct, field, structs

# What one position holds: a token id, or a frame of several codes and then its condition.
Token = int | tuple[int, ...]


def first_code(token: Token | list[int]) -> int:
    return token if isinstance(token, int) else token[0]


class BidirectionalSpan(Struct, array_like=True):
    """The tokens of one call with full attention. What is cached for each depends on all."""

    start: int
    end: int
    # The sequence's position before and after it.
    positions: tuple[int, int]
    inputs: dict[str, Any]
    # Stands in for each of its tokens.
    mark: int


class TokenHistory(Struct, array_like=True):
    """Kept only while a sequence is made of token calls through one node."""

    node: str | None = None
    tokens: list[Token] = field(default_factory=list)
    # The tokens that embeddings replaced, a stand-in for the content at each, and the embeddings.
    places: list[int] = field(default_factory=list)
    marks: list[int] = field(default_factory=list)
    embeddings: list[Any] = field(default_factory=list)
    shareable: bool = True
    # Those worked out so far. Tokens are only ever added, so they stay right.
    keys: list[bytes] = field(default_factory=list)
    # Per axis, the positions of the tokens up to the last that was given its own. Any later token
    # is at its index plus `shift`. These lists are replaced, never changed.
    positions: list[list[int]] = field(default_factory=list)
    shift: int = 0
    # The tokens went into a recurrent state as well.
    has_state: bool = False
    # Like `positions`, this list is replaced.
    blocks: list[BidirectionalSpan] = field(default_factory=list)
    # The name of the request's LoRA adapter, and the digest of its content.
    adapter: str = ""
    adapter_digest: str = ""
    # The request's, which is hashed beside that of the cache.
    cache_salt: str | None = None

    def copy(self) -> Self:
        return structs.replace(
            self,
            tokens=[*self.tokens],
            places=[*self.places],
            marks=[*self.marks],
            keys=[*self.keys],
            embeddings=[*self.embeddings],
        )

    def mark(self, key: bytes, count: int) -> None:
        """The next `count` places hold the content that `key` digests."""
        self.marks += [_mark(key)] * count

    def enclose(self, length: int, advance: int, inputs: dict[str, Any], key: bytes) -> None:
        """The next `length` tokens form a block, all of whose content is in `key`."""
        start = len(self.tokens)
        positions = (start + self.shift, start + self.shift + advance)
        self.blocks = [
            *self.blocks,
            BidirectionalSpan(start, start + length, positions, inputs, _mark(key)),
        ]

    def stages(self) -> list[Self]:
        """It after each of the fewest calls that would make it again. A block needs its own."""
        edges = {
            index: position
            for block in self.blocks
            for index, position in zip((block.start, block.end), block.positions, strict=True)
            if 0 < index < len(self.tokens)
        }
        return [*(self._up_to(index, position) for index, position in edges.items()), self]

    def _up_to(self, end: int, position: int) -> Self:
        spliced = bisect.bisect_left(self.places, end)
        return structs.replace(
            self,
            tokens=self.tokens[:end],
            places=self.places[:spliced],
            marks=self.marks[:spliced],
            keys=[],
            shift=position - end,
            blocks=[block for block in self.blocks if block.end <= end],
        )

    def place(self, offsets: list[list[int]], advance: int) -> None:
        """Give the tokens that are added next their positions, as a segment does."""
        length = len(self.tokens)
        before = self.positions_in(0, length) or [list(range(length))] * len(offsets)
        self.positions = [
            known + [length + self.shift + offset for offset in new]
            for known, new in zip(before, offsets, strict=True)
        ]
        self.shift += advance - len(offsets[0])

    def positions_in(self, start: int, end: int) -> list[list[int]] | None:
        """Per axis, or None where each token is at its index."""
        given = [
            [*axis[start:end], *range(max(start, len(axis)) + self.shift, end + self.shift)]
            for axis in self.positions
        ]
        return given if any(axis != list(range(start, end)) for axis in given) else None

    def block_hashes(self, salt: str | None, page_size: int) -> list[bytes]:
        """A key per full page, which covers all that comes before it too."""
        if salt is None or not self.shareable:
            return []
        start = len(self.keys) * page_size
        rest: list[Any] = self.tokens[start:]
        codes = len(rest[0]) if rest and isinstance(rest[0], tuple) else 0
        content, step = array("q", [*chain.from_iterable(rest)] if codes else rest), codes or 1
        for place, mark in zip(self.places, self.marks, strict=True):
            if place >= start:
                content[(place - start + 1) * step - 1] = mark
        for block in self.blocks:
            if (count := block.end - max(block.start, start)) > 0:
                content[block.end - start - count : block.end - start] = (
                    array("q", [block.mark]) * count
                )
        packed, width = content.tobytes(), page_size * step * content.itemsize
        root = f"{self.adapter_digest}{self.adapter}{self.node}/{salt}"
        root += f"\0{self.cache_salt}" if self.cache_salt else ""
        key = self.keys[-1] if self.keys else hashlib.sha256(root.encode()).digest()
        for end in range(width, len(packed) + 1, width):
            page, first = packed[end - width : end], len(self.keys) * page_size
            if self.positions:
                for axis in self.positions_in(first, first + page_size) or ():
                    page += array("q", axis).tobytes()
            self.keys.append(key := hashlib.sha256(key + page).digest())
        return self.keys


def _mark(key: bytes) -> int:
    """Negative, so that no token can pass for it."""
    return ~(int.from_bytes(hashlib.sha256(key).digest()[:8]) >> 1)
