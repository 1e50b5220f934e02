"""Reading IOCM rejection notes: Key Object Selection documents with a title of PS3.16 CID 7010."""

from dataclasses import dataclass
from enum import StrEnum

from pydicom import Dataset


class RejectionCode(StrEnum):
    """DCM code values. 113039 (retention period expired) is omitted: the image remains valid."""

    QUALITY = "113001"
    PATIENT_SAFETY = "113037"
    INCORRECT_WORKLIST_ENTRY = "113038"


@dataclass(frozen=True)
class RejectionNote:
    """The reason for a rejection, and the SOP Instance UIDs that it applies to."""

    code: RejectionCode
    instance_uids: frozenset[str]


def parse_rejection_note(document: Dataset) -> RejectionNote | None:
    """Return the note's reason and the instances that it rejects, or None for another title."""
    title = next(iter(document.get("ConceptNameCodeSequence") or ()), Dataset())
    if title.get("CodingSchemeDesignator") != "DCM" or title.get("CodeValue") not in RejectionCode:
        return None
    evidence_series = [
        series
        for study in document.get("CurrentRequestedProcedureEvidenceSequence") or ()
        for series in study.get("ReferencedSeriesSequence") or ()
    ]
    instance_uids = frozenset(
        str(reference.ReferencedSOPInstanceUID)
        for item in (*evidence_series, *(document.get("ContentSequence") or ()))
        for reference in item.get("ReferencedSOPSequence") or ()
    )
    return RejectionNote(RejectionCode(title.CodeValue), instance_uids)
