"""Forwarding the audit log to an audit record repository, from a stored cursor."""

import json
import time

import structlog
from sqlalchemy import select
from sqlalchemy.orm import Session

from plugin.audit.dicom_message import ForwardedEvent, StudyReference, build_messages
from plugin.audit.history import list_events_after
from plugin.audit.syslog_client import SyslogError, send_messages
from plugin.core import metrics
from plugin.core.events import EventType
from plugin.core.interface_settings import AtnaConfig
from plugin.database.queries import IS_NOT_ERASED
from plugin.database.tables import AuditCursor, Study
from plugin.runtime.backoff import Backoff
from plugin.runtime.polling_loop import PollingLoop
from plugin.storage.installation import Installation

_BATCH_SIZE = 500
_BACKOFF = Backoff(1, 60)

log = structlog.get_logger()


class AuditForwarder:
    """Sends every event at least once, in order. It holds no transaction while it sends."""

    def __init__(self, installation: Installation, config: AtnaConfig) -> None:
        self._database = installation.database
        self._config = config
        self._source_id = config.source_id or installation.settings.listener.ae_title
        self._failure_count = 0
        self._paused_until = 0.0
        self.loop = PollingLoop("audit forwarding", self._run_step)

    def forward_batch(self) -> int:
        """Send the next events and return their number, or record a SyslogError and raise it."""
        with self._database.begin_read() as session:
            cursor = session.scalar(select(AuditCursor))
            events = _read_events(session, cursor.event_id if cursor else 0)
        if not events:
            return 0
        messages = (each for event in events for each in build_messages(event, self._source_id))
        try:
            send_messages(self._config, messages)
        except SyslogError as error:
            self._update_cursor(0, str(error))
            raise
        self._update_cursor(events[-1].id, "")
        return len(events)

    def _run_step(self) -> float | None:
        if (pause_seconds := self._paused_until - time.monotonic()) > 0:
            return pause_seconds
        try:
            event_count = self.forward_batch()
        except SyslogError as error:
            self._failure_count += 1
            delay = _BACKOFF.get_delay(self._failure_count)
            self._paused_until = time.monotonic() + delay.total_seconds()
            metrics.failure_counter.labels(self.loop.name).inc()
            log.warning("audit_forwarding_failed", cause=str(error), tries=self._failure_count)
            return None
        self._failure_count = 0
        return 0 if event_count == _BATCH_SIZE else None

    def _update_cursor(self, event_id: int, error_message: str) -> None:
        """No event records this, as it would have to be forwarded in turn."""
        with self._database.begin_write() as session:
            if (cursor := session.scalar(select(AuditCursor))) is None:
                session.add(cursor := AuditCursor(event_id=0))
            # Never backwards, because two services may briefly both lead.
            cursor.event_id, cursor.error_message = max(cursor.event_id, event_id), error_message


def _read_events(session: Session, after_id: int) -> list[ForwardedEvent]:
    events = []
    references: dict[int, StudyReference] = {}
    for entry in list_events_after(session, after_id, _BATCH_SIZE):
        details = json.loads(entry["details"])
        listed_ids = details.get("studies") if entry["kind"] == EventType.STUDIES_LISTED else None
        study_ids = listed_ids or [*filter(None, [entry["study_id"]])]
        if missing_ids := set(study_ids) - references.keys():
            references |= _read_references(session, missing_ids)
        studies = [references[study_id] for study_id in study_ids if study_id in references]
        uid, patient_id = details.get("study_uid") or "", details.get("patient_id") or ""
        if not studies and (uid or patient_id):  # an erased study, or a search of the log
            studies = [StudyReference(uid, "" if entry["study_id"] else patient_id)]
        identification = (entry[column] for column in ("id", "at", "kind", "actor", "hash"))
        events.append(ForwardedEvent(*identification, details=details, studies=studies))  # type: ignore[misc]
    return events


def _read_references(session: Session, study_ids: set[int]) -> dict[int, StudyReference]:
    query = select(Study).where(Study.id.in_(study_ids), IS_NOT_ERASED)
    return {
        study.id: StudyReference(
            study.uid, study.patient_id, study.patient_study_attributes["IssuerOfPatientID"]
        )
        for study in session.scalars(query)
    }
