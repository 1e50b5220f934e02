"""Complete and valid patient and study attributes for a result, whatever values were received."""

import re
from collections.abc import Callable, Iterable

from pydicom import Dataset

from dicom_listener.undecoded_text import is_undecoded
from plugin.core.text import normalise_date
from plugin.reports.report_data import InstanceReference

CHARACTER_SET = "ISO_IR 192"


def build_evidence(
    study_uid: str, attributes: dict[str, str], references: Iterable[InstanceReference]
) -> list[Dataset]:
    """Return a minimal dataset for each of `references`, which must not be empty.

    The first also has the normalised `attributes`, because highdicom copies the patient and study
    from it.
    """
    datasets = []
    for reference in references:
        dataset = Dataset()
        dataset.StudyInstanceUID = study_uid
        dataset.SOPClassUID, dataset.SeriesInstanceUID, dataset.SOPInstanceUID = reference
        datasets.append(dataset)
    first_dataset = datasets[0]
    # Text was decoded on arrival, and UTF-8 can hold it beside any finding's name.
    first_dataset.SpecificCharacterSet = CHARACTER_SET
    for keyword, value in normalise_attributes(attributes).items():
        if value or keyword not in _OPTIONAL_KEYWORDS:
            setattr(first_dataset, keyword, value)
    return datasets


def normalise_attributes(attributes: dict[str, str]) -> dict[str, str]:
    """Return a valid value, which may be empty, for each patient and study keyword."""
    return {
        keyword: normalise(attributes.get(keyword, ""))
        for keyword, normalise in _NORMALISERS.items()
    }


def _sanitise_text(value: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", value).replace("\\", "/").strip()


def _build_truncator(max_length: int) -> Callable[[str], str]:
    """Return a normaliser to `max_length` characters, the unit of PS3.5 6.2, not bytes."""
    return lambda value: "" if is_undecoded(value) else _sanitise_text(value)[:max_length]


def _truncate_person_name(value: str) -> str:
    """Return at most three component groups, of at most 64 characters each."""
    groups = [] if is_undecoded(value) else _sanitise_text(value).split("=")
    return "=".join(group[:64] for group in groups[:3])


def _normalise_time(value: str) -> str:
    value = re.sub(r"^(\d):", r"0\1:", value).replace(":", "")
    return (
        value
        if re.fullmatch(r"([01]\d|2[0-3])([0-5]\d([0-5]\d(\.\d{1,6})?)?)?", value, re.ASCII)
        else ""
    )


def _normalise_sex(value: str) -> str:
    return {"M": "M", "MALE": "M", "F": "F", "FEMALE": "F", "O": "O", "OTHER": "O"}.get(
        value.upper(), ""
    )


# Identifiers are never truncated: a PACS would file the result under another patient.
_NORMALISERS: dict[str, Callable[[str], str]] = {
    "PatientName": _sanitise_text,
    "PatientID": _sanitise_text,
    "IssuerOfPatientID": _sanitise_text,
    "AccessionNumber": _sanitise_text,
    "PatientBirthDate": normalise_date,
    "PatientSex": _normalise_sex,
    "StudyDate": normalise_date,
    "StudyTime": _normalise_time,
    "StudyID": _build_truncator(16),
    "StudyDescription": _build_truncator(64),
    "ReferringPhysicianName": _truncate_person_name,
}
_OPTIONAL_KEYWORDS = {"IssuerOfPatientID", "StudyDescription"}
