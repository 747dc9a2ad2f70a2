"""Which CUDA graphs a worker captures, given what each costs."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass

# By compile level. Finer buckets pad less, and take longer to capture and more memory.
_ROW_BUCKETS = (
    tuple(1 << n for n in range(10)),
    (1, 2, 4, 8, 16, 24, 32, 48, 64, 80, *range(96, 256, 32), *range(256, 513, 64)),
    (*range(1, 8), *range(8, 64, 4), *range(64, 128, 8), *range(128, 513, 16)),
)
_TOKEN_BUCKETS = (
    tuple(1 << n for n in range(4, 13)),
    (16, 32, 64, 96, *range(128, 512, 64), *range(512, 2048, 128), *range(2048, 4097, 256)),
    (8, *range(16, 128, 16), *range(128, 512, 32), *range(512, 2048, 64), *range(2048, 4097, 128)),
)


def decode_sizes(max_rows: int, level: int = 1) -> list[int]:
    return _up_to(_ROW_BUCKETS[level], max_rows)


def prefill_sizes(max_tokens: int, level: int = 1) -> list[int]:
    return _up_to(_TOKEN_BUCKETS[level], max_tokens)


def fit(sizes: list[int], needed: int) -> int | None:
    """The smallest of the sorted `sizes` that is enough."""
    index = bisect.bisect_left(sizes, needed)
    return sizes[index] if index < len(sizes) else None


def _up_to(buckets: tuple[int, ...], most: int) -> list[int]:
    largest = min(most, buckets[-1])
    return [size for size in buckets if size < largest] + [largest]


@dataclass(frozen=True)
class CaptureSizes:
    """The buckets of one kind of step, smallest first. They share one pool."""

    sizes: Sequence[int]
    # The pool takes `base_bytes`, and `unit_bytes` per row or token of its largest bucket.
    base_bytes: float
    unit_bytes: float
    # What each bucket holds beside the pool.
    bucket_bytes: float

    def cost(self, count: int) -> float:
        """The bytes that the first `count` buckets hold together."""
        if not count:
            return 0
        return self.base_bytes + self.unit_bytes * self.sizes[count - 1] + self.bucket_bytes * count


def choose(candidates: Sequence[CaptureSizes], room: float, eager_bytes: float) -> list[int]:
    """How many buckets of each to capture, so that an eager step still fits in `room`."""
    counts = [0] * len(candidates)
    left = room - eager_bytes
    by_cost_alone = sorted(
        (candidate.base_bytes + candidate.unit_bytes * size + candidate.bucket_bytes, index, place)
        for index, candidate in enumerate(candidates)
        for place, size in enumerate(candidate.sizes)
    )
    for _, index, place in by_cost_alone:
        added = candidates[index].cost(place + 1) - candidates[index].cost(place)
        if counts[index] == place and added <= left:
            counts[index] += 1
            left -= added
    return counts
