"""Reading the changes of patient identity from an ADT message."""

import hashlib
import json
import re
from contextlib import suppress
from datetime import datetime, timedelta

from plugin.adt.message import ErrorCondition, MessageError, Segment
from plugin.core.identity import PatientStudyAttributes, has_real_id
from plugin.core.interface_settings import AdtConfig
from plugin.core.text import normalise_date
from plugin.database.tables import get_utc_now
from plugin.pipeline.patient_updates import PatientChange

_UPDATE_TRIGGERS = ("A08", "A31")
_ID_TRIGGERS = ("A40", "A47")
_UNSUPPORTED_ID_TRIGGERS = ("A18", "A30", "A34", "A36", "A39", "A43", "A46")
"""They change a patient ID too, so they must not be acknowledged and ignored."""

_NULL = '""'
"""HL7's explicit null, which deletes a value. An empty field leaves it unchanged."""
_SEXES = {"M": "M", "F": "F", "O": "O", "A": "O", "N": "O", _NULL: ""}
_MAX_PATIENTS = 100
_MAX_REPETITIONS = 100
_MAX_ID_LENGTH = 64
_MAX_NAME_LENGTH = 256
_MAX_CLOCK_LEAD = timedelta(hours=24)
_TIME_PATTERN = re.compile(r"(\d{8}(?:\d\d){0,3})(?:\.(\d{1,6}))?([+-]\d{4})?", re.ASCII)


def read_changes(
    header: Segment, segments: list[Segment], config: AdtConfig
) -> list[PatientChange]:
    """Return the changes to patients of the configured authority. Raises MessageError."""
    event = next((segment for segment in segments if segment.name == "EVN"), None)
    trigger = header.get_value(9, 2) or (event.get_value(1) if event else "")
    _validate_header(header, trigger, config)
    if trigger not in (*_UPDATE_TRIGGERS, *_ID_TRIGGERS):
        return []
    recorded_time = event.get_value(2) if event else ""
    event_at = _parse_event_time(recorded_time, header.get_value(7))
    changes = []
    for patient, merge in _pair_segments(segments, needs_merge=trigger in _ID_TRIGGERS):
        patient_id = _select_identifier(patient, 3, config)
        prior_id = _select_identifier(merge, 1, config) if merge else patient_id
        if prior_id is None:
            continue
        details = _read_details(patient)
        if patient_id != prior_id:
            if patient_id is None or not has_real_id({"PatientID": patient_id}):
                raise MessageError(
                    ErrorCondition.REQUIRED_FIELD,
                    "PID-3 has no real ID from the assigning authority of MRG-1",
                )
            details["PatientID"] = patient_id
        # Without MSH-7, which a sender may set again when it repeats a message.
        key = [*map(header.get_field, (3, 4, 10)), recorded_time, prior_id, details]
        digest = hashlib.sha256(json.dumps(key).encode()).hexdigest()
        changes.append(PatientChange(prior_id, details, event_at, digest))
    return changes


def _validate_header(header: Segment, trigger: str, config: AdtConfig) -> None:
    if header.get_value(9) != "ADT":
        raise MessageError(ErrorCondition.MESSAGE_TYPE, "MSH-9 is not ADT")
    if not re.fullmatch(r"[A-Z]\w\w", trigger):
        raise MessageError(ErrorCondition.EVENT_CODE, "MSH-9 has no trigger event")
    if trigger in _UNSUPPORTED_ID_TRIGGERS:
        raise MessageError(
            ErrorCondition.EVENT_CODE, f"{trigger} is not supported; send A40 or A47"
        )
    if not header.get_field(10):
        raise MessageError(ErrorCondition.REQUIRED_FIELD, "MSH-10 has no message control ID")
    if header.get_value(11) != config.processing_id:
        raise MessageError(ErrorCondition.PROCESSING_ID, f"MSH-11 is not {config.processing_id}")
    if not header.get_value(12).startswith("2."):
        raise MessageError(ErrorCondition.VERSION, "MSH-12 is not a version 2.x")


def _parse_event_time(recorded_time: str, message_time: str) -> datetime:
    """Return EVN-2, or else MSH-7. The default offset is that of MSH-7, then the local one."""
    field_name = "EVN-2" if recorded_time else "MSH-7"
    if match := _TIME_PATTERN.fullmatch(recorded_time or message_time):
        message_match = _TIME_PATTERN.fullmatch(message_time)
        offset = match[3] or (message_match and message_match[3]) or ""
        digits = match[1].ljust(14, "0")
        with suppress(ValueError, OverflowError):
            text = f"{digits[:8]}T{digits[8:]}.{match[2] or 0}{offset}"
            timestamp = datetime.fromisoformat(text).astimezone()
            if timestamp > get_utc_now() + _MAX_CLOCK_LEAD:  # it would outdate all later messages
                raise MessageError(
                    ErrorCondition.DATA_TYPE, f"{field_name} is more than 24 hours in the future"
                )
            return timestamp
    raise MessageError(
        ErrorCondition.DATA_TYPE, f"{field_name} is not a time in the form YYYYMMDD[HHMM[SS]]"
    )


