"""Encoding a result as a FHIR R4 transaction."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote
from uuid import NAMESPACE_URL, uuid5

from monai_bundle.inference.manifest import PRIVATE_SCHEME
from plugin.core.records import (
    PDF_TYPE,
    REPORT_CONCEPT,
    Concept,
    ObservationType,
    RecordObservation,
    RecordStatus,
)
from plugin.records.message import RecordMessage
from plugin.reports.wording import format_person_name

type JsonObject = dict[str, Any]

IDENTIFIER_SYSTEM = "urn:antrum:result"

_TERMINOLOGY = "http://terminology.hl7.org/CodeSystem"
_CODE_SYSTEMS = {
    "SCT": "http://snomed.info/sct",
    "LN": "http://loinc.org",
    "DCM": "http://dicom.nema.org/resources/ontology/DCM",
    PRIVATE_SCHEME: "urn:antrum:codes",
}
_IN_ERROR = "entered-in-error"


def build_transaction(message: RecordMessage, identifier_systems: Mapping[str, str]) -> JsonObject:
    """Return a Bundle of conditional updates, so that repeating it creates nothing."""
    envelope, content = message.envelope, message.content
    exam_time = message.exam_time
    shared = {
        "status": _IN_ERROR if envelope.status is RecordStatus.WITHDRAWN else envelope.status.value,
        "subject": _build_subject(message, identifier_systems),
        "effectiveDateTime": exam_time and exam_time.isoformat(),
        "issued": content.created_at.isoformat(timespec="seconds"),
    }
    observations = [
        _build_observation(message, each.type, shared | _build_value(each))
        for each in content.observations
    ]
    retracted = [
        _build_observation(message, each, shared | {"status": _IN_ERROR})
        for each in envelope.retracted_types
        if each != PDF_TYPE
    ]
    report = shared | _build_report(message)
    report["result"] = [{"reference": entry["fullUrl"]} for entry in observations]
    report_entry = _build_entry("DiagnosticReport", envelope.report_id, report)
    return {
        "resourceType": "Bundle",
        "type": "transaction",
        "entry": [*observations, *retracted, report_entry],
    }


def _build_report(message: RecordMessage) -> JsonObject:
    content = message.content
    study = {"system": "urn:dicom:uid", "value": f"urn:oid:{message.envelope.study_uid}"}
    report: JsonObject = {
        "code": _build_concept(REPORT_CONCEPT),
        "imagingStudy": [{"type": "ImagingStudy", "identifier": study}],
        "conclusion": "\n".join(content.text_lines),
        "conclusionCode": content.conclusion and [_build_concept(content.conclusion)],
    }
    if accession_number := message.attributes["AccessionNumber"]:
        identifier = {"type": _build_term("v2-0203", "ACSN"), "value": accession_number}
        report["basedOn"] = [{"type": "ServiceRequest", "identifier": identifier}]
    if content.signer_name:
        report["resultsInterpreter"] = [{"display": format_person_name(content.signer_name)}]
    if content.pdf_base64:
        report["presentedForm"] = [{"contentType": "application/pdf", "data": content.pdf_base64}]
    return report


def _build_observation(
    message: RecordMessage, observation_type: ObservationType, elements: JsonObject
) -> JsonObject:
    warning = message.content.warning
    resource = elements | {
        "category": [_build_term("observation-category", "imaging")],
        "code": _build_concept(observation_type.concept),
        "bodySite": observation_type.site and _build_concept(observation_type.site),
        "note": warning and [{"text": warning}],
    }
    identifier = f"{message.envelope.report_id}-{observation_type.key}"
    return _build_entry("Observation", identifier, resource)


def _build_value(observation: RecordObservation) -> JsonObject:
    if not observation.is_assessable:
        reason = _build_term("data-absent-reason", "unknown")
        text = "Not assessable. This is not a negative result."
        return {"dataAbsentReason": reason | {"text": text}}
    if isinstance(observation.value, str):
        return {"valueString": observation.value}
    return {"valueCodeableConcept": _build_concept(observation.value)}


def _build_subject(message: RecordMessage, identifier_systems: Mapping[str, str]) -> JsonObject:
    """Return a logical reference: Antrum never creates or changes a Patient."""
    authority = message.envelope.assigning_authority
    identifier = {
        "system": identifier_systems.get(authority) or _derive_system(authority),
        "value": message.attributes["PatientID"],
        "assigner": {"display": authority},
    }
    name = format_person_name(message.attributes["PatientName"])
    return _omit_empty({"type": "Patient", "identifier": identifier, "display": name})


def _derive_system(authority: str) -> str:
    """Return a URI that is unique to `authority`, so that no other authority's ID can match."""
    if re.fullmatch(r"(https?|urn):\S+", authority):
        return authority
    if re.fullmatch(r"[0-2](\.(0|[1-9][0-9]*))+", authority):
        return f"urn:oid:{authority}"
    return f"urn:antrum:issuer:{quote(authority, safe='')}"


def _build_entry(resource_type: str, identifier: str, elements: JsonObject) -> JsonObject:
    url = f"{resource_type}?identifier={IDENTIFIER_SYSTEM}%7C{identifier}"
    return {
        "fullUrl": uuid5(NAMESPACE_URL, url).urn,
        "resource": {
            "resourceType": resource_type,
            "identifier": [{"system": IDENTIFIER_SYSTEM, "value": identifier}],
            **_omit_empty(elements),
        },
        "request": {"method": "PUT", "url": url},
    }


def _build_concept(concept: Concept) -> JsonObject:
    """The meaning is `text`, because a server rejects a `display` that is not the code's own."""
    system = _CODE_SYSTEMS.get(concept.scheme, f"urn:antrum:scheme:{quote(concept.scheme)}")
    return {"coding": [{"system": system, "code": concept.value}], "text": concept.meaning}


def _build_term(code_system: str, code: str) -> JsonObject:
    return {"coding": [{"system": f"{_TERMINOLOGY}/{code_system}", "code": code}]}


def _omit_empty(elements: JsonObject) -> JsonObject:
    """FHIR's JSON allows no null, empty string or empty array."""
    return {name: value for name, value in elements.items() if value}
