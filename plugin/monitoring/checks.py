"""The checks that `antrum check` and the console's setup checklist share."""

from collections.abc import Iterator
from contextlib import closing
from typing import Literal

from pydicom import uid
from pynetdicom.sop_class import StorageCommitmentPushModel  # type: ignore[attr-defined]

from dicom_listener.client.peer_session import PeerSession
from dicom_listener.client.store import find_rejected_classes
from dicom_listener.errors import DicomError
from monai_bundle.core.errors import ModelError
from plugin.core.addresses import is_loopback
from plugin.core.errors import ApplicationError
from plugin.core.settings import DestinationConfig, Settings
from plugin.records.fhir_client import FhirClient
from plugin.records.sockets import open_socket

Level = Literal["ok", "note", "fix"]
CheckMessages = Iterator[tuple[Level, str]]


def catch_check_errors(messages: CheckMessages) -> CheckMessages:
    """Yield `messages`. An expected error ends them with a message of the level `fix`."""
    try:
        yield from messages
    except (ApplicationError, DicomError, ModelError, OSError) as error:
        yield "fix", str(error)


def check_listener_settings(settings: Settings) -> CheckMessages:
    """Yield a note for each setting that can prevent a PACS from sending."""
    if not settings.listener.allowed_callers:
        yield "note", "allowed_callers is empty, so every DICOM caller is refused"
    if is_loopback(settings.listener.host):
        yield "note", 'only this machine can send; for a PACS elsewhere, set host = "0.0.0.0"'


def check_web_settings(settings: Settings) -> CheckMessages:
    """Yield a note if the web server is reachable from the network without TLS."""
    if not settings.web.tls and not is_loopback(settings.web.host):
        yield "note", "passwords, tokens and images cross the network unencrypted; set [web.tls]"


def check_destination(settings: Settings, destination: DestinationConfig) -> CheckMessages:
    """Connect to `destination` without storing anything, and yield what it refuses."""
    if destination.oauth:
        token_url = destination.oauth.token_url
        if token_url.scheme == "http" and not is_loopback((token_url.host or "").strip("[]")):
            yield "note", "client_secret crosses the network unencrypted; use an https token_url"
        PeerSession(destination, "*/*").ensure_token()
        yield "ok", f"{token_url} issues an access token"
    if destination.is_record:
        yield from _check_record_system(destination)
    else:
        yield from _check_archive(settings, destination)


def _check_record_system(destination: DestinationConfig) -> CheckMessages:
    if url := destination.url:
        with closing(FhirClient(destination)) as client:
            client.check_access()
        yield "ok", f"{url} answers a search for DiagnosticReport"
        host, has_tls = (url.host or "").strip("[]"), url.scheme == "https"
    else:
        open_socket(destination).close()
        yield "ok", f"{destination.address} accepts a connection; no HL7 message was sent"
        host, has_tls = destination.host or "", bool(destination.tls)
    if not has_tls and not is_loopback(host):
        remedy = "use an https url" if url else "set tls"
        yield "note", f"results cross the network unencrypted; {remedy}"
    if not destination.assigning_authority:
        yield "note", "without assigning_authority, only studies with Issuer of Patient ID are sent"


def _check_archive(settings: Settings, destination: DestinationConfig) -> CheckMessages:
    remedies: dict[str, str] = {
        result_type.sop_class_uid: f"set {result_type} = false under [results]"
        for result_type in settings.results.enabled_types
    }
    if destination.rejection_notes:
        remedies[uid.KeyObjectSelectionDocumentStorage] = "remove rejection_notes"
    if destination.storage_commitment:
        remedies[StorageCommitmentPushModel] = "remove storage_commitment"
    rejected_classes = find_rejected_classes(destination, settings.listener.ae_title, remedies)
    yield "ok", f"{destination.address} answers"
    for class_uid in sorted(rejected_classes):
        yield (
            "fix",
            f"it refuses {uid.UID(class_uid).name}; enable that there, or {remedies[class_uid]}",
        )
