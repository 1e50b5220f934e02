"""Reading the attributes that identify and route a received object, without its pixel data."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

from pydicom import DataElement, Dataset
from pydicom.charset import convert_encodings, default_encoding
from pydicom.datadict import keyword_dict
from pydicom.dataelem import RawDataElement
from pydicom.multival import MultiValue
from pydicom.uid import KeyObjectSelectionDocumentStorage
from pydicom.valuerep import PersonName

from dicom_listener.bounded_reader import (
    DEFER_SIZE_BYTES,
    MAX_INFLATED_BYTES,
    read_document,
    read_image_header,
)
from dicom_listener.errors import InvalidObjectError, UnsupportedClassError
from dicom_listener.iocm import RejectionNote, parse_rejection_note
from dicom_listener.sop_classes import SYNTAXES_BY_CLASS
from dicom_listener.undecoded_text import escape_bytes, is_ascii_text, is_undecoded

PATIENT_STUDY_KEYWORDS = (
    "PatientName",
    "PatientID",
    "IssuerOfPatientID",
    "PatientBirthDate",
    "PatientSex",
    "StudyDate",
    "StudyTime",
    "StudyID",
    "StudyDescription",
    "AccessionNumber",
    "ReferringPhysicianName",
)
TIMEZONE_KEYWORD = "TimezoneOffsetFromUTC"

_ENDOSCOPIST_KEYWORDS = ("PerformingPhysicianName", "OperatorsName")
_MAX_TEXT_LENGTH = 1024
_SIMPLE_ASCII_PATTERN = re.compile(rb"[\w .^-]*\0?")
_TIMEZONE_PATTERN = re.compile(r"[+-](0[0-9]|1[0-4])[0-5][0-9]")


class CodedEntry(NamedTuple):
    """An item of a code sequence. Only `scheme` and `value` identify the concept (PS3.3 8.3)."""

    scheme: str
    value: str
    meaning: str


@dataclass(frozen=True)
class Header:
    """The attributes of a received object. Missing text is "", and a missing dimension is 0."""

    class_uid: str
    instance_uid: str
    series_uid: str
    study_uid: str
    series_number: int | None
    instance_number: int | None
    frame_count: int
    rows: int
    columns: int
    modality: str
    manufacturer: str
    body_part: str
    description: str
    region_codes: tuple[CodedEntry, ...]
    procedure_codes: tuple[CodedEntry, ...]
    patient_study_attributes: dict[str, str]
    """The values of PATIENT_STUDY_KEYWORDS as received, and of TIMEZONE_KEYWORD if it is valid."""
    endoscopists: tuple[str, ...] = ()
    """The names of the performing physicians or, if there are none, of the operators."""
    rejection_note: RejectionNote | None = None

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> Self:
        """Return the header of a dataset as `dcmread` returned it, without `rejection_note`."""
        class_uid = _parse_uid(dataset, "SOPClassUID")
        if class_uid not in SYNTAXES_BY_CLASS:
            raise UnsupportedClassError(f"SOP class {class_uid} is not supported")
        attributes = get_patient_study_attributes(dataset)
        timezone_offset = get_text(dataset, TIMEZONE_KEYWORD).replace(":", "")
        if _TIMEZONE_PATTERN.fullmatch(timezone_offset):
            attributes[TIMEZONE_KEYWORD] = timezone_offset
        return cls(
            class_uid=class_uid,
            instance_uid=_parse_uid(dataset, "SOPInstanceUID"),
            series_uid=_parse_uid(dataset, "SeriesInstanceUID"),
            study_uid=_parse_uid(dataset, "StudyInstanceUID"),
            series_number=_parse_integer_string(dataset, "SeriesNumber"),
            instance_number=_parse_integer_string(dataset, "InstanceNumber"),
            frame_count=_parse_integer_string(dataset, "NumberOfFrames") or 1,
            rows=_get_dimension(dataset, "Rows"),
            columns=_get_dimension(dataset, "Columns"),
            modality=get_text(dataset, "Modality"),
            manufacturer=get_text(dataset, "Manufacturer"),
            body_part=get_body_part(dataset),
            description=get_description(dataset),
            region_codes=_get_codes(dataset, "AnatomicRegionSequence"),
            procedure_codes=_get_codes(dataset, "ProcedureCodeSequence"),
            patient_study_attributes=attributes,
            endoscopists=_get_endoscopists(dataset),
        )


def read_header(
    path: Path, default_character_set: str = "", max_inflated_bytes: int = MAX_INFLATED_BYTES
) -> Header:
    """Return the header of the DICOM file at `path`.

    `default_character_set` is the Specific Character Set of an object that declares none.

    Raises InvalidObjectError if the content is invalid or unsupported. MemoryError and operating
    system errors propagate, because they are temporary.
    """
    try:
        dataset = read_image_header(path, max_inflated_bytes)
        if default_character_set and _has_default_encoding(dataset):
            encodings = convert_encodings(default_character_set.split("\\"))
            is_implicit_vr, is_little_endian = dataset.original_encoding
            dataset.set_original_encoding(is_implicit_vr, is_little_endian, encodings)
        header = Header.from_dataset(dataset)
        if header.class_uid != KeyObjectSelectionDocumentStorage:
            return header
        # A rejection note's long sequences are needed, so it is read again with all its values.
        document = read_document(path, max_inflated_bytes)
        return replace(header, rejection_note=parse_rejection_note(document))
    except InvalidObjectError, MemoryError:
        raise
    except Exception as error:  # pydicom raises many exception types for a corrupt header
        if isinstance(error, OSError) and error.errno:  # pydicom's own OSErrors have no errno
            raise
        raise InvalidObjectError(
            f"the object is not readable DICOM ({type(error).__name__})"
        ) from error


def get_patient_study_attributes(dataset: Dataset) -> dict[str, str]:
    """Return the patient and study attributes by keyword, with "" for a missing one."""
    return {keyword: get_text(dataset, keyword) for keyword in PATIENT_STUDY_KEYWORDS}


def get_text(dataset: Dataset, keyword: str) -> str:
    """Return the element `keyword` as at most 1,024 characters, or "" if it is missing.

    Multiple values are joined with backslashes. Padding and NUL characters are removed. Text that
    is not ASCII and has no known character set is not decoded: see `escape_bytes`.
    """
    element = _get_element(dataset, keyword)
    if element is None:
        return ""
    encoded = _get_encoded_value(element)
    # Fast path: these bytes decode identically in every character set, and conversion is slow.
    if isinstance(element, RawDataElement) and _SIMPLE_ASCII_PATTERN.fullmatch(encoded):
        text = encoded.decode()
    elif _has_default_encoding(dataset) and not is_ascii_text(encoded):
        text = escape_bytes(encoded)
    else:
        text = _join_values(dataset.get(keyword))
    return text.replace("\0", "").strip()[:_MAX_TEXT_LENGTH]


def get_body_part(dataset: Dataset) -> str:
    """Return Body Part Examined, or ""."""
    return get_text(dataset, "BodyPartExamined")


def get_description(dataset: Dataset) -> str:
    """Return the study, step and series descriptions, in that order, joined by " | "."""
    keywords = ("StudyDescription", "PerformedProcedureStepDescription", "SeriesDescription")
    return " | ".join(filter(None, (get_text(dataset, keyword) for keyword in keywords)))


def _get_endoscopists(dataset: Dataset) -> tuple[str, ...]:
    for keyword in _ENDOSCOPIST_KEYWORDS:
        with suppress(InvalidObjectError):  # an oversized name is no reason to refuse the image
            text = get_text(dataset, keyword)
            values = text.split(escape_bytes(b"\\") if is_undecoded(text) else "\\")
            if names := tuple(filter(None, (" ".join(v.split()).rstrip("^= ") for v in values))):
                return names
    return ()


def _get_element(dataset: Dataset, keyword: str) -> DataElement | RawDataElement | None:
    """Return the element without converting it. Raises InvalidObjectError if it is too long."""
    element = dataset.get_item(keyword_dict[keyword], keep_deferred=True)
    if isinstance(element, RawDataElement) and element.length > DEFER_SIZE_BYTES:
        raise InvalidObjectError(f"{keyword} is over the limit of {DEFER_SIZE_BYTES:,} bytes")
    return element


def _has_default_encoding(dataset: Dataset) -> bool:
    """Return whether `dataset` was read from bytes with no character set that pydicom knows."""
    return dataset.original_character_set in (default_encoding, [default_encoding])


def _get_encoded_value(element: DataElement | RawDataElement) -> bytes:
    """Return the element's bytes. After conversion they are exact only in the default encoding."""
    if isinstance(element, RawDataElement):
        return element.value or b""
    if isinstance(element.value, PersonName) and element.value.original_string:
        return bytes(element.value.original_string)
    try:
        return _join_values(element.value).encode(default_encoding)
    except UnicodeEncodeError:  # assigned as text, or decoded in another character set
        return b""


