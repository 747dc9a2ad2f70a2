"""The engine's metrics, which every frontend exports."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from time import perf_counter

from prometheus_client import generate_latest
from prometheus_client.metrics_core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from mstar.telemetry.store import DEFINITIONS, MetricStore
from mstar.transport.messages import MetricsReport, Series


class Metrics(Collector):
    """A prometheus_client collector. `collect` and `exposition` may run in any thread."""

    def __init__(
        self,
        model_name: str,
        served_model_name: str,
        ranks: list[int],
        store: MetricStore,
        live_gauges: Callable[[MetricStore], None],
    ) -> None:
        self._names = model_name, served_model_name
        self._live_gauges = live_gauges
        self._store, self._workers = store, len(ranks)
        store.add("replica_restarts_total", 0)
        self._reports: Mapping[int, tuple[float, MetricsReport]] = dict.fromkeys(
            ranks, (perf_counter(), MetricsReport([], [], {}))
        )

    def exposition(self) -> bytes:
        """Every series in Prometheus's text format."""
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        by_family: defaultdict[str, list[Series]] = defaultdict(list)
        for series in (*self._store.series(), *self._gauges().series()):
            by_family[series.family].append(series)
        for name in DEFINITIONS:
            yield self._family(name, by_family[name])

    def _count_refusal(self, route: str, status: int) -> None:
        self._store.add("http_refusals_total", 1, route, str(status))

    def _count_ignored_hint(self, field: str) -> None:
        self._store.add("ignored_hints_total", 1, field)

    def _take_report(self, rank: int, report: MetricsReport) -> None:
        self._store.merge(report.increases)
        self._reports = {**self._reports, rank: (perf_counter(), report)}

    def _note_loss(self, ranks: tuple[int, ...]) -> None:
        self._store.add("replica_restarts_total", 1)
        self._reports = {rank: last for rank, last in self._reports.items() if rank not in ranks}

    def _gauges(self) -> MetricStore:
        gauges, reports = MetricStore(), self._reports.values()
        self._live_gauges(gauges)
        # A request may have calls on a node in several workers, and still counts once.
        in_flight: defaultdict[str, set[int]] = defaultdict(set)
        for _, report in reports:
            gauges.merge(report.gauges)
            for node, requests in report.in_flight.items():
                in_flight[node].update(requests)
        for node, distinct in in_flight.items():
            gauges.add("component_in_flight", len(distinct), node)
        gauges.add("workers_down", self._workers - len(reports))
        oldest = min(arrival for arrival, _ in reports)
        gauges.add("conductor_status_age_seconds", perf_counter() - oldest)
        return gauges

    def _family(self, name: str, members: list[Series]) -> Metric:
        family = DEFINITIONS[name]
        heading = f"mstar_{name}", family.description
        labels = "model_name", "served_model_name", *family.labels
        if family.kind == "histogram":
            histogram = HistogramMetricFamily(*heading, labels=labels)
            bounds = [*map(floatToGoString, family.buckets), "+Inf"]
            for series in members:
                *counts, total = series.values
                buckets = list(zip(bounds, itertools.accumulate(counts), strict=True))
                histogram.add_metric((*self._names, *series.labels), buckets, total)
            return histogram
        kind = CounterMetricFamily if family.kind == "counter" else GaugeMetricFamily
        metric = kind(*heading, labels=labels)
        for series in members:
            metric.add_metric((*self._names, *series.labels), series.values[0])
        return metric
