"""The settings of a destination that apply only to HL7 and FHIR."""

from typing import Annotated

from pydantic import Field, StringConstraints

from dicom_listener.config import StrictConfig

_Name = Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"^[^\x00-\x1f]*$")]
_Uri = Annotated[str, Field(pattern=r"^(https?|urn):\S+$")]

HL7_SETTINGS = frozenset(
    {"sending_application", "sending_facility", "receiving_application", "receiving_facility"}
)
FHIR_SETTINGS = frozenset({"identifier_systems"})


class RecordOptions(StrictConfig):
    """How a patient record system identifies patients and senders."""

    assigning_authority: _Name = ""
    """For patient IDs that have no Issuer of Patient ID."""
    attach_pdf: bool = False
    sending_application: _Name = "ANTRUM"
    sending_facility: _Name = ""
    receiving_application: _Name = ""
    receiving_facility: _Name = ""
    identifier_systems: dict[str, _Uri] = Field(default_factory=dict)
    """The FHIR identifier system of each assigning authority."""
