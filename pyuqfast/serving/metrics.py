"""What the server tells Prometheus."""

from collections.abc import Callable
from typing import Any

import prometheus_client as prometheus

from pyuqfast.calibration.traffic import Traffic, signs_of
from pyuqfast.estimate import Estimate

CONTENT_TYPE = prometheus.CONTENT_TYPE_LATEST


class Metrics:
    def __init__(self, held: Callable[[], int], fitted: Traffic | None = None) -> None:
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

        self._results = counter("results", "All results.")
        self._unfamiliar = counter("unfamiliar", "Results whose input the policy finds unfamiliar.")
        self._escalated = counter("escalated", "Results that the fallback gave.")
        # The signs have the policy's names, so that no client can add to them.
        self._fitted = fitted.shares if fitted else {}
        self._shown = counter("sign_shown", "Results that show a sign of drift.", "sign")
        self._watched = counter("sign_watched", "Results that could have shown it.", "sign")
        text = "The share that showed it when the policy was fitted."
        shares = prometheus.Gauge("pyuqfast_sign_fitted_share", text, ["sign"], registry=registry)
        for share in self._fitted.values():
            shares.labels(share.name).set(share.value)

    def count(self, estimate: Estimate) -> None:
        first = estimate.escalated or estimate  # which the policy has judged
        self._results.inc()
        self._abstentions.inc(bool(first.abstain))
        self._unfamiliar.inc(bool(first.unfamiliar))
        self._escalated.inc(estimate.escalated is not None)
        self._paths.inc(len(estimate.paths))
        self._forced.inc(sum(path.status == "forced" for path in estimate.paths))
        if estimate.mean is not None:
            self._mean.observe(estimate.mean)

        if first.confidence is None:  # The policy is for another kind of request.
            return
        for sign, is_so in signs_of(first).items():
            if share := self._fitted.get(sign.key):
                self._shown.labels(share.name).inc(is_so)
                self._watched.labels(share.name).inc()

    def text(self) -> bytes:
        return prometheus.generate_latest(self._registry)
