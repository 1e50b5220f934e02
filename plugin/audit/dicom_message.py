"""Encoding an audit event as DICOM audit messages (PS3.15 A.5.1)."""

import re
from base64 import b64encode
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring

from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from plugin.audit.dicom_codes import AuditCodes, get_audit_codes, get_local_code
from plugin.core.events import SERVICE, EventType

_MAX_STUDIES_PER_MESSAGE = 6  # so that a message stays under rsyslog's default limit of 8 kB
_MAX_TEXT_LENGTH = 256
_INVALID_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
_FORWARDED_DETAILS = ("instance_uid", "destination", "what", "hold", "task", "name", "role")
"""Nothing else is forwarded, because other details may be findings, names or comments."""

_PATIENT_NUMBER = Code("2", "RFC-3881", "Patient Number")
_SEARCH_CRITERIA = Code("10", "RFC-3881", "Search Criteria")
_URI = Code("12", "RFC-3881", "URI")
_PERSON, _SYSTEM_OBJECT = "1", "2"
_PATIENT_ROLE, _REPORT_ROLE, _SECURITY_RESOURCE_ROLE = "1", "3", "13"


@dataclass(frozen=True)
class StudyReference:
    """A study that an event concerns. Any value may be empty."""

    uid: str
    patient_id: str
    issuer: str = ""


@dataclass(frozen=True)
class ForwardedEvent:
    """An event of the audit log, with the studies that it concerns."""

    id: int
    at: str
    event_type: str
    actor: str
    hash: str
    details: dict[str, Any]
    studies: Sequence[StudyReference]


def build_messages(event: ForwardedEvent, source_id: str) -> Iterator[bytes]:
    """Yield the event as ASCII XML: one message, or several if it lists many studies."""
    audit_codes = get_audit_codes(
        event.event_type, event.details.get("object"), has_study=bool(event.studies)
    )
    for studies in [*batched(event.studies, _MAX_STUDIES_PER_MESSAGE, strict=False)] or [()]:
        root = Element("AuditMessage")
        _add_identification(root, event, audit_codes)
        _add_participants(root, event, audit_codes, source_id)
        source = _add_element(root, "AuditSourceIdentification", AuditSourceID=source_id)
        SubElement(source, "AuditSourceTypeCode", {"csd-code": "4"})  # an application server
        _add_studies(root, studies)
        _add_log_entry(root, event, audit_codes)
        yield b'<?xml version="1.0" encoding="UTF-8"?>' + tostring(root, "us-ascii")


def _add_identification(root: Element, event: ForwardedEvent, audit_codes: AuditCodes) -> None:
    is_failure = event.event_type.endswith(("_failed", "_refused"))
    identification = _add_element(
        root,
        "EventIdentification",
        EventActionCode=audit_codes.action,
        EventDateTime=event.at,
        EventOutcomeIndicator="4" if is_failure else "0",
    )
    _add_code(identification, "EventID", audit_codes.event_id)
    if audit_codes.type_code is not None:
        _add_code(identification, "EventTypeCode", audit_codes.type_code)
    _add_code(identification, "EventTypeCode", get_local_code(event.event_type))
    if is_failure and (reason := event.details.get("reason")):
        SubElement(identification, "EventOutcomeDescription").text = _sanitise_text(reason)


def _add_participants(
    root: Element, event: ForwardedEvent, audit_codes: AuditCodes, source_id: str
) -> None:
    """Add the requestor, then Antrum unless it is the requestor, then any destination."""
    address, destination = event.details.get("address"), event.details.get("destination")
    is_service = event.actor == SERVICE.name and not address
    actor = event.actor
    if event.event_type == EventType.LOGIN_FAILED:  # the actor is the service, not who tried
        actor = event.details.get("name") or "unknown"
    requestor = application = _add_participant(root, source_id if is_service else actor, "true")
    if address:
        requestor.set("NetworkAccessPointID", _sanitise_text(address))
        requestor.set("NetworkAccessPointTypeCode", "2")  # an IP address
    if not is_service:
        application = _add_participant(root, source_id, "false")
    event_id = audit_codes.event_id
    if event_id == codes.DCM.ApplicationActivity:
        _add_code(application, "RoleIDCode", codes.DCM.Application)
    elif event_id == codes.DCM.Export and not destination:
        _add_code(application, "RoleIDCode", codes.DCM.SourceRoleID)
    elif event_id == codes.DCM.Import:
        _add_code(application, "RoleIDCode", codes.DCM.DestinationRoleID)
    elif event_id in (codes.DCM.DICOMInstancesTransferred, codes.DCM.Query, codes.DCM.Export):
        recipient = _add_participant(root, destination, "false") if destination else application
        _add_code(requestor, "RoleIDCode", codes.DCM.SourceRoleID)
        _add_code(recipient, "RoleIDCode", codes.DCM.DestinationRoleID)


