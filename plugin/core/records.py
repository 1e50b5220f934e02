"""A result for the patient record, as data that HL7 and FHIR both encode."""

from datetime import datetime
from enum import StrEnum
from typing import NamedTuple

from pydantic import BaseModel

from monai_bundle.inference.manifest import PRIVATE_SCHEME


class Concept(NamedTuple):
    """A code, with a DICOM coding scheme designator."""

    value: str
    scheme: str
    meaning: str


REPORT_CONCEPT = Concept("GASTROSCOPY-ANALYSIS", PRIVATE_SCHEME, "Gastroscopy image analysis")


class ObservationType(BaseModel, frozen=True):
    """What an observation is about. `key` identifies it across the versions of a report."""

    key: str
    concept: Concept
    site: Concept | None = None


PDF_TYPE = ObservationType(key="pdf", concept=Concept("PDF", PRIVATE_SCHEME, "Report as PDF"))


class RecordObservation(BaseModel, frozen=True):
    """One statement of a result."""

    type: ObservationType
    value: Concept | str
    is_assessable: bool = True


class RecordContent(BaseModel, frozen=True):
    """One version of a result, or a withdrawal, for any record destination."""

    created_at: datetime
    text_lines: list[str]
    observations: list[RecordObservation] = []
    conclusion: Concept | None = None
    warning: str | None = None
    """The research-only warning, which `text_lines` also start with."""
    signer_name: str | None = None
    pdf_base64: str | None = None

    def list_types(self) -> list[ObservationType]:
        """Return the type of each observation, and PDF_TYPE if there is a PDF."""
        return [each.type for each in self.observations] + ([PDF_TYPE] if self.pdf_base64 else [])


class RecordStatus(StrEnum):
    """How a message relates to those that the destination already has."""

    PRELIMINARY = "preliminary"
    FINAL = "final"
    CORRECTED = "corrected"
    WITHDRAWN = "withdrawn"


class RecordEnvelope(BaseModel, frozen=True):
    """The part of a message that depends on its destination.

    It is stored with the delivery, so that a resend is identical, and a withdrawal reaches the
    patient that the result was sent for.
    """

    report_id: str
    """The same for all versions of one study's result under one patient identifier."""
    study_uid: str
    patient_study_attributes: dict[str, str]
    assigning_authority: str
    status: RecordStatus
    sent_types: list[ObservationType] = []
    retracted_types: list[ObservationType] = []
    """The observations of earlier messages that this one takes back."""
