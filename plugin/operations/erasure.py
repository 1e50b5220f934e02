"""Erasing a patient. The audit chain keeps its events, and loses the identifiers beside them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import ColumnElement, delete, func, select, update
from sqlalchemy.orm import Session

from dicom_listener.header import PATIENT_STUDY_KEYWORDS
from monai_bundle.training.data.labelled_image import normalise_text
from plugin.core.errors import ConflictError
from plugin.core.events import EventType, Principal
from plugin.core.identity import has_same_identity
from plugin.database.audit_chain import record_event
from plugin.database.queries import IS_NOT_ERASED, build_hold_condition
from plugin.database.tables import (
    ArchivedStudy,
    Assessment,
    AuditEvent,
    Base,
    Conclusion,
    Delivery,
    EventIdentifiers,
    IdentityConflict,
    Image,
    ImageState,
    Label,
    Lease,
    Patient,
    PatientUpdate,
    RejectedInstance,
    Report,
    ResultObject,
    RetrievalRequest,
    Review,
    SearchTerm,
    Study,
    StudySkip,
    StudyState,
    StudyStatus,
    SupersededCommitment,
    Task,
    WithdrawalCause,
    list_identities,
)
from plugin.operations.erasure_selection import (
    PatientSelector,
    describe_study,
    select_patient_studies,
)
from plugin.review.patients import get_patient_key
from plugin.storage.installation import Installation
from plugin.storage.transactions import find_unreferenced_files

_EMPTY_ATTRIBUTES = dict.fromkeys(PATIENT_STUDY_KEYWORDS, "")
_COUNTED_TABLES = {
    "images": Image,
    "results": Report,
    "reviews": Review,
    "frame labels": Label,
    "search entries": SearchTerm,
}


@dataclass(frozen=True)
class ErasureSummary:
    """What an erasure removes."""

    studies: list[str]
    """One line for each study."""
    counts: dict[str, int]
    pseudonyms: list[str]
    """The patient's names in exports."""
    remaining_count: int
    """The number of studies with the same patient ID that stay."""


def plan_erasure(installation: Installation, selector: PatientSelector) -> ErasureSummary:
    """Return what `erase_patient` would remove, and change nothing."""
    with installation.database.begin_read() as session:
        return _summarise_erasure(session, selector, select_patient_studies(session, selector))


def erase_patient(
    installation: Installation,
    selector: PatientSelector,
    principal: Principal,
    plan: ErasureSummary,
) -> None:
    """Remove the patient's rows and files. Raise ConflictError if `plan` is outdated."""
    with installation.database.begin_write() as session:
        studies = select_patient_studies(session, selector)
        if len(studies) != len(plan.studies):
            raise ConflictError("The patient's studies have changed meanwhile. Nothing was erased.")
        study_ids = [study.id for study in studies]
        files = _list_files(session, study_ids)
        _delete_identifiers(session, studies)
        _delete_results(session, study_ids)
        _delete_images(session, study_ids)
        for study in studies:
            record_event(session, EventType.PATIENT_ERASED, study, principal=principal)
        _clear_studies(session, studies)
        files = find_unreferenced_files(session, files)
        # Before the commit: a crash then leaves rows to erase again, and no file without a row.
        for name in files:
            installation.spool.remove_file(name)


def _summarise_erasure(
    session: Session, selector: PatientSelector, studies: Sequence[Study]
) -> ErasureSummary:
    study_ids = [study.id for study in studies]

    def count_rows(*conditions: ColumnElement[bool]) -> int:
        return session.scalars(select(func.count()).where(*conditions)).one()

    pseudonyms = (
        select(Patient.pseudonym).where(Patient.key.in_(_list_patient_keys(studies))).distinct()
    )
    return ErasureSummary(
        studies=[describe_study(study) for study in studies],
        counts={
            name: count_rows(table.__table__.c.study_id.in_(study_ids))
            for name, table in _COUNTED_TABLES.items()
        },
        pseudonyms=list(session.scalars(pseudonyms)),
        remaining_count=count_rows(
            Study.patient_id == selector.patient_id, Study.id.not_in(study_ids), IS_NOT_ERASED
        ),
    )


def _list_patient_ids(studies: Sequence[Study]) -> set[str]:
    """Return the studies' patient IDs, with those that ADT messages have replaced."""
    former_ids = {each["PatientID"] for study in studies for each in list_identities(study)}
    return former_ids | {study.patient_id for study in studies}


def _list_patient_keys(studies: Sequence[Study]) -> set[str]:
    return {*map(get_patient_key, studies), *map(normalise_text, _list_patient_ids(studies))}


def _list_files(session: Session, study_ids: Sequence[int]) -> set[str]:
    images = select(Image.file).where(Image.study_id.in_(study_ids))
    results = select(ResultObject.file).join(Report).where(Report.study_id.in_(study_ids))
    return {name for query in (images, results) for name in session.scalars(query) if name}


