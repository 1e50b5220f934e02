"""Carrying out withdrawal tasks: query the destination, then take back what it still holds."""

from dataclasses import dataclass, replace

import structlog
from pydicom.sr.codedict import codes
from sqlalchemy import select
from sqlalchemy.orm import Session

from dicom_listener.errors import PeerError, QueryRefusedError
from monai_bundle.core.constants import MANUFACTURER
from plugin.core.events import EventType
from plugin.core.identity import PatientStudyAttributes
from plugin.core.result_types import REJECTION_NOTE, WITHDRAWAL_NOTICE, ResultType
from plugin.core.settings import DestinationConfig
from plugin.database.audit_chain import record_event
from plugin.database.status import update_status
from plugin.database.tables import (
    Delivery,
    Report,
    ResultObject,
    Study,
    StudyState,
    Task,
    TaskType,
    WithdrawalCause,
    get_utc_now,
)
from plugin.delivery import outbox, presence, tasks
from plugin.delivery.transport import Transport
from plugin.reports.rejection_note import build_rejection_note
from plugin.reports.report_data import EncodedObject, WithdrawalData
from plugin.runtime import jobs
from plugin.runtime.backoff import Backoff
from plugin.runtime.polling_loop import DATABASE_ERRORS
from plugin.runtime.worker_pool import WorkerPool
from plugin.storage.installation import Installation
from plugin.storage.transactions import write_with_files

_BACKOFF = Backoff(1, 120)
WITHDRAWAL_REASONS = {
    WithdrawalCause.WRONG_PATIENT: "they were filed under the wrong patient",
    WithdrawalCause.NO_IMAGES: "their images were rejected, or belong to another study",
    None: "this examination is not a gastroscopy",
}

log = structlog.get_logger()


@dataclass(frozen=True)
class _TaskState:
    """A snapshot of the rows that a task depends on."""

    task_id: int
    revisions: dict[int, int]
    """Of every study with the UID, by ID."""
    withdrawal: WithdrawalData
    """With the study's own attributes, and every result that may be stored."""
    is_wrong_patient: bool
    note_series: tuple[str, int]
    live_attributes: PatientStudyAttributes | None
    """Of the study with this UID that is not withdrawn: the study itself, or its successor."""
    successor_pending: bool
    replaced: bool
    """The destination has stored a later version under the successor."""
    has_notices: bool
    trusts_empty_response: bool


