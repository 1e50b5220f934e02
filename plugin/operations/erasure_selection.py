"""Choosing the studies of the one person to erase."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import combinations

from sqlalchemy import select
from sqlalchemy.orm import Session

from plugin.core.errors import ApplicationError, ConflictError, NotFoundError
from plugin.core.identity import has_same_identity, has_same_real_id
from plugin.database.queries import IS_NOT_ERASED, build_hold_condition
from plugin.database.tables import IdentityConflict, Study, StudyState, Task, get_applied_updates
from plugin.reports.wording import format_person_name

_MAX_LISTED_STUDIES = 20


@dataclass(frozen=True)
class PatientSelector:
    """A patient ID, narrowed by its issuer or by Study Instance UIDs where people share it."""

    patient_id: str
    issuer: str | None = None
    study_uids: Collection[str] = ()


def select_patient_studies(session: Session, selector: PatientSelector) -> list[Study]:
    """Return the studies to erase, with the withdrawn ones that held their images before.

    Raises ApplicationError if there is none, if they may be of several people, or if one has an
    open hold or task.
    """
    query = select(Study).where(Study.patient_id == selector.patient_id, IS_NOT_ERASED)
    studies = [
        study
        for study in session.scalars(query.order_by(Study.id))
        if selector.issuer in (None, study.patient_study_attributes["IssuerOfPatientID"])
        and (not selector.study_uids or study.uid in selector.study_uids)
    ]
    if missing_uids := set(selector.study_uids) - {study.uid for study in studies}:
        raise NotFoundError(f"That patient has no study {min(missing_uids)}. Nothing was erased.")
    if not studies:
        raise NotFoundError("No study on record has that patient ID and issuer. IDs match exactly.")
    if not selector.study_uids and not _is_one_person(studies):
        lines = "".join(f"\n  {describe_study(each)}" for each in studies[:_MAX_LISTED_STUDIES])
        raise ApplicationError(
            f"Several people may share this ID, so nothing was erased. Name the issuer with "
            f"--issuer, or each study with --study. It has {len(studies)} studies:{lines}"
        )
    if not selector.study_uids:
        studies += _find_withdrawn_under_former_ids(session, studies)
    for study in studies:  # the list grows, so that a chain of corrections is followed
        predecessors = select(Study).filter_by(successor_id=study.id, state=StudyState.WITHDRAWN)
        studies += [each for each in session.scalars(predecessors) if each not in studies]
    _require_no_open_work(session, [study.id for study in studies])
    return studies


def describe_study(study: Study) -> str:
    """Return one line by which an administrator recognises the study's patient."""
    attributes = study.patient_study_attributes
    details = {
        "ID": study.patient_id,
        "issuer": attributes["IssuerOfPatientID"],
        "born": attributes["PatientBirthDate"],
        "examined": attributes["StudyDate"],
        "study": study.uid,
    }
    parts = [f"{name} {value}" for name, value in details.items() if value]
    name = format_person_name(attributes["PatientName"]) or "no name"
    return "".join(filter(str.isprintable, "; ".join((name, *parts, study.status))))


def _find_withdrawn_under_former_ids(session: Session, studies: Sequence[Study]) -> list[Study]:
    """Return the withdrawn studies of a merged patient, to which ADT messages give no new ID."""
    former_identities = [
        update.previous
        for study in studies
        for update in get_applied_updates(study)
        if "PatientID" in update.corrected
    ]
    query = select(Study).where(
        Study.patient_id.in_({each["PatientID"] for each in former_identities}),
        Study.state == StudyState.WITHDRAWN,
    )
    return [
        study
        for study in session.scalars(query.order_by(Study.id))
        if study not in studies
        and any(has_same_identity(study.patient_study_attributes, i) for i in former_identities)
    ]


def _is_one_person(studies: Sequence[Study]) -> bool:
    attribute_sets = [study.patient_study_attributes for study in studies]
    return all(
        has_same_real_id(first, second) and has_same_identity(first, second)
        for first, second in combinations(attribute_sets, 2)
    )


def _require_no_open_work(session: Session, study_ids: Collection[int]) -> None:
    holds = select(IdentityConflict.id).where(
        build_hold_condition(study_ids), IdentityConflict.resolution.is_(None)
    )
    if hold_id := session.scalar(holds.limit(1)):
        raise ConflictError(
            f"Hold {hold_id} has to be resolved first, because it decides whose images these are."
        )
    tasks = select(Task.id).where(Task.study_id.in_(study_ids), Task.closed_at.is_(None))
    if task_id := session.scalar(tasks.limit(1)):
        raise ConflictError(
            f"Task {task_id} has to be completed or closed first. Otherwise a wrong result could "
            "stay in the PACS with no record of it. See `antrum tasks list`."
        )
