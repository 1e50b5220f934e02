"""Rendering metrics in the Prometheus text format."""

from collections.abc import Iterator
from datetime import datetime

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.exposition import generate_latest
from prometheus_client.registry import Collector

from plugin.core.metrics import REGISTRY
from plugin.database.tables import get_utc_now
from plugin.monitoring.arrivals import find_last_arrival
from plugin.monitoring.audit_lag import AuditLag, read_audit_lag
from plugin.monitoring.backlog import read_backlog
from plugin.storage.installation import Installation


def render_metrics(installation: Installation) -> bytes:
    """Return this process's metrics and the backlog's, in the Prometheus text format."""
    return generate_latest(REGISTRY) + generate_latest(_BacklogCollector(installation))


class _BacklogCollector(Collector):
    """Reads its gauges from the database, so they are the same on every service."""

    def __init__(self, installation: Installation) -> None:
        self._installation = installation

    def collect(self) -> Iterator[Metric]:
        with self._installation.database.begin_read() as session:
            backlog = read_backlog(self._installation, session)
            last_arrival = find_last_arrival(session)
            audit_lag = read_audit_lag(self._installation.settings, session)
        if audit_lag:
            yield from _build_audit_gauges(audit_lag)
        for name, help_text, value in (
            ("queue_images", "Images that wait for the active model", backlog.image_count),
            (
                "queue_age_seconds",
                "Since the oldest of them came",
                _get_age_seconds(backlog.oldest_image_at),
            ),
            (
                "overdue_seconds",
                "Since the oldest unconcluded study went quiet",
                _get_age_seconds(backlog.earliest_due_at),
            ),
            (
                "last_image_timestamp_seconds",
                "When the last live image came, or 0",
                last_arrival.timestamp() if last_arrival else 0,
            ),
            ("holds", "Open holds", backlog.hold_count),
            ("tasks", "Open tasks", backlog.task_count),
            ("spool_free_bytes", "Free space for images", backlog.free_bytes),
        ):
            yield GaugeMetricFamily(f"antrum_{name}", help_text, value)
        families = [
            GaugeMetricFamily(f"antrum_outbox_{name}", help_text, labels=["destination"])
            for name, help_text in (
                ("objects", "Undelivered result objects that no hold blocks"),
                ("failing_objects", "Those of them that have failed"),
                ("age_seconds", "Since the oldest of them was queued"),
                ("held_objects", "Undelivered result objects that a hold blocks"),
            )
        ]
        for outbox in backlog.outboxes:
            values = (
                outbox.waiting_count,
                outbox.failing_count,
                _get_age_seconds(outbox.oldest_queued_at),
                outbox.held_count,
            )
            for family, value in zip(families, values, strict=True):
                family.add_metric([outbox.destination], value)
        yield from families


def _build_audit_gauges(lag: AuditLag) -> Iterator[Metric]:
    for name, help_text, value in (
        ("events", "Audit events that wait to be forwarded", lag.event_count),
        ("age_seconds", "Since the oldest of them", _get_age_seconds(lag.oldest_event_at)),
        ("failing", "1 if the last attempt to forward failed", int(bool(lag.error_message))),
    ):
        yield GaugeMetricFamily(f"antrum_audit_forwarding_{name}", help_text, value)


def _get_age_seconds(timestamp: datetime | None) -> float:
    return max((get_utc_now() - timestamp).total_seconds(), 0) if timestamp else 0