class WithdrawalProcessor:
    """Processes one destination's tasks on its delivery thread, while no result is in transit."""

    def __init__(
        self,
        installation: Installation,
        destination: DestinationConfig,
        transport: Transport,
        workers: WorkerPool,
    ) -> None:
        self._installation = installation
        self._destination = destination
        self._transport = transport
        self._workers = workers

    def process_next_task(self) -> bool:
        """Process the task that has been due longest. Return False if none is due."""
        query = (
            select(Task)
            .join(Study)
            .where(tasks.IS_OPEN, Task.destination == self._destination.key)
            .where(_BACKOFF.build_due_condition(Task.due_at, Task.failure_count))
            .where(Study.state.in_((StudyState.WITHDRAWN, StudyState.SKIPPED)), ~Study.held)
        )
        with self._installation.database.begin_read() as session:
            task = session.scalar(query.order_by(Task.due_at).limit(1))
            if task is None:
                return False
            state = self._read_state(session, task)
        try:
            if task.task_type is TaskType.COPIED_RESULTS:
                self._check_for_copies(state)
            else:
                self._withdraw_results(state)
        except QueryRefusedError as error:
            self._make_task_manual(state, str(error))
        except PeerError as error:
            self._defer_task(state, str(error))
        except DATABASE_ERRORS:
            raise
        except Exception as error:
            log.exception("withdrawal_failed", task=state.task_id)
            self._defer_task(state, f"its notice failed with {type(error).__name__}")
        return True

    def _withdraw_results(self, state: _TaskState) -> None:
        withdrawal = state.withdrawal
        listed, stored_uids = self._query_destination(withdrawal)
        listed = self._decode_listings(state, listed)
        if not listed and not state.trusts_empty_response:
            raise QueryRefusedError("no query there has shown any of Antrum's studies yet")
        stored = [each for each in withdrawal.results if each[1].uid in stored_uids]
        if not stored:
            return self._close_task(state, "a query shows that the results are no longer there")
        withdrawal = replace(withdrawal, results=stored)
        needs_notice = True
        if not presence.find_listing(withdrawal.patient_study_attributes, listed):
            # The destination has moved the study, results included, to another patient.
            live = state.live_attributes
            is_successor = live is not None and bool(presence.find_listing(live, listed[:1]))
            if is_successor and state.successor_pending:
                return self._defer_task(state, "")
            withdrawal = replace(
                withdrawal, patient_study_attributes=live if live and is_successor else listed[0]
            )
            needs_notice = not (is_successor and state.replaced)
        notices = self._workers.submit(jobs.build_notices, withdrawal) if needs_notice else None
        objects = [(WITHDRAWAL_NOTICE, notice) for notice in (notices.result() if notices else ())]
        if objects := objects + self._build_notes(state, withdrawal):
            return self._queue_notices(state, objects, error_message=None)
        return self._close_task(state, "a version under the right patient has replaced the results")

    def _make_task_manual(self, state: _TaskState, error_message: str) -> None:
        """Make the task manual. A note is safe only under the patient of a live study."""
        notes = []
        if state.live_attributes and not state.has_notices:
            notes = self._build_notes(
                state, replace(state.withdrawal, patient_study_attributes=state.live_attributes)
            )
        self._queue_notices(state, notes, error_message)

    def _query_destination(
        self, withdrawal: WithdrawalData
    ) -> tuple[list[PatientStudyAttributes], set[str]]:
        """Return the patients that the study is listed under, and the results that it holds."""
        with self._transport.open_query() as find:
            listed = presence.find_listings(find, withdrawal.study_uid)
            references = [reference for _, reference in withdrawal.results]
            if not listed:
                return listed, set()
            return listed, presence.find_stored_uids(find, withdrawal.study_uid, references)

    def _decode_listings(
        self, state: _TaskState, listed: list[PatientStudyAttributes]
    ) -> list[PatientStudyAttributes]:
        recorded = (state.withdrawal.patient_study_attributes, state.live_attributes)
        return presence.decode_listings(self._installation, listed, [*filter(None, recorded)])

    def _check_for_copies(self, state: _TaskState) -> None:
        """Antrum has no record of such copies, so an administrator has to remove them."""
        study_uid = state.withdrawal.study_uid
        with self._transport.open_query() as find:
            listed = self._decode_listings(state, presence.find_listings(find, study_uid))
            is_listed = presence.find_listing(state.withdrawal.patient_study_attributes, listed)
            has_copies = is_listed and presence.has_series_from(find, study_uid, MANUFACTURER)
        if has_copies:
            return self._queue_notices(
                state, [], "it lists a series of Antrum's under this patient"
            )
        return self._close_task(state, "a query shows no result under this patient")

    def _build_notes(
        self, state: _TaskState, withdrawal: WithdrawalData
    ) -> list[tuple[str, EncodedObject]]:
        if not (self._destination.rejection_notes and withdrawal.results):
            return []
        reason = codes.DCM.RejectedForQualityReasons
        if state.is_wrong_patient:
            reason = codes.DCM.RejectedForPatientSafetyReasons
        references = [reference for _, reference in withdrawal.results]
        series_uid, number = state.note_series
        note = build_rejection_note(
            withdrawal.study_uid,
            withdrawal.patient_study_attributes,
            references,
            reason,
            series_uid,
            number,
        )
        return [(REJECTION_NOTE, note)]

    def _queue_notices(
        self, state: _TaskState, objects: list[tuple[str, EncodedObject]], error_message: str | None
    ) -> None:
        """With `error_message`, the destination could not be queried, and the task stays open."""
        results = [outbox.store_object(self._installation, *each) for each in objects]
        with write_with_files(self._installation, [result.file for result in results]) as session:
            task = self._get_unchanged_task(session, state)
            if task is None:
                for result in results:
                    self._installation.spool.remove_file(result.file)
                return
            update_status(session, task.study)
            task.manual = error_message is not None
            task.error_message, task.due_at = "", None
            if error_message is not None:
                _schedule_retry(task, error_message)
            for result in results:
                queue_notice(session, task, result)

    def _close_task(self, state: _TaskState, resolution: str) -> None:
        with self._installation.database.begin_write() as session:
            if task := self._get_unchanged_task(session, state):
                tasks.close_task(session, task, resolution)

    def _defer_task(self, state: _TaskState, error_message: str) -> None:
        with self._installation.database.begin_write() as session:
            if task := self._get_unchanged_task(session, state):
                _schedule_retry(task, error_message)

    def _get_unchanged_task(self, session: Session, state: _TaskState) -> Task | None:
        task = session.get_one(Task, state.task_id)
        revisions = {study.id: study.revision for study in _get_studies(session, task.study.uid)}
        return task if task.closed_at is None and revisions == state.revisions else None

    def _read_state(self, session: Session, task: Task) -> _TaskState:
        study, key = task.study, self._destination.key
        studies = _get_studies(session, study.uid)
        candidates = [s for s in (study, *studies) if s.state is not StudyState.WITHDRAWN]
        live = candidates[0] if candidates else None
        later_deliveries = (
            select(Delivery)
            .join(ResultObject)
            .join(Report)
            .where(Report.study_id == (live.id if live else 0), ~Report.obsolete)
            .where(
                Report.id > max((r.id for r in study.reports), default=0),
                Delivery.destination == key,
            )
        )

        later = session.scalars(later_deliveries).all()
        results = [delivery.object for delivery in tasks.get_wrong_results(study, key)]
        return _TaskState(
            task_id=task.id,
            revisions={each.id: each.revision for each in studies},
            withdrawal=WithdrawalData(
                study_uid=study.uid,
                patient_study_attributes=study.patient_study_attributes,
                results=[
                    (ResultType(result.object_type), outbox.get_reference(result))
                    for result in results
                ],
                last_version=max((report.version for report in study.reports), default=0),
                reason=WITHDRAWAL_REASONS[study.withdrawal_cause],
                created_at=get_utc_now().astimezone(),
            ),
            is_wrong_patient=study.state is StudyState.WITHDRAWN,
            note_series=outbox.get_note_series(study),
            live_attributes=live.patient_study_attributes if live else None,
            successor_pending=bool(live and (live.held or live.state is StudyState.RECEIVING))
            or any(delivery.due_at for delivery in later),
            replaced=any(delivery.stored_at for delivery in later),
            has_notices=bool(tasks.get_notices(session, task)),
            trusts_empty_response=presence.has_listed_studies(session, key),
        )


def queue_notice(session: Session, task: Task, notice: ResultObject) -> Delivery:
    """Queue `notice` for the destination of the withdrawal `task`, and return its delivery."""
    task.study.reports[-1].objects.append(notice)
    notice.deliveries.append(delivery := Delivery(destination=task.destination, task_id=task.id))
    record_event(
        session,
        EventType.WITHDRAWAL_QUEUED,
        task.study,
        object=notice.object_type,
        destination=task.destination,
        instance_uid=notice.uid,
    )
    return delivery


def _get_studies(session: Session, study_uid: str) -> list[Study]:
    return list(session.scalars(select(Study).where(Study.uid == study_uid).order_by(Study.id)))


def _schedule_retry(task: Task, error_message: str) -> None:
    task.failure_count += 1
    task.error_message = error_message
    task.due_at = get_utc_now() + _BACKOFF.get_delay(task.failure_count)
