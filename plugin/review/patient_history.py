"""Finding a patient's other exams."""

from sqlalchemy import select
from sqlalchemy.orm import Session, joinedload

from plugin.core.identity import count_conflicting_details, has_real_id, has_same_real_id
from plugin.core.text import normalise_date
from plugin.database.tables import Study, StudyState

_EXCLUDED_STATES = (StudyState.WITHDRAWN, StudyState.SKIPPED)


def list_other_exams(session: Session, study: Study) -> list[Study]:
    """Return the patient's other gastroscopies, newest first.

    An ID may be reused or mistyped, so the name and the birth date must agree too, and one of
    them must be stated in both studies. Held studies are left out, as their patient is in doubt.
    """
    if not has_real_id(study.patient_study_attributes):  # thousands may share a placeholder
        return []
    query = select(Study).where(
        Study.patient_id == study.patient_id,
        Study.uid != study.uid,
        Study.state.not_in(_EXCLUDED_STATES),
        ~Study.held,
    )
    candidates = session.scalars(
        query.options(joinedload(Study.conclusion), joinedload(Study.review))
    )
    exams = (each for each in candidates if _is_same_patient(study, each))
    return sorted(exams, key=get_exam_sort_key, reverse=True)


def get_exam_sort_key(study: Study) -> tuple[str, int]:
    """Return the exam date as YYYYMMDD, or the date of arrival if it has none, and the ID."""
    exam_date = normalise_date(study.patient_study_attributes["StudyDate"])
    return exam_date or f"{study.created_at.astimezone():%Y%m%d}", study.id


def _is_same_patient(study: Study, other: Study) -> bool:
    first, second = study.patient_study_attributes, other.patient_study_attributes
    return (
        has_same_real_id(first, second)
        and not count_conflicting_details(first, second)
        and any(
            first[keyword].strip("^= 0") and second[keyword].strip("^= 0")
            for keyword in ("PatientName", "PatientBirthDate")
        )
    )
