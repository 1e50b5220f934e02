"""Encoding a result as an HL7 v2.5.1 ORU^R01 message."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from datetime import date, datetime

from monai_bundle.inference.manifest import PRIVATE_SCHEME
from plugin.core.record_settings import RecordOptions
from plugin.core.records import PDF_TYPE, REPORT_CONCEPT, Concept, ObservationType, RecordStatus
from plugin.records.message import RecordMessage

_MAX_LINE_LENGTH = 199
"""The limit of the type ST, which some receivers apply to OBX-5 of any type."""
_ESCAPES = {"|": "F", "^": "S", "&": "T", "~": "R", "\\": "E"}
# Two quotation marks alone would be HL7's null value, which deletes the receiver's data.
_ESCAPED_PATTERN = re.compile(r'[|^&~\\\x00-\x1f\x7f]|\A"(?="\Z)')
_STATUSES = {
    RecordStatus.PRELIMINARY: ("P", "P"),
    RecordStatus.FINAL: ("F", "F"),
    RecordStatus.CORRECTED: ("C", "C"),
    RecordStatus.WITHDRAWN: ("C", "W"),
}
"""OBR-25 (table 0123) and OBX-11 (table 0085)."""
_TEXT_TYPE = ObservationType(key="text", concept=Concept("TEXT", PRIVATE_SCHEME, "Report text"))
_STUDY_TYPE = ObservationType(key="study", concept=Concept("110180", "DCM", "Study Instance UID"))


def get_control_id(message: RecordMessage) -> str:
    """Return MSH-10, which has at most 20 characters and is the same on every attempt."""
    return hashlib.sha256(message.uid.encode()).hexdigest()[:20]


def encode_oru(message: RecordMessage, options: RecordOptions) -> bytes:
    """Return the message in UTF-8, without MLLP framing."""
    segments = [
        _build_msh(message, options),
        _build_pid(message),
        _build_obr(message),
        *_build_obx_segments(message),
    ]
    return "".join(f"{segment}\r" for segment in segments).encode()


def _build_msh(message: RecordMessage, options: RecordOptions) -> str:
    fields = {
        2: "^~\\&",
        3: _escape_text(options.sending_application),
        4: _escape_text(options.sending_facility),
        5: _escape_text(options.receiving_application),
        6: _escape_text(options.receiving_facility),
        7: _format_time(message.content.created_at),
        9: "ORU^R01^ORU_R01",
        10: get_control_id(message),
        11: "P",
        12: "2.5.1",
        18: "UNICODE UTF-8",
    }
    # MSH-1 is the separator after the segment's name.
    return _join_fields("MSH", {number - 1: value for number, value in fields.items()})


def _build_pid(message: RecordMessage) -> str:
    attributes, authority = message.attributes, message.envelope.assigning_authority
    fields = {
        1: "1",
        3: _join_components(attributes["PatientID"], "", "", authority, "MR"),
        5: _format_patient_name(attributes["PatientName"]),
        7: attributes["PatientBirthDate"],
        8: attributes["PatientSex"],
    }
    return _join_fields("PID", fields)


def _build_obr(message: RecordMessage) -> str:
    signer = _join_components("", *_split_name(message.content.signer_name or ""))
    fields = {
        1: "1",
        3: _join_components(message.envelope.report_id, "ANTRUM"),
        4: _format_concept(REPORT_CONCEPT),
        7: _format_time(message.exam_time),
        18: _escape_text(message.attributes["AccessionNumber"]),
        22: _format_time(message.content.created_at),
        25: _STATUSES[message.envelope.status][0],
        32: signer.replace("^", "&"),  # the name is the first component of an NDL
    }
    return _join_fields("OBR", fields)


def _build_obx_segments(message: RecordMessage) -> list[str]:
    content, envelope = message.content, message.envelope
    status = _STATUSES[envelope.status][1]
    rows = [
        (each.type, "TX", _format_text([each.value]), status)
        if isinstance(each.value, str)
        else (each.type, "CE", _format_concept(each.value), status)
        for each in content.observations
    ]
    retraction_status = status if envelope.status is RecordStatus.WITHDRAWN else "D"
    rows += [(each, "ST", '""', retraction_status) for each in envelope.retracted_types]
    rows.append((_TEXT_TYPE, "TX", _format_text(content.text_lines), status))
    rows.append((_STUDY_TYPE, "ST", _escape_text(envelope.study_uid), status))
    if content.pdf_base64:
        rows.append((PDF_TYPE, "ED", f"^AP^PDF^Base64^{content.pdf_base64}", status))
    return [
        _join_fields(
            "OBX",
            {1: str(number), 2: data_type, 3: _format_concept(each.concept), 5: value, 11: state},
        )
        for number, (each, data_type, value, state) in enumerate(rows, 1)
    ]


def _format_text(paragraphs: Iterable[str]) -> str:
    """Return a TX value, in which each repetition is a line."""
    return "~".join(_escape_text(line) for each in paragraphs for line in _wrap_paragraph(each))


def _wrap_paragraph(text: str) -> Iterator[str]:
    """Yield lines that fit once escaped. Each ends with a sentence or else a word, if it can."""
    while text:
        line = text[:_MAX_LINE_LENGTH]
        while len(_escape_text(line)) > _MAX_LINE_LENGTH:
            line = line[:-1]
        if line != text and (match := re.match(r".+\.(?= [A-Z])|.+(?= )", line)):
            line = match[0]
        yield line
        text = text[len(line) :].lstrip(" ")


def _format_patient_name(name: str) -> str:
    """Return an XPN repetition for each of the alphabetic, ideographic and phonetic groups."""
    groups = name.split("=")
    repetitions = [
        _join_components(*_split_name(group), "", "", representation if groups[1:] else "")
        for group, representation in zip(groups, "AIP", strict=False)
        if group.strip("^ ")
    ]
    return "~".join(repetitions) or "^^^^^^U"  # the field is required; U is "unspecified"


def _split_name(name: str) -> tuple[str, ...]:
    """Return the components of a DICOM name in HL7's order, where the suffix comes first."""
    family, given, middle, prefix, suffix, *_ = name.split("^") + [""] * 4
    return family, given, middle, suffix, prefix


def _format_concept(concept: Concept) -> str:
    return _join_components(concept.value, concept.meaning, concept.scheme)


def _format_time(value: date | None) -> str:
    if isinstance(value, datetime):
        return f"{value:%Y%m%d%H%M%S%z}"
    return f"{value:%Y%m%d}" if value else ""


def _join_components(*components: str) -> str:
    return "^".join(map(_escape_text, components)).rstrip("^")


def _join_fields(name: str, fields: dict[int, str]) -> str:
    values = (fields.get(number, "") for number in range(1, max(fields) + 1))
    return "|".join((name, *values)).rstrip("|")


def _escape_text(text: str) -> str:
    """Escape delimiters and control characters. Other characters stay, because MSH-18 is UTF-8."""
    return _ESCAPED_PATTERN.sub(
        lambda match: f"\\{_ESCAPES.get(match[0]) or f'X{ord(match[0]):02X}'}\\", text
    )