def _join_values(value: object) -> str:
    values = value if isinstance(value, MultiValue) else [] if value is None else [value]
    return "\\".join(map(str, values))


def _get_codes(dataset: Dataset, keyword: str) -> tuple[CodedEntry, ...]:
    items = (dataset.get(keyword) or ()) if _get_element(dataset, keyword) else ()
    codes = []
    for item in items:
        if _has_default_encoding(item):  # it may have been parsed before the default was applied
            item.set_original_encoding(*item.original_encoding, dataset.original_character_set)
        keywords = ("CodingSchemeDesignator", "CodeValue", "CodeMeaning")
        codes.append(CodedEntry(*(get_text(item, each) for each in keywords)))
    return tuple(codes)


def _parse_uid(dataset: Dataset, keyword: str) -> str:
    value = get_text(dataset, keyword)
    if not value:
        raise InvalidObjectError(f"the object has no {keyword}")
    # Less strict than PS3.5 9.1: leading zeros are common and harmless.
    if not re.fullmatch(r"[0-9.]{1,64}", value):
        raise InvalidObjectError(f"{keyword} is not a UID of at most 64 digits and dots")
    return value


def _get_dimension(dataset: Dataset, keyword: str) -> int:
    """Return Rows or Columns in pixels, or 0 if the element is missing or out of range."""
    value = dataset.get(keyword) if _get_element(dataset, keyword) else None
    return value if isinstance(value, int) and 0 < value < 2**16 else 0


def _parse_integer_string(dataset: Dataset, keyword: str) -> int | None:
    """Return the IS element `keyword` as an int, or None if it is missing or malformed."""
    # The raw bytes are parsed because pydicom raises an exception for a malformed value.
    element = _get_element(dataset, keyword)
    value = element.value if element else None
    match = re.fullmatch(rb"\s*\+?(\d{1,9})[\s\0]*", value) if isinstance(value, bytes) else None
    return int(match[1]) if match else None
