"""A database of the size of years of use, built by copying the rows of real studies."""

from datetime import timedelta

from sqlalchemy import insert, select, text
from sqlalchemy.orm import Session

from plugin.core.events import EventType, Principal
from plugin.database.audit_chain import record_event
from plugin.database.tables import AuditEvent, Base, Study, get_utc_now
from testkit.harness import ServiceHarness

_TABLES = (
    "studies",
    "search_terms",
    "assessments",
    "images",
    "conclusions",
    "reports",
    "result_objects",
    "deliveries",
)
_TABLE_BY_FOREIGN_KEY = {
    "study_id": "studies",
    "assessment_id": "assessments",
    "conclusion_id": "conclusions",
    "report_id": "reports",
    "object_id": "result_objects",
}
_UNIQUE_TEXT_COLUMNS = ("uid", "instance_uid", "patient_id", "term", "pixel_digest")
_BATCH_SIZE = 100


def repeat_studies(harness: ServiceHarness, copy_count: int) -> None:
    """Add `copy_count` copies of every study, an hour apart, each with new patient IDs."""
    with harness.database.begin_read() as session:
        tables = [Base.metadata.tables[name] for name in _TABLES]
        rows = {
            table.name: [row._asdict() for row in session.execute(select(table).order_by("id"))]
            for table in tables
        }
        events = session.scalars(select(AuditEvent).where(AuditEvent.study_id.is_not(None))).all()
    # Regions would add 2 GB, and no benchmark reads them.
    for assessment in rows["assessments"]:
        assessment["frames"] = [frame | {"regions": []} for frame in assessment["frames"]]

    def copy_row(table: str, row: dict, number: int) -> dict:
        table_by_id_column = {"id": table} | _TABLE_BY_FOREIGN_KEY
        overrides = {
            column: row[column] + number * len(rows[referenced_table])
            for column, referenced_table in table_by_id_column.items()
            if row.get(column)
        }
        overrides |= {
            column: f"{row[column]}_{number}_" for column in _UNIQUE_TEXT_COLUMNS if column in row
        }
        overrides |= {
            column: get_utc_now() - timedelta(hours=number)
            for column in ("created_at", "received_at")
            if column in row
        }
        return row | overrides

    for start in range(1, copy_count + 1, _BATCH_SIZE):
        numbers = range(start, min(start + _BATCH_SIZE, copy_count + 1))
        with harness.database.begin_write(idle_timeout_seconds=0) as session:
            for table in tables:
                copies = [
                    copy_row(table.name, row, number)
                    for number in numbers
                    for row in rows[table.name]
                ]
                session.execute(insert(table), copies)
            for number in numbers:
                _repeat_events(session, events, number * len(rows["studies"]))
    if harness.database.engine.name == "postgresql":
        with harness.database.begin_write() as session:
            for name in _TABLES:
                session.execute(text(f"SELECT setval('{name}_id_seq', max(id)) FROM {name}"))
            session.execute(text("ANALYZE"))  # as autovacuum would have by now


def _repeat_events(session: Session, events: list[AuditEvent], id_offset: int) -> None:
    studies = {
        study_id: Study(id=study_id + id_offset, uid="1")
        for study_id in {event.study_id for event in events}
    }
    for event in events:
        record_event(
            session,
            EventType(event.event_type),
            studies[event.study_id],
            principal=Principal.from_actor(event.actor),
        )
