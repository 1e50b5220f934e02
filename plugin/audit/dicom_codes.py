"""The DICOM audit event (PS3.15 A.5.3) that stands for each event type."""

from dataclasses import dataclass

from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from monai_bundle.inference.manifest import PRIVATE_SCHEME
from plugin.core.events import EventType
from plugin.core.result_types import RECORD_WITHDRAWAL, RecordType


@dataclass(frozen=True)
class AuditCodes:
    """The EventID, the EventActionCode and the standard EventTypeCode, if there is one."""

    event_id: Code
    action: str
    type_code: Code | None = None


_DCM = codes.DCM
_TYPES_BY_CODES = (
    (AuditCodes(_DCM.ApplicationActivity, "E", _DCM.ApplicationStart), [EventType.SERVICE_STARTED]),
    (AuditCodes(_DCM.AuditLogUsed, "R"), [EventType.HISTORY_READ]),
    (AuditCodes(_DCM.DICOMInstancesAccessed, "R"), [EventType.STUDY_VIEWED]),
    (
        AuditCodes(_DCM.DICOMInstancesAccessed, "C"),
        [EventType.STUDY_REPORTED, EventType.REPORT_COMPLETED, EventType.STUDY_SIGNED],
    ),
    (
        AuditCodes(_DCM.DICOMInstancesAccessed, "D"),
        [EventType.IMAGES_REMOVED, EventType.IMAGE_DISCARDED, EventType.IMAGE_REJECTED],
    ),
    (AuditCodes(_DCM.DICOMInstancesTransferred, "C"), [EventType.IMAGE_RECEIVED]),
    (
        AuditCodes(_DCM.DICOMInstancesTransferred, "R"),
        [
            EventType.IMAGE_REPEATED,
            EventType.OBJECT_STORED,
            EventType.OBJECT_DELIVERED,
            EventType.DELIVERY_FAILED,
        ],
    ),
    (AuditCodes(_DCM.Export, "R"), [EventType.DATA_SET_EXPORTED, EventType.BACKUP_STARTED]),
    (AuditCodes(_DCM.Import, "C"), [EventType.PATHOLOGY_IMPORTED, EventType.BACKUP_RESTORED]),
    (
        AuditCodes(_DCM.PatientRecord, "U"),
        [EventType.IDENTITY_CORRECTED, EventType.PATIENT_UPDATE_RECEIVED, EventType.HOLD_RESOLVED],
    ),
    (AuditCodes(_DCM.PatientRecord, "D"), [EventType.PATIENT_ERASED]),
    (AuditCodes(_DCM.Query, "E"), [EventType.STUDIES_LISTED, EventType.BACKFILL_STARTED]),
    (AuditCodes(_DCM.SecurityAlert, "E", _DCM.NodeAuthentication), [EventType.CALLER_REFUSED]),
    (
        AuditCodes(_DCM.SecurityAlert, "E", _DCM.UserSecurityAttributesChanged),
        [
            EventType.USER_ADDED,
            EventType.USER_CHANGED,
            EventType.USER_DISABLED,
            EventType.USER_ENABLED,
            EventType.PASSWORD_SET,
        ],
    ),
    (
        AuditCodes(_DCM.SecurityAlert, "E", _DCM.SecurityConfiguration),
        [EventType.TOKEN_CREATED, EventType.TOKEN_REVOKED],
    ),
    (
        AuditCodes(_DCM.SecurityAlert, "E", _DCM.SoftwareConfiguration),
        [EventType.MODEL_ADDED, EventType.MODEL_ACTIVATED, EventType.MODEL_ROLLED_BACK],
    ),
    (
        AuditCodes(_DCM.UserAuthentication, "E", _DCM.Login),
        [EventType.LOGGED_IN, EventType.LOGIN_FAILED],
    ),
    (AuditCodes(_DCM.UserAuthentication, "E", _DCM.Logout), [EventType.LOGGED_OUT]),
)
_CODES_BY_TYPE: dict[str, AuditCodes] = {
    event_type: audit_codes for audit_codes, types in _TYPES_BY_CODES for event_type in types
}


def get_audit_codes(event_type: str, object_type: object, *, has_study: bool) -> AuditCodes:
    """Return the codes of `event_type`. A type with no mapping is forwarded too.

    `object_type` is that of the delivered object, if the event has one.
    """
    default = (
        AuditCodes(_DCM.ProcedureRecord, "U")
        if has_study
        else AuditCodes(get_local_code(event_type), "E")
    )
    audit_codes = _CODES_BY_TYPE.get(event_type, default)
    is_record = object_type in (*RecordType, RECORD_WITHDRAWAL)
    if is_record and audit_codes.event_id == _DCM.DICOMInstancesTransferred:
        return AuditCodes(_DCM.Export, "R")  # an HL7 or FHIR message is no DICOM instance
    return audit_codes


def get_local_code(event_type: str) -> Code:
    """Return `event_type` as a code of Antrum's private scheme."""
    return Code(event_type, PRIVATE_SCHEME, event_type.replace("_", " "))
