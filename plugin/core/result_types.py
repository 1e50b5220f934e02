"""The types of object that Antrum creates, with their stored values and series numbers."""

from enum import StrEnum
from typing import Self


class ResultType(StrEnum):
    """A type of object that carries a result.

    The value is stored in `result_objects.kind`, and is also the name of the type's setting under
    `[results]`. `series_number` is that of version 1; see `compute_series_number`.
    """

    sop_class_uid: str
    series_number: int
    series_name: str

    # The UIDs are literals so that this module does not import pydicom.
    TEXT = "text", "1.2.840.10008.5.1.4.1.1.88.33", 9001, "Report"
    """A Comprehensive SR with the text report."""
    OUTLINES = "outlines", "1.2.840.10008.5.1.4.1.1.88.34", 9002, "Outlines"
    """A Comprehensive 3D SR with the outline of each positive area."""
    SUMMARY_IMAGE = "sheet", "1.2.840.10008.5.1.4.1.1.7", 9003, "Summary"
    """A Secondary Capture with the summary image."""
    PDF = "pdf", "1.2.840.10008.5.1.4.1.1.104.1", 9007, "PDF"
    """An Encapsulated PDF with the one-page report."""

    def __new__(
        cls, value: str, sop_class_uid: str = "", series_number: int = 0, series_name: str = ""
    ) -> Self:
        # The defaults let type checkers accept the lookup `ResultType(value)`.
        member = str.__new__(cls, value)
        member._value_ = value
        member.sop_class_uid = sop_class_uid
        member.series_number = series_number
        member.series_name = series_name
        return member


class RecordType(StrEnum):
    """A type of object that carries a result to HL7 and FHIR destinations."""

    PLAIN = "record"
    WITH_PDF = "record with PDF"


RECORD_WITHDRAWAL = "record withdrawal"
"""The stored type of a message that takes back a result at an HL7 or FHIR destination."""

TYPES_WITH_FRAMES = (ResultType.SUMMARY_IMAGE, ResultType.PDF, RecordType.WITH_PDF)

REJECTION_NOTE = "rejection note"
"""The stored type of an IOCM note, which asks a PACS to hide other objects."""
REJECTION_NOTE_SERIES_NUMBER = 9004

WITHDRAWAL_NOTICE = "withdrawal notice"
"""The stored type of an SR or image that tells the reader not to use other objects."""
WITHDRAWAL_REPORT_SERIES_NUMBER = 9005
WITHDRAWAL_IMAGE_SERIES_NUMBER = 9006


def compute_series_number(base_number: int, version: int) -> int:
    """Return the number of a series that starts at report `version`, which counts from 1."""
    return base_number + 10 * (version - 1)
