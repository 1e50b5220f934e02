"""Reading and exporting the audit log."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from sqlalchemy import select
from sqlalchemy.orm import Session

from monai_bundle.core import csv_files
from plugin.core.errors import NotFoundError
from plugin.core.events import EventType, Principal
from plugin.database.audit_chain import record_event
from plugin.database.tables import AuditEvent, EventIdentifiers, Study
from plugin.storage.installation import Installation

COLUMNS = ("id", "at", "kind", "actor", "patient_id", "study_id", "details", "hash")

HistoryEntry = dict[str, Any]
"""One audit event, keyed by COLUMNS. Its `details` are JSON text."""

_OMITTED_KEYS = ("study_uid", "sha256", "objects", "regions", "patient_id", "identifiers")

_ENTRY_QUERY = (
    select(
        *(AuditEvent.__table__.c.get(column, Study.patient_id) for column in COLUMNS),
        EventIdentifiers.details.label("identifiers"),
    )
    .outerjoin_from(AuditEvent, Study, Study.id == AuditEvent.study_id)
    .outerjoin(EventIdentifiers, EventIdentifiers.id == AuditEvent.id)
)


@contextmanager
def open_history(
    installation: Installation, principal: Principal, patient_id: str | None, study_uid: str | None
) -> Iterator[Iterator[HistoryEntry]]:
    """Record that `principal` reads the log, then yield the entries of `iter_history`."""
    with installation.database.begin_write() as session:
        record_event(
            session,
            EventType.HISTORY_READ,
            principal=principal,
            patient_id=patient_id,
            study_uid=study_uid,
        )
    with installation.database.begin_read() as session:
        yield iter_history(session, patient_id, study_uid)


def iter_history(
    session: Session, patient_id: str | None, study_uid: str | None
) -> Iterator[HistoryEntry]:
    """Return the events of a patient or a study, or all if both are None, oldest first."""
    query = _ENTRY_QUERY
    filters = ((Study.patient_id, patient_id), (Study.uid, study_uid))
    if conditions := [column == value.strip() for column, value in filters if value is not None]:
        study_ids = session.scalars(select(Study.id).where(*conditions)).all()
        if not study_ids:
            raise NotFoundError("No study on record has that patient ID or study UID.")
        query = query.where(AuditEvent.study_id.in_(study_ids))
    rows = session.execute(query.order_by(AuditEvent.id).execution_options(yield_per=2000))
    return (_merge_identifiers(row._asdict()) for row in rows)


def get_recent_events(session: Session, study_id: int, limit: int) -> list[HistoryEntry]:
    """Return the study's latest `limit` events, newest first."""
    query = (
        _ENTRY_QUERY.where(AuditEvent.study_id == study_id)
        .order_by(AuditEvent.id.desc())
        .limit(limit)
    )
    return [_merge_identifiers(row._asdict()) for row in session.execute(query)]


def list_events_after(session: Session, event_id: int, limit: int) -> list[HistoryEntry]:
    """Return the `limit` events that follow `event_id`, oldest first."""
    query = _ENTRY_QUERY.where(AuditEvent.id > event_id).order_by(AuditEvent.id).limit(limit)
    return [_merge_identifiers(row._asdict()) for row in session.execute(query)]


def _merge_identifiers(entry: HistoryEntry) -> HistoryEntry:
    """Return `entry` with its separately stored patient identifiers merged into its details."""
    if identifiers := entry.pop("identifiers"):
        details = json.loads(entry["details"]) | json.loads(identifiers)
        entry["details"] = json.dumps(details, sort_keys=True)
    return entry


def describe_details(details: str) -> str:
    """Return an event's JSON `details` as one line, without long or empty values."""
    fields = {key: value for key, value in json.loads(details).items() if key not in _OMITTED_KEYS}
    if isinstance(fields.get("frames"), list):
        fields["frames"] = ", ".join(
            frame["reason"] or frame["outcome"] for frame in fields["frames"]
        )
    if "sites" in fields:
        fields["sites"] = ", ".join(
            f"{site} {result['outcome']}" for site, result in fields["sites"].items()
        )
    for key in fields.keys() & {"out_of_scope", "antrum_missing"}:
        fields[key] = fields[key] or None
    if "changed_sites" in fields:
        fields["changed_sites"] = len(fields["changed_sites"]) or None
    if isinstance(fields.get("probability"), float):
        fields["probability"] = f"{fields['probability']:.2f}"
    if fields.get("model"):
        fields["model"] = fields["model"][:12]
    for key in fields.keys() & {"previous", "corrected"}:
        fields[key] = ", ".join(f"{name} {value or 'empty'}" for name, value in fields[key].items())
    non_empty = ((key, value) for key, value in fields.items() if value not in (None, ""))
    return "; ".join(f"{key.replace('_', ' ')}: {value}" for key, value in non_empty)


def write_json(entries: Iterable[HistoryEntry], file: TextIO) -> None:
    """Write `entries` to `file` as a JSON array, one entry per line."""
    file.write("[")
    for index, entry in enumerate(entries):
        file.write(",\n" if index else "\n")
        file.write(json.dumps(entry | {"details": json.loads(entry["details"])}))
    file.write("\n]\n")


def write_csv(entries: Iterable[HistoryEntry], file: TextIO) -> None:
    """Write `entries` to `file` as CSV, with a header row."""
    csv_files.write_csv(file, COLUMNS, ([entry[name] for name in COLUMNS] for entry in entries))