def _pair_segments(
    segments: list[Segment], *, needs_merge: bool
) -> list[tuple[Segment, Segment | None]]:
    """Return each PID segment with its MRG segment, or with None unless `needs_merge`."""
    expected_names = ["PID", "MRG"] if needs_merge else ["PID"]
    relevant = [segment for segment in segments if segment.name in expected_names]
    patients = [segment for segment in relevant if segment.name == "PID"]
    if not 1 <= len(patients) <= _MAX_PATIENTS:
        raise MessageError(
            ErrorCondition.SEGMENT_SEQUENCE,
            f"the message has {len(patients)} PID segments, and needs 1 to {_MAX_PATIENTS}",
        )
    if [segment.name for segment in relevant] != expected_names * len(patients):
        raise MessageError(
            ErrorCondition.SEGMENT_SEQUENCE, "each PID segment must be followed by one MRG segment"
        )
    if needs_merge:
        return list(zip(patients, relevant[1::2], strict=True))
    return [(patient, None) for patient in patients]


def _list_repetitions(segment: Segment, field_number: int) -> list[str]:
    repetitions = segment.list_repetitions(field_number)
    if len(repetitions) > _MAX_REPETITIONS:
        raise MessageError(
            ErrorCondition.DATA_TYPE,
            f"{segment.name}-{field_number} has more than {_MAX_REPETITIONS} repetitions",
        )
    return repetitions


def _select_identifier(segment: Segment, field_number: int, config: AdtConfig) -> str | None:
    """Return the ID that the configured authority has assigned, or None if the CX list has none."""
    field_name, get_component = f"{segment.name}-{field_number}", segment.get_component
    repetitions = [
        repetition
        for repetition in _list_repetitions(segment, field_number)
        if get_component(repetition, 1) not in ("", _NULL)
    ]
    if not repetitions:
        raise MessageError(ErrorCondition.REQUIRED_FIELD, f"{field_name} has no patient ID")
    identifiers = set()
    for repetition in repetitions:
        authorities = {get_component(repetition, 4, part) for part in (1, 2)} - {""} or {""}
        is_patient_id = get_component(repetition, 5) in config.identifier_types
        if config.assigning_authority in authorities and is_patient_id:
            identifiers.add(get_component(repetition, 1))
    if len(identifiers) > 1:
        raise MessageError(
            ErrorCondition.DATA_TYPE,
            f"{field_name} has {len(identifiers)} IDs from one assigning authority",
        )
    for identifier in identifiers:
        _validate_text(identifier, field_name, _MAX_ID_LENGTH)
    return next(iter(identifiers), None)


def _read_details(patient: Segment) -> PatientStudyAttributes:
    details = {}
    if (name := _read_name(patient)) is not None:
        details["PatientName"] = name
    birth_time = patient.get_value(7)
    if birth_time == _NULL:
        details["PatientBirthDate"] = ""
    elif birth_date := normalise_date(birth_time[:8]):
        details["PatientBirthDate"] = birth_date
    elif not re.fullmatch(r"(\d{4}(\d\d)?)?|\d{4}(\d\d)?00(00)?", birth_time):  # a partial date
        raise MessageError(ErrorCondition.DATA_TYPE, "PID-7 is not a date in the form YYYYMMDD")
    if (sex := _SEXES.get(patient.get_value(8).upper())) is not None:
        details["PatientSex"] = sex
    return details


def _read_name(patient: Segment) -> str | None:
    """Return the legal name of PID-5, or else the first, as a DICOM PN. None if there is none."""
    if patient.get_field(5) == _NULL:
        return ""
    get_component, repetitions = patient.get_component, _list_repetitions(patient, 5)
    name_types = [get_component(repetition, 7) for repetition in repetitions]
    selected_type = "L" if "L" in name_types else "".join(name_types[:1])
    groups: dict[str, str] = {}
    for repetition, name_type in zip(repetitions, name_types, strict=True):
        if name_type == selected_type:
            # XPN ends with suffix^prefix, and PN with prefix^suffix.
            parts = (get_component(repetition, number) for number in (1, 2, 3, 5, 4))
            group = "^".join("" if p == _NULL else re.sub(r"[\^=\\]", " ", p) for p in parts)
            groups.setdefault(get_component(repetition, 8) or "A", group.rstrip("^"))
    # Alphabetic, ideographic and phonetic.
    name = "=".join(groups.get(representation, "") for representation in "AIP").rstrip("=")
    _validate_text(name, "PID-5", _MAX_NAME_LENGTH)
    return name or None


def _validate_text(text: str, field_name: str, max_length: int) -> None:
    if len(text) > max_length or re.search(r"[\x00-\x1f\x7f-\x9f\\]", text):
        raise MessageError(
            ErrorCondition.DATA_TYPE,
            f"{field_name} has a control character, a backslash or over {max_length} characters",
        )
