"""Bounds the work done at once, where rows vary widely in size."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def split_by_size(rows: Iterable[T], size: Callable[[T], int], most: int) -> Iterator[list[T]]:
    """Runs of rows whose sizes add up to `most` at most. A larger row goes alone."""
    group: list[T] = []
    total = 0
    for row in rows:
        total += (own := size(row))
        if group and total > most:
            yield group
            group, total = [], own
        group.append(row)
    yield group
