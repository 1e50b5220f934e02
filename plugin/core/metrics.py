"""Prometheus metrics. Their labels are outcomes, steps and destinations, never patients."""

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector

from monai_bundle.core.results import Outcome

REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)

_BUCKET_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60, 600, 3600)


def _create_histogram(name: str, documentation: str) -> Histogram:
    return Histogram(
        f"antrum_{name}_seconds", documentation, buckets=_BUCKET_SECONDS, registry=REGISTRY
    )


frame_counter = Counter("antrum_frames", "Frames scored", ["outcome"], registry=REGISTRY)
study_counter = Counter("antrum_studies", "Conclusions", ["outcome"], registry=REGISTRY)
failure_counter = Counter("antrum_failures", "Failed attempts", ["step"], registry=REGISTRY)
adt_counter = Counter("antrum_adt_messages", "ADT messages", ["outcome"], registry=REGISTRY)
store_seconds = _create_histogram("store", "From an object's last byte to its commit")
scoring_seconds = _create_histogram("scoring", "From a live image's arrival to its score")
delivery_seconds = _create_histogram("delivery", "From queueing a result object to its delivery")

# Prometheus's increase() misses the first event of a series that does not start at 0. Each
# PollingLoop adds its own step.
for _outcome in Outcome:
    frame_counter.labels(_outcome)
    study_counter.labels(_outcome)
for _adt_outcome in ("matched", "ignored", "refused", "failed"):
    adt_counter.labels(_adt_outcome)
for _step in ("store", "scoring", "reporting", "delivery"):
    failure_counter.labels(_step)
