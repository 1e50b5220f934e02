"""Tasks: what remains to be repaired at a destination."""

from collections.abc import Collection

from sqlalchemy import select
from sqlalchemy.orm import Session

from plugin.core.errors import NotFoundError
from plugin.core.events import SERVICE, EventType, Principal
from plugin.database.audit_chain import record_event
from plugin.database.tables import (
    Delivery,
    DeliveryState,
    Study,
    StudyState,
    Task,
    TaskType,
    get_deliveries,
    get_utc_now,
)
from plugin.delivery import outbox, presence
from plugin.storage.installation import Installation

IS_OPEN = Task.closed_at.is_(None)
_UNSENT_RESULT_TYPES = (TaskType.REMOVED_STUDY, TaskType.UNCONFIRMED_PATIENT)


def get_open_tasks(session: Session, limit: int | None = None) -> list[Task]:
    """Return the open tasks, oldest first."""
    return list(session.scalars(select(Task).where(IS_OPEN).order_by(Task.id).limit(limit)))


def get_withdrawal_tasks(session: Session, study_uid: str) -> list[Task]:
    """Return the open withdrawal tasks of every study with this UID."""
    query = select(Task).join(Study).where(IS_OPEN, Study.uid == study_uid)
    return list(session.scalars(query.where(Task.task_type == TaskType.WITHDRAWAL)))


def list_task_destinations(session: Session, study: Study, task_type: TaskType) -> list[str]:
    """Return the destinations at which `study` has an open task of `task_type`."""
    query = select(Task.destination).filter_by(study_id=study.id, task_type=task_type)
    return sorted(session.scalars(query.where(IS_OPEN)))


def get_wrong_results(study: Study, destination: str | None = None) -> list[Delivery]:
    """Return the deliveries of obsolete results that may be stored, and are not yet withdrawn."""
    return [
        delivery
        for delivery in get_deliveries(study)
        if destination in (None, delivery.destination)
        and (delivery.stored_at or delivery.maybe_stored)
        and not delivery.withdrawn
        and delivery.object.report.obsolete
        and outbox.is_result(delivery.object)
    ]


def get_notices(session: Session, task: Task) -> list[Delivery]:
    """Return the deliveries of the task's notices and notes, except cancelled ones."""
    query = select(Delivery).where(Delivery.task_id == task.id)
    return list(session.scalars(query.where(Delivery.state != DeliveryState.CANCELLED)))


def describe_task(task: Task, destination_keys: Collection[str]) -> str:
    """Return what is wrong, and what an administrator has to do.

    `destination_keys` are those of the configured destinations.
    """
    if task.task_type is TaskType.REMOVED_STUDY:
        return (
            f"{task.destination} no longer has this study with these patient details, so its "
            "result was not sent. Have the PACS send it again, run backfill, or withdraw it."
        )
    if task.task_type is TaskType.UNCONFIRMED_PATIENT:
        return f"The result was not sent to {task.destination}, because {task.error_message}."
    text = f"{task.destination} may hold wrong results of this study."
    if task.task_type is TaskType.COPIED_RESULTS:
        text = f"{task.destination} may have copied another patient's results into this study."
    reason = f" ({task.error_message})" if task.error_message else ""
    if task.destination not in destination_keys:
        return f"{text} It is no longer in the settings. Remove them there, then close this task."
    if any(delivery.envelope for delivery in get_wrong_results(task.study, task.destination)):
        return (
            f"{text} Antrum is sending a withdrawal, which newer results wait for. If that keeps "
            "failing, remove them there, then close this task."
        )
    if task.study.state not in (StudyState.WITHDRAWN, StudyState.SKIPPED):
        return f"{text} The study has come again. Its next version, once sent, replaces them."
    if task.manual:
        return f"{text} Antrum cannot repair that{reason}. Remove them there, then close this task."
    return f"{text} Antrum is dealing with it{reason}."