def _delete_rows(session: Session, table: type[Base], *conditions: ColumnElement[bool]) -> None:
    session.execute(delete(table).where(*conditions).execution_options(synchronize_session=False))


def _delete_identifiers(session: Session, studies: Sequence[Study]) -> None:
    """Delete the rows that name the patient without belonging to a study."""
    own_events = select(AuditEvent.id).where(AuditEvent.study_id.in_(each.id for each in studies))
    _delete_rows(session, EventIdentifiers, EventIdentifiers.id.in_(own_events))
    other_events = select(AuditEvent.id).where(AuditEvent.study_id.is_(None))
    identities = [each for study in studies for each in list_identities(study)]
    for patient_id in _list_patient_ids(studies) - {""}:
        has_id = EventIdentifiers.details.contains(json.dumps(patient_id), autoescape=True)
        _delete_rows(session, EventIdentifiers, EventIdentifiers.id.in_(other_events), has_id)
        stored_id = RejectedInstance.patient_study_attributes["PatientID"].as_string()
        for row in session.scalars(select(RejectedInstance).where(stored_id == patient_id)).all():
            attributes = row.patient_study_attributes
            if any(has_same_identity(attributes, identity) for identity in identities):
                session.delete(row)
    _delete_rows(session, RetrievalRequest, RetrievalRequest.study_uid.in_(s.uid for s in studies))


def _delete_results(session: Session, study_ids: Sequence[int]) -> None:
    reports = select(Report.id).where(Report.study_id.in_(study_ids))
    objects = select(ResultObject.id).where(ResultObject.report_id.in_(reports))
    deliveries = session.scalars(select(Delivery.id).where(Delivery.object_id.in_(objects))).all()
    session.execute(update(Delivery).where(Delivery.after_id.in_(deliveries)).values(after_id=None))
    _delete_rows(session, SupersededCommitment, SupersededCommitment.delivery_id.in_(deliveries))
    _delete_rows(session, Delivery, Delivery.id.in_(deliveries))
    _delete_rows(session, ResultObject, ResultObject.report_id.in_(reports))
    for table in (Report, Review, Label, Conclusion, Task, ArchivedStudy, SearchTerm, StudySkip):
        _delete_rows(session, table, table.__table__.c.study_id.in_(study_ids))


def _delete_images(session: Session, study_ids: Sequence[int]) -> None:
    is_own = Image.study_id.in_(study_ids)
    _delete_rows(session, IdentityConflict, build_hold_condition(study_ids))
    _delete_rows(session, Lease, Lease.image_id.in_(select(Image.id).where(is_own)))
    instance_uids = set(session.scalars(select(Image.uid).where(is_own)))
    # SQLite would give the highest ID to the next image, and reviews rely on rising IDs.
    last_id = session.scalars(select(func.max(Image.id))).one()
    _delete_rows(session, Image, is_own, Image.id != last_id)
    empty_values = dict.fromkeys(("uid", "series_uid", "sha256"), "") | dict.fromkeys(
        ("file", "assessment_id", "pixel_digest", "site", "original_id")
    )
    session.execute(
        update(Image)
        .where(is_own)
        .values(
            state=ImageState.DISCARDED,
            identifying=False,
            patient_study_attributes=_EMPTY_ATTRIBUTES,
            frame_digests={},
            classifications={},
            **empty_values,
        )
    )
    shared_uids = session.scalars(select(Image.uid).where(Image.uid.in_(instance_uids)))
    _delete_rows(session, Assessment, Assessment.instance_uid.in_(instance_uids - {*shared_uids}))


def _clear_studies(session: Session, studies: Sequence[Study]) -> None:
    patient_ids, keys = _list_patient_ids(studies), _list_patient_keys(studies)
    _delete_rows(session, PatientUpdate, PatientUpdate.study_id.in_(each.id for each in studies))
    for study in studies:
        study.uid = f"erased-{study.id}"
        study.patient_id = study.note = study.endoscopists = ""
        study.patient_study_attributes = _EMPTY_ATTRIBUTES
        study.state, study.withdrawal_cause = StudyState.WITHDRAWN, WithdrawalCause.ERASED
        study.status, study.priority = StudyStatus.WITHDRAWN, 0
        study.conclusion_id = study.review_id = study.successor_id = None
        study.due_at = study.outcome = None
        study.signed = study.signature_outdated = study.reopened = study.disputed = False
        study.revision += 1
    remaining = select(Study).where(Study.patient_id.in_(patient_ids), IS_NOT_ERASED)
    unused_keys = keys - set(map(get_patient_key, session.scalars(remaining)))
    _delete_rows(session, Patient, Patient.key.in_(unused_keys))
