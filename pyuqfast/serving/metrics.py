"""What the server tells Prometheus."""

from collections.abc import Callable
from typing import Any

import prometheus_client as prometheus

CONTENT_TYPE = prometheus.CONTENT_TYPE_LATEST


class Metrics:
    def __init__(self, held: Callable[[], int]) -> None:
        registry = self._registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)

        def counter(name: str, text: str, *labels: str) -> prometheus.Counter:
            return prometheus.Counter(f"pyuqfast_{name}", text, labels, registry=registry)

        def histogram(name: str, text: str, edges: list[float], *labels: str) -> Any:
            return prometheus.Histogram(
                f"pyuqfast_{name}", text, labels, buckets=edges, registry=registry
            )

        self.requests = counter("requests", "Finished requests.", "route", "status")
        seconds = [2.0**power for power in range(-5, 10)]
        self.seconds = histogram("request_seconds", "Time to a result.", seconds, "route")
        self._abstentions = counter("abstentions", "Results for which the policy abstains.")
        self._paths = counter("paths", "Paths in all results.")
        self._forced = counter("forced_answers", "Paths that were made to give an answer.")
        self._mean = histogram("mean", "The results' `mean`.", [n / 10 for n in range(1, 11)])
        gauge = prometheus.Gauge("pyuqfast_requests_held", "Waiting or running.", registry=registry)
        gauge.set_function(held)

    def count(self, estimate: dict[str, Any]) -> None:
        self._abstentions.inc(bool(estimate["abstain"]))
        self._paths.inc(len(estimate["paths"]))
        self._forced.inc(sum(path["status"] == "forced" for path in estimate["paths"]))
        if estimate["mean"] is not None:
            self._mean.observe(estimate["mean"])

    def text(self) -> bytes:
        return prometheus.generate_latest(self._registry)