def open_task(session: Session, task_type: TaskType, study: Study, destination: str) -> Task:
    """Open a task and return it, or return the same one if that is open."""
    values = {"task_type": task_type, "study_id": study.id, "destination": destination}
    if existing := session.scalar(select(Task).where(IS_OPEN).filter_by(**values)):
        return existing
    automatic = task_type not in _UNSENT_RESULT_TYPES
    task = Task(**values, manual=not automatic, due_at=get_utc_now() if automatic else None)
    session.add(task)
    session.flush()
    record_event(
        session, EventType.TASK_OPENED, study, task=task.id, type=task_type, destination=destination
    )
    return task


def open_withdrawal_tasks(session: Session, study: Study) -> None:
    """Open a task for each destination that may hold the study's wrong results."""
    for destination in sorted({delivery.destination for delivery in get_wrong_results(study)}):
        open_task(session, TaskType.WITHDRAWAL, study, destination)


def open_copied_results_tasks(session: Session, copy: Study, original: Study) -> None:
    """A PACS that copies a study to another patient copies Antrum's results with it."""
    if copy.state is not StudyState.WITHDRAWN or copy.reports or copy.id < original.id:
        return
    for destination in sorted({d.destination for d in get_deliveries(original) if d.stored_at}):
        if presence.has_listed_studies(session, destination):
            open_task(session, TaskType.COPIED_RESULTS, copy, destination)


def close_removed_study_tasks(session: Session, study: Study, principal: Principal) -> None:
    """Close a withdrawn study's tasks about results that were not sent."""
    query = select(Task).where(IS_OPEN, Task.task_type.in_(_UNSENT_RESULT_TYPES))
    for task in session.scalars(query.filter_by(study_id=study.id)).all():
        close_task(session, task, "the study is withdrawn", principal)


def restart_task(session: Session, task: Task, principal: Principal = SERVICE) -> None:
    """Cancel the withdrawal's undelivered notices, and query the destination again."""
    outbox.cancel_deliveries(session, get_notices(session, task), principal)
    task.due_at = get_utc_now()


def close_task(
    session: Session, task: Task, resolution: str, principal: Principal = SERVICE
) -> None:
    """Close the task and cancel its undelivered notices. `resolution` goes to the audit log."""
    outbox.cancel_deliveries(session, get_notices(session, task), principal)
    task.closed_at, task.due_at = get_utc_now(), None
    if task.task_type is TaskType.WITHDRAWAL:
        for delivery in get_wrong_results(task.study, task.destination):
            delivery.withdrawn = True
    record_event(
        session,
        EventType.TASK_CLOSED,
        task.study,
        principal=principal,
        task=task.id,
        resolution=resolution,
    )


def close_replaced_tasks(session: Session, study: Study, destination: str) -> None:
    """Close the study's tasks at a destination that has stored a valid version of its result."""
    query = select(Task).where(IS_OPEN).filter_by(study_id=study.id, destination=destination)
    for task in session.scalars(query).all():
        close_task(session, task, "a valid version has been delivered")
        if task.task_type is TaskType.REMOVED_STUDY:
            _requeue_unconfirmed_records(session, study)


def _requeue_unconfirmed_records(session: Session, study: Study) -> None:
    """Queue the latest version again at each record destination that has it unconfirmed.

    Its patient is confirmed again before it is sent.
    """
    report = study.reports[-1]
    keys = list_task_destinations(session, study, TaskType.UNCONFIRMED_PATIENT)
    latest_deliveries = {
        delivery.destination: delivery
        for delivery in get_deliveries(study)
        if delivery.destination in keys and not delivery.task_id
    }
    for key, delivery in latest_deliveries.items():
        if delivery.object.report is report and delivery.state is DeliveryState.CANCELLED:
            outbox.requeue_delivery(delivery)
            record_event(
                session, EventType.REPORT_QUEUED, study, version=report.version, destination=key
            )


def close_task_manually(installation: Installation, task_id: int, principal: Principal) -> None:
    """Close a task for an administrator. Raises NotFoundError unless it is open."""
    with installation.database.begin_write() as session:
        task = session.get(Task, task_id)
        if task is None or task.closed_at:
            raise NotFoundError(f"There is no open task {task_id}.")
        close_task(session, task, "closed by an administrator", principal)
