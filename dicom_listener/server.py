"""The DICOM server, which handles C-ECHO, C-STORE and storage commitment reports."""

import socket
import threading
from collections.abc import Collection
from contextlib import suppress
from typing import Any, Protocol, cast

from pydicom import Dataset
from pynetdicom import AE, evt
from pynetdicom.events import Event
from pynetdicom.pdu_primitives import A_ASSOCIATE
from pynetdicom.sop_class import StorageCommitmentPushModel, Verification  # type: ignore[attr-defined]

from dicom_listener.addresses import is_in_networks
from dicom_listener.commitment import CommitmentReport, handle_commitment_report
from dicom_listener.config import DicomServerConfig
from dicom_listener.connection_limiter import MAX_PDU_BYTES, ConnectionLimiter
from dicom_listener.errors import DicomError
from dicom_listener.negotiation import (
    RefusedContext,
    list_refused_contexts,
    select_transfer_syntaxes,
)
from dicom_listener.pynetdicom_patches import PatchedAssociationServer, get_socket
from dicom_listener.sop_classes import SYNTAXES_BY_CLASS, UNCOMPRESSED_SYNTAXES
from dicom_listener.store_handler import NOT_AUTHORISED, Chunks, handle_store_request

# The result, source and reason fields of A-ASSOCIATE-RJ (PS3.8 9.3.4).
_REJECTED_PERMANENT = 1
_SOURCE_SERVICE_USER = 1
_CALLING_AE_TITLE_NOT_RECOGNISED = 3
_CALLED_AE_TITLE_NOT_RECOGNISED = 7


class ServerCallbacks(Protocol):
    """The application's side of the server. Its methods are called from several threads."""

    def store_object(self, chunks: Chunks, calling_ae_title: str, address: str, /) -> None:
        """Store a DICOM file durably, or raise InvalidObjectError to reject it."""

    def record_commitment(self, report: CommitmentReport, /) -> None:
        """Record a peer's storage commitment report."""

    def record_rejected_association(
        self, calling_ae_title: str, address: str, reason: str, /
    ) -> None:
        """Record that an association from the IP address `address` was rejected."""

    def record_refused_contexts(
        self, calling_ae_title: str, address: str, contexts: list[RefusedContext], /
    ) -> None:
        """Record that an association was accepted without the proposed `contexts`."""


class DicomServer:
    """Binds its port on construction, and raises DicomError if that fails.

    Peers in `commitment_ae_titles` may associate to send storage commitment reports. Only those in
    `config.allowed_callers` may store objects.
    """

    def __init__(
        self,
        config: DicomServerConfig,
        callbacks: ServerCallbacks,
        commitment_ae_titles: Collection[str] = (),
    ) -> None:
        self._config = config
        self._callbacks = callbacks
        self._allowed_ae_titles = {*config.allowed_callers, *commitment_ae_titles}
        self._ae = _create_application_entity(config)
        event_handlers: list[Any] = [
            *ConnectionLimiter(config.timeout_seconds, config.max_object_bytes).event_handlers,
            (evt.EVT_REQUESTED, self._authorise_association),
            (evt.EVT_ACCEPTED, self._report_refused_contexts),
            (evt.EVT_C_STORE, self._handle_store_request),
            (evt.EVT_N_EVENT_REPORT, handle_commitment_report, [callbacks.record_commitment]),
        ]
        try:
            self._server = self._ae.make_server(
                (config.host, config.port),
                ssl_context=config.tls.create_ssl_context() if config.tls else None,
                evt_handlers=event_handlers,
                server_class=PatchedAssociationServer,
            )
        except OSError as error:
            raise DicomError(
                f"Cannot listen on {config.host}:{config.port}: {error.strerror}."
            ) from error
        self.port: int = self._server.server_address[1]

    def start(self) -> None:
        """Start accepting associations in a background thread."""
        threading.Thread(target=self._server.serve_forever, name="listener", daemon=True).start()

    def stop(self) -> None:
        """Stop accepting associations, and disconnect the open ones without waiting.

        Acknowledged objects are already stored, and senders retry the others.
        """
        self._server.shutdown()
        for association in self._ae.active_associations:
            if connection := get_socket(association):
                with suppress(OSError):  # closed concurrently
                    connection.shutdown(socket.SHUT_RDWR)

    def _authorise_association(self, event: Event) -> None:
        request = cast(A_ASSOCIATE, event.assoc.requestor.primitive)
        calling_ae_title, address = request.calling_ae_title, event.assoc.requestor.address
        if calling_ae_title not in self._allowed_ae_titles:
            reason_code, reason = _CALLING_AE_TITLE_NOT_RECOGNISED, "not in allowed_callers"
        elif not self._is_address_allowed(calling_ae_title, address):
            reason_code = _CALLING_AE_TITLE_NOT_RECOGNISED
            reason = "address not in caller_addresses"
        elif request.called_ae_title != self._config.ae_title:
            reason_code = _CALLED_AE_TITLE_NOT_RECOGNISED
            reason = f"unknown called AE title {request.called_ae_title}"
        else:
            select_transfer_syntaxes(event.assoc)
            return
        event.assoc.acse.send_reject(_REJECTED_PERMANENT, _SOURCE_SERVICE_USER, reason_code)
        event.assoc.kill()
        self._callbacks.record_rejected_association(calling_ae_title, address, reason)

    def _report_refused_contexts(self, event: Event) -> None:
        if contexts := list_refused_contexts(event.assoc):
            requestor = event.assoc.requestor
            self._callbacks.record_refused_contexts(requestor.ae_title, requestor.address, contexts)

    def _is_address_allowed(self, calling_ae_title: str, address: str) -> bool:
        networks = self._config.caller_addresses.get(calling_ae_title)
        return networks is None or is_in_networks(address, networks)

    def _handle_store_request(self, event: Event) -> Dataset | int:
        calling_ae_title, address = event.assoc.requestor.ae_title, event.assoc.requestor.address
        if calling_ae_title not in self._config.allowed_callers:
            return NOT_AUTHORISED
        return handle_store_request(
            event, lambda chunks: self._callbacks.store_object(chunks, calling_ae_title, address)
        )


def _create_application_entity(config: DicomServerConfig) -> AE:
    ae = AE(config.ae_title)
    ae.maximum_associations = config.max_associations
    ae.maximum_pdu_size = MAX_PDU_BYTES
    ae.acse_timeout = ae.dimse_timeout = ae.network_timeout = config.timeout_seconds
    ae.add_supported_context(Verification, list(UNCOMPRESSED_SYNTAXES))
    ae.add_supported_context(
        StorageCommitmentPushModel, list(UNCOMPRESSED_SYNTAXES), scu_role=True, scp_role=True
    )
    for class_uid, syntaxes in SYNTAXES_BY_CLASS.items():
        ae.add_supported_context(class_uid, list(syntaxes))
    return ae
