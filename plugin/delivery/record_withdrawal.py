"""Carrying out withdrawal tasks at a record destination, which cannot be queried."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from plugin.core.records import RecordContent, RecordEnvelope, RecordStatus
from plugin.core.result_types import RECORD_WITHDRAWAL
from plugin.database.status import update_status
from plugin.database.tables import Study, StudyState, Task, TaskType, get_utc_now
from plugin.delivery import outbox, tasks
from plugin.delivery.record_envelopes import list_sent_types
from plugin.delivery.withdrawal import WITHDRAWAL_REASONS, queue_notice
from plugin.reports.record_content import encode_record_content
from plugin.storage.installation import Installation


def process_record_task(installation: Installation, destination_key: str) -> bool:
    """Queue the notices of the destination's oldest withdrawal task. Return False if none is due.

    It runs on the destination's delivery thread, so no result is in transit.
    """
    query = (
        select(Task)
        .join(Study)
        .where(tasks.IS_OPEN, Task.destination == destination_key, ~Study.held)
        .where(Task.task_type == TaskType.WITHDRAWAL, Task.due_at.is_not(None))
        .order_by(Task.id)
        .limit(1)
    )
    with installation.database.begin_read() as session:
        if session.scalar(query) is None:
            return False
    with installation.database.begin_write() as session:
        if task := session.scalar(query):
            _queue_notices(installation, session, task)
    return True


def _queue_notices(installation: Installation, session: Session, task: Task) -> None:
    reports: dict[str, list[RecordEnvelope]] = {}
    for delivery in tasks.get_wrong_results(task.study, task.destination):
        if delivery.envelope:
            reports.setdefault(delivery.envelope.report_id, []).append(delivery.envelope)
    if not reports:
        tasks.close_task(session, task, "the destination has accepted none of the results")
        return
    update_status(session, task.study)
    task.due_at = None
    content = RecordContent(
        created_at=get_utc_now().astimezone(), text_lines=[_describe_withdrawal(task.study)]
    )
    for envelopes in reports.values():
        notice = outbox.store_object(
            installation, RECORD_WITHDRAWAL, encode_record_content(content)
        )
        queue_notice(session, task, notice).envelope = envelopes[-1].model_copy(
            update={
                "status": RecordStatus.WITHDRAWN,
                "sent_types": [],
                "retracted_types": list_sent_types(envelopes),
            }
        )


def _describe_withdrawal(study: Study) -> str:
    reason = "the patient's identifier or the study's images have changed"
    if study.state in (StudyState.WITHDRAWN, StudyState.SKIPPED):
        reason = WITHDRAWAL_REASONS[study.withdrawal_cause]
    return (
        f"Withdrawn: do not use Antrum's results for this examination, because {reason}. "
        "This is not a negative result."
    )
