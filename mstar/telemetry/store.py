"""Metric values as plain lists, which are cheap to update, send and add up."""

from bisect import bisect_left
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import msgspec

from mstar.transport.messages import Series


class MetricDefinition(msgspec.Struct, forbid_unknown_fields=True):
    kind: Literal["counter", "gauge", "histogram"]
    description: str
    labels: tuple[str, ...] = ()
    buckets: tuple[float, ...] = ()


DEFINITIONS = msgspec.yaml.decode(
    Path(__file__).with_name("metrics.yaml").read_bytes(), type=dict[str, MetricDefinition]
)


class MetricStore:
    """A counter or gauge is [value]. A histogram is each bucket's own count, and then the sum."""

    def __init__(self) -> None:
        self._values: dict[tuple[str, tuple[str, ...]], list[float]] = {}

    def add(self, family: str, amount: float, *labels: str) -> None:
        self.values_of(family, *labels)[0] += amount

    def observe(self, family: str, value: float, *labels: str) -> None:
        values = self.values_of(family, *labels)
        values[bisect_left(DEFINITIONS[family].buckets, value)] += 1
        values[-1] += value

    def merge(self, others: Iterable[Series]) -> None:
        for series in others:
            values = self.values_of(series.family, *series.labels)
            values[:] = map(sum, zip(values, series.values, strict=True))

    def series(self) -> list[Series]:
        """A copy, which any thread may take."""
        return [Series(*key, values.copy()) for key, values in self._values.copy().items()]

    def values_of(self, family: str, *labels: str) -> list[float]:
        """The series itself, for a caller that adds to it too often to look it up each time."""
        if (values := self._values.get((family, labels))) is None:
            buckets = DEFINITIONS[family].buckets
            values = self._values[family, labels] = [0.0] * (len(buckets) + 2 if buckets else 1)
        return values
