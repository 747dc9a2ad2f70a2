"""Copies the engine's metrics to Triton's metrics port."""

import logging
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import triton_python_backend_utils as pb_utils

log = logging.getLogger(__name__)

_PERIOD_SECONDS = 0.5


class MetricsMirror:
    """A histogram becomes three gauges, `_bucket`, `_sum` and `_count`, which queries read alike.

    Triton's own histograms take single observations, and the workers send totals.
    """

    def __init__(self, collect: Callable[[], Iterable[Any]], labels: Mapping[str, str]) -> None:
        self._collect = collect
        self._labels = dict(labels)
        self._families: dict[str, Any] = {}
        # Per series, Triton's metric and the value that it last got.
        self._series: dict[tuple[str, tuple[str, ...]], tuple[Any, float]] = {}
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stopped.set()
        self._thread.join()
        # Triton wants a family's metrics gone before the family.
        self._series.clear()
        self._families.clear()

    def _run(self) -> None:
        try:
            while not self._stopped.wait(_PERIOD_SECONDS):
                self._copy()
        except pb_utils.TritonModelException as error:
            log.warning("Triton does not take mstar's metrics: %s", error)

    def _copy(self) -> None:
        stale = set(self._series)
        for family in self._collect():
            for sample in family.samples:
                key = (sample.name, tuple(sample.labels.values()))
                stale.discard(key)
                metric, last = self._series.get(key) or (self._create(family, sample), None)
                # Each call is a round trip to the server.
                if family.type != "counter" and sample.value != last:
                    metric.set(sample.value)
                elif family.type == "counter" and sample.value > (last or 0):
                    metric.increment(sample.value - (last or 0))
                self._series[key] = metric, sample.value
        for key in stale:
            del self._series[key]

    def _create(self, family: Any, sample: Any) -> Any:
        if sample.name not in self._families:
            kinds = pb_utils.MetricFamily
            self._families[sample.name] = pb_utils.MetricFamily(
                name=sample.name,
                description=family.documentation,
                kind=kinds.COUNTER if family.type == "counter" else kinds.GAUGE,
            )
        return self._families[sample.name].Metric(labels=sample.labels | self._labels)
