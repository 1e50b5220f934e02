"""Changes that make a study's results wrong: corrected details, removed images, withdrawal."""

from collections.abc import Sequence
from datetime import datetime

from sqlalchemy import select
from sqlalchemy.orm import Session

from plugin.core.events import SERVICE, EventType, Principal
from plugin.core.identity import PatientStudyAttributes, find_changed_details
from plugin.database.audit_chain import record_event
from plugin.database.search import index_study
from plugin.database.status import update_status
from plugin.database.tables import (
    CURRENT_STATES,
    Image,
    ImageState,
    Study,
    StudyState,
    WithdrawalCause,
    get_applied_updates,
    get_deliveries,
    get_utc_now,
)
from plugin.delivery import outbox, tasks
from plugin.delivery.record_envelopes import withdraw_misfiled_records
from plugin.pipeline.study_attributes import derive_endoscopists, derive_study_attributes

_REMOVAL_EVENTS = {
    ImageState.DISCARDED: EventType.IMAGE_DISCARDED,
    ImageState.REJECTED: EventType.IMAGE_REJECTED,
}


def refresh_study_attributes(
    session: Session, study: Study, principal: Principal, due_at: datetime
) -> None:
    """Derive the study's attributes again. If its identity changes, conclude it at `due_at`."""
    images = _load_images(session, study)
    study.endoscopists = derive_endoscopists(images)
    attributes = derive_study_attributes(images, get_applied_updates(study))
    if attributes is not None and attributes != study.patient_study_attributes:
        set_study_attributes(session, study, attributes, principal, due_at)


def set_study_attributes(
    session: Session,
    study: Study,
    attributes: PatientStudyAttributes,
    principal: Principal,
    due_at: datetime,
) -> None:
    """Replace the study's attributes. If its identity changes, conclude it at `due_at`."""
    previous, study.patient_study_attributes = study.patient_study_attributes, attributes
    _update_search_terms(session, study, _load_images(session, study))
    if changed := find_changed_details(previous, attributes):
        record_event(
            session,
            EventType.IDENTITY_CORRECTED,
            study,
            principal=principal,
            previous={keyword: previous[keyword] for keyword in changed},
            corrected={keyword: attributes[keyword] for keyword in changed},
        )
        _correct_study(session, study, principal, due_at)


def add_endoscopists(session: Session, image: Image) -> None:
    """Derive the endoscopists of the image's study again, if the image states another one."""
    study = image.study
    if not set(image.endoscopists) <= set(study.endoscopists.splitlines()):
        study.endoscopists = derive_endoscopists(_load_images(session, study))


def remove_images(
    session: Session,
    images: Sequence[Image],
    state: ImageState,
    principal: Principal,
    due_at: datetime,
) -> None:
    """Take images of one study out of it, its results and training. `state` is their new state."""
    study = images[0].study
    for image in images:
        image.state = state
        details = {"instance_uid": image.uid, "sha256": image.sha256}
        record_event(session, _REMOVAL_EVENTS[state], study, principal=principal, **details)
    if study.state is StudyState.WITHDRAWN:
        return
    refresh_study_attributes(session, study, principal, due_at)
    _update_search_terms(session, study, study.images)
    if any(image.state in CURRENT_STATES for image in study.images):
        _correct_study(session, study, principal, due_at)
    else:
        withdraw_study(session, study, WithdrawalCause.NO_IMAGES, principal)


def move_to_corrected_copy(session: Session, images: Sequence[Image], copy: Study) -> None:
    """Take images out of their study, because `copy` now has them with corrected details."""
    study = images[0].study
    others = [
        image for image in study.images if image.state in CURRENT_STATES and image not in images
    ]
    # Non-identifying images cannot be matched, so they leave with the last identifying one.
    if not any(i.identifying is not False for i in others if i.state is not ImageState.EXCLUDED):
        images = [*images, *others]
    remove_images(session, images, ImageState.DISCARDED, SERVICE, copy.due_at or get_utc_now())
    link_successor(study, copy)
    if study.signed and not copy.signed:  # nothing automatic may replace the signed result
        copy.signed = copy.signature_outdated = True
        update_status(session, copy)
        copy.revision += 1


def link_successor(study: Study, successor: Study) -> None:
    """If `study` is withdrawn, have the next version of `successor` replace its results."""
    if study.state is StudyState.WITHDRAWN:
        study.successor_id = successor.id
        successor.send_next_report |= any(report.queued for report in study.reports)


def withdraw_study(
    session: Session, study: Study, withdrawal_cause: WithdrawalCause, principal: Principal
) -> None:
    """Stop reporting the study, and take back its results."""
    study.state, study.due_at, study.note = StudyState.WITHDRAWN, None, ""
    study.withdrawal_cause = withdrawal_cause
    study.revision += 1
    record_event(
        session, EventType.STUDY_WITHDRAWN, study, principal=principal, reason=withdrawal_cause
    )
    withdraw_results(session, study, principal)
    tasks.close_removed_study_tasks(session, study, principal)


def withdraw_results(session: Session, study: Study, principal: Principal) -> None:
    """Cancel what is undelivered, and open a task for each destination that may hold the rest."""
    invalidate_results(session, study, principal)
    tasks.open_withdrawal_tasks(session, study)


def invalidate_results(session: Session, study: Study, principal: Principal) -> None:
    """Never send the existing versions again. The next one goes out if any of them was queued."""
    update_status(session, study)
    for report in study.reports:
        report.obsolete = True
        study.send_next_report |= report.queued
    outbox.cancel_deliveries(
        session, [d for d in get_deliveries(study) if d.task_id is None], principal
    )
    # A notice that waits may carry this study's former identity, so it is built again.
    for task in tasks.get_withdrawal_tasks(session, study.uid):
        tasks.restart_task(session, task, principal)


def _load_images(session: Session, study: Study) -> Sequence[Image]:
    return session.scalars(select(Image).where(Image.study_id == study.id).order_by(Image.id)).all()


def _correct_study(session: Session, study: Study, principal: Principal, due_at: datetime) -> None:
    invalidate_results(session, study, principal)
    withdraw_misfiled_records(session, study)
    if study.state is not StudyState.WITHDRAWN:
        study.mark_content_changed(due_at)


def _update_search_terms(session: Session, study: Study, images: Sequence[Image]) -> None:
    """Index the study by its attributes and those of its current images, former names included."""
    attribute_sets = [
        image.patient_study_attributes for image in images if image.state in CURRENT_STATES
    ]
    index_study(session, study, [study.patient_study_attributes, *attribute_sets])
