"""Deciding what an ADT message changes: a correction is applied, a change of patient is held."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum

from sqlalchemy import or_, select
from sqlalchemy.orm import Session

from plugin.core.events import SERVICE, EventType, Principal
from plugin.core.identity import (
    PatientStudyAttributes,
    count_conflicting_details,
    find_updated_details,
    has_real_id,
    has_same_identity,
)
from plugin.database.audit_chain import record_event
from plugin.database.tables import (
    IdentityConflict,
    PatientUpdate,
    Study,
    StudyState,
    get_applied_updates,
    get_patient_updates,
)
from plugin.pipeline import holds, resolution
from plugin.pipeline.updated_identity import add_update, apply_update


@dataclass(frozen=True)
class PatientChange:
    """What one PID segment, with its MRG segment if any, states."""

    patient_id: str
    """The ID of the studies that it concerns: the prior one, if the ID changes."""
    details: PatientStudyAttributes
    """The stated attributes, with PatientID only if that changes."""
    event_at: datetime
    digest: str
    """Equal in a repeat of the message."""


class UpdateOutcome(StrEnum):
    """The effect of a message on one study."""

    CORRECTED = "corrected"
    HELD = "held"
    UNCHANGED = "unchanged"
    OUTDATED = "outdated"


def apply_change(
    session: Session, change: PatientChange, issuers: Collection[str], sender: Principal
) -> list[UpdateOutcome]:
    """Apply `change` to the patient's studies under `issuers`, and return each one's outcome.

    Nothing is recorded for a repeat, or for a patient with no study.
    """
    if not has_real_id({"PatientID": change.patient_id}):
        return []
    awaiting_id = (
        select(PatientUpdate.study_id)
        .join(IdentityConflict, IdentityConflict.update_id == PatientUpdate.id)
        .where(holds.IS_OPEN, PatientUpdate.corrected["PatientID"].as_string() == change.patient_id)
    )
    study_ids = session.scalars(awaiting_id).all()
    query = select(Study).where(or_(Study.patient_id == change.patient_id, Study.id.in_(study_ids)))
    outcomes = []
    for study in session.scalars(query.order_by(Study.id)).all():
        if study.patient_study_attributes["IssuerOfPatientID"] not in issuers:
            continue
        updates = get_patient_updates(study)
        if all(update.message_digest != change.digest for update in updates):
            outcomes.append(outcome := _update_study(session, study, change, updates, sender))
            record_event(
                session, EventType.PATIENT_UPDATE_RECEIVED, study, principal=sender, outcome=outcome
            )
    return outcomes


def inherit_updates(session: Session, study: Study) -> None:
    """Repeat earlier updates on a new study that has arrived with an identity they replaced."""
    query = select(PatientUpdate).where(PatientUpdate.patient_id == study.patient_id)
    is_pending = PatientUpdate.id.in_(select(IdentityConflict.update_id).where(holds.IS_OPEN))
    is_effective = PatientUpdate.last_image_id.is_not(None) | is_pending
    arrived = study.patient_study_attributes
    first = next(
        (
            update
            for update in session.scalars(query.where(is_effective).order_by(PatientUpdate.id))
            if has_same_identity(update.previous, arrived)
            and update.previous["IssuerOfPatientID"] == arrived["IssuerOfPatientID"]
        ),
        None,
    )
    if first is None:
        return
    sibling = session.get_one(Study, first.study_id)
    sources = [each for each in get_applied_updates(sibling) if each.id >= first.id]
    if hold := _find_update_hold(session, sibling):
        sources.append(session.get_one(PatientUpdate, hold.update_id))
    # The net effect, so that a change which was later reversed is not repeated.
    stated: PatientStudyAttributes = {}
    for source in sources:
        stated |= source.corrected
    corrected = {
        keyword: value
        for keyword, value in find_updated_details(arrived, stated).items()
        if any(not find_updated_details(arrived, {keyword: s.previous[keyword]}) for s in sources)
    }
    _apply_or_hold(session, study, add_update(session, study, sources[-1], corrected), SERVICE)


def _update_study(
    session: Session,
    study: Study,
    change: PatientChange,
    updates: list[PatientUpdate],
    sender: Principal,
) -> UpdateOutcome:
    source = PatientUpdate(message_digest=change.digest, event_at=change.event_at)
    if _is_outdated(study, change, updates):
        add_update(session, study, source, {})
        return UpdateOutcome.OUTDATED
    stated = change.details
    if change.patient_id == study.patient_id and "PatientID" not in stated:
        _confirm_corrections(session, study, source, stated)
    if hold := _find_update_hold(session, study):
        pending = session.get_one(PatientUpdate, hold.update_id).corrected
        if study.patient_id != change.patient_id:  # it addresses the ID that awaits a decision
            stated = pending | stated
        if find_updated_details(study.patient_study_attributes, stated) == pending:
            add_update(session, study, source, {})
            return UpdateOutcome.HELD
        # A new hold replaces it, so that no decision applies to what its maker has not seen.
        if "PatientID" in stated or "PatientID" not in pending:
            resolution.close_hold(session, hold, resolution.ConflictResolution.FIRST, sender)
    corrected = find_updated_details(study.patient_study_attributes, stated)
    return _apply_or_hold(session, study, add_update(session, study, source, corrected), sender)


def _confirm_corrections(
    session: Session, study: Study, source: PatientUpdate, stated: PatientStudyAttributes
) -> None:
    """Protect from older resends each `stated` value that the PACS has corrected first."""
    current = study.patient_study_attributes
    protected = {item for each in get_applied_updates(study) for item in each.corrected.items()}
    confirmed = {
        keyword: current[keyword]
        for keyword in stated.keys() - find_updated_details(current, stated).keys()
        if (keyword, current[keyword]) not in protected
        and any(i.patient_study_attributes[keyword] != current[keyword] for i in study.images)
    }
    if confirmed:
        apply_update(session, study, add_update(session, study, source, confirmed), SERVICE)


def _apply_or_hold(
    session: Session, study: Study, update: PatientUpdate, principal: Principal
) -> UpdateOutcome:
    if not update.corrected:
        return UpdateOutcome.UNCHANGED
    if "PatientID" in update.corrected:
        reason = "an ADT message gives this study another patient ID"
    elif count_conflicting_details(update.previous, update.previous | update.corrected) == 2:
        reason = "an ADT message gives this patient ID another name and birth date"
    else:
        apply_update(session, study, update, principal)
        return UpdateOutcome.CORRECTED
    if study.state is StudyState.WITHDRAWN:
        return UpdateOutcome.UNCHANGED
    holds.hold_update(session, study, update, reason)
    return UpdateOutcome.HELD


def _is_outdated(study: Study, change: PatientChange, updates: list[PatientUpdate]) -> bool:
    """Return whether a later message, or a later correction from the PACS, supersedes `change`."""
    later = [update for update in updates if update.event_at > change.event_at]
    if "PatientID" in change.details:  # later details do not make a merge obsolete
        return any("PatientID" in update.corrected for update in later)
    if later:
        return True
    current = study.patient_study_attributes
    for keyword, value in find_updated_details(current, change.details).items():
        if any(update.corrected.get(keyword) == current[keyword] for update in updates):
            continue
        was_stated = any(
            not find_updated_details(image.patient_study_attributes, {keyword: value})
            for image in study.images
        )
        arrivals = [
            image.received_at
            for image in study.images
            if image.patient_study_attributes[keyword] == current[keyword]
        ]
        if was_stated and arrivals and min(arrivals) > change.event_at:
            return True
    return False


def _find_update_hold(session: Session, study: Study) -> IdentityConflict | None:
    """Return the newest open hold that an update has caused, or None."""
    open_holds = holds.get_open_holds(session, study) if study.held else []
    return next((hold for hold in reversed(open_holds) if hold.update_id), None)