def _add_participant(root: Element, user_id: str, is_requestor: str) -> Element:
    return _add_element(root, "ActiveParticipant", UserID=user_id, UserIsRequestor=is_requestor)


def _add_studies(root: Element, studies: Sequence[StudyReference]) -> None:
    """The schema requires a name for each object. It repeats the ID, so no name is disclosed."""
    for uid in dict.fromkeys(study.uid for study in studies if study.uid):
        _add_object(root, uid, codes.DCM.StudyInstanceUID, _SYSTEM_OBJECT, _REPORT_ROLE)
    for patient in dict.fromkeys(_format_patient_id(s) for s in studies if s.patient_id):
        _add_object(root, patient, _PATIENT_NUMBER, _PERSON, _PATIENT_ROLE)


def _format_patient_id(study: StudyReference) -> str:
    """Return the ID as an HL7 CX, as IHE specifies."""
    escapes = str.maketrans({"|": "\\F\\", "^": "\\S\\", "~": "\\R\\", "\\": "\\E\\", "&": "\\T\\"})
    patient_id, issuer = study.patient_id.translate(escapes), study.issuer.translate(escapes)
    return f"{patient_id}^^^{issuer}" if issuer else patient_id


def _add_log_entry(root: Element, event: ForwardedEvent, audit_codes: AuditCodes) -> None:
    """Add the event's number and hash, by which a repository can detect a gap or a repeat."""
    uri = f"urn:antrum:event:{event.id}"
    if audit_codes.event_id == codes.DCM.Query:  # the search text itself is not recorded
        entry = _add_object(root, uri, _SEARCH_CRITERIA, _SYSTEM_OBJECT, _REPORT_ROLE)
        entry[-1].tag, entry[-1].text = "ParticipantObjectQuery", _encode_value(event.event_type)
    else:
        entry = _add_object(root, uri, _URI, _SYSTEM_OBJECT, _SECURITY_RESOURCE_ROLE)
    details = {key: event.details[key] for key in _FORWARDED_DETAILS if event.details.get(key)}
    for key, value in ({"hash": event.hash} | details).items():
        SubElement(entry, "ParticipantObjectDetail", type=key, value=_encode_value(value))


def _add_object(root: Element, object_id: str, id_type: Code, type_code: str, role: str) -> Element:
    element = _add_element(
        root,
        "ParticipantObjectIdentification",
        ParticipantObjectID=object_id,
        ParticipantObjectTypeCode=type_code,
        ParticipantObjectTypeCodeRole=role,
    )
    _add_code(element, "ParticipantObjectIDTypeCode", id_type)
    SubElement(element, "ParticipantObjectName").text = _sanitise_text(object_id)
    return element


def _add_code(parent: Element, tag: str, code: Code) -> None:
    attributes = {"codeSystemName": code.scheme_designator, "originalText": code.meaning}
    SubElement(parent, tag, {"csd-code": code.value, **attributes})


def _add_element(parent: Element, tag: str, **attributes: str) -> Element:
    return SubElement(parent, tag, {key: _sanitise_text(text) for key, text in attributes.items()})


def _encode_value(value: object) -> str:
    return b64encode(_sanitise_text(value).encode()).decode()


def _sanitise_text(value: object) -> str:
    """Return `value` as bounded text on one line, without the characters that XML forbids."""
    return _INVALID_CHARACTERS.sub("\ufffd", str(value)[:_MAX_TEXT_LENGTH])
