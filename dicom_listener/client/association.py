"""Opening a DIMSE association with a peer, and interpreting its statuses."""

import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from pydicom import Dataset
from pynetdicom import AE, build_context
from pynetdicom.association import Association
from pynetdicom.presentation import PresentationContext
from pynetdicom.sop_class import Verification  # type: ignore[attr-defined]
from pynetdicom.status import STORAGE_SERVICE_CLASS_STATUS, code_to_category

from dicom_listener.config import PeerConfig
from dicom_listener.connection_limiter import MAX_PDU_BYTES, ConnectionLimiter
from dicom_listener.errors import ContextsRejectedError, PeerError
from dicom_listener.sop_classes import UNCOMPRESSED_SYNTAXES

_MAX_DIAGNOSIS_SECONDS = 3


def build_uncompressed_context(class_uid: str) -> PresentationContext:
    """Return a presentation context for `class_uid` with explicit and implicit VR little endian."""
    return build_context(class_uid, list(UNCOMPRESSED_SYNTAXES))


@contextmanager
def open_association(
    peer: PeerConfig,
    calling_ae_title: str,
    contexts: Sequence[PresentationContext],
    *,
    event_handlers: Sequence[Any] = (),
    roles: Sequence[Any] = (),
    max_object_bytes: int = 2**30,
) -> Iterator[Association]:
    """Yield an established association. It is released on exit, or aborted after an exception.

    Verification is always proposed, so the association opens even if the peer accepts none of
    `contexts`. Raises PeerError, with the probable cause, if it cannot be established.
    """
    if not (peer.host and peer.port and peer.ae_title):
        raise PeerError(f"{peer.address} is not a DIMSE peer: set ae_title, host and port")
    ae = AE(calling_ae_title)
    ae.connection_timeout = ae.acse_timeout = ae.dimse_timeout = peer.timeout_seconds
    ae.network_timeout = 2 * peer.timeout_seconds
    limiter = ConnectionLimiter(peer.timeout_seconds, max_object_bytes)
    try:
        association = ae.associate(
            peer.host,
            peer.port,
            [build_uncompressed_context(Verification), *contexts],
            peer.ae_title,
            max_pdu=MAX_PDU_BYTES,
            ext_neg=list(roles),
            tls_args=(peer.tls.create_ssl_context(), peer.host) if peer.tls else None,
            evt_handlers=[*limiter.event_handlers, *event_handlers],
        )
    except OSError as error:
        raise PeerError(f"{peer.address} cannot be reached: {error}") from error
    if not association.is_established and association.rejected_contexts:
        raise ContextsRejectedError(f"{peer.address} accepts none of the proposed SOP classes")
    if not association.is_established:
        raise PeerError(f"{peer.address} {_diagnose_failure(association, peer, calling_ae_title)}")
    try:
        yield association
    except BaseException:
        association.abort()
        raise
    association.release()


def is_class_accepted(association: Association, class_uid: str) -> bool:
    """Return whether the peer accepted a presentation context for the SOP class `class_uid`."""
    return any(context.abstract_syntax == class_uid for context in association.accepted_contexts)


def is_success_status(status: Dataset) -> bool:
    """Return whether the operation was performed, which includes a status of category Warning."""
    return "Status" in status and code_to_category(status.Status) in ("Success", "Warning")


def describe_status(status: Dataset) -> str:
    """Return the status code in hexadecimal with its meaning for storage, or "no response"."""
    if "Status" not in status:
        return "no response"
    category, meaning = STORAGE_SERVICE_CLASS_STATUS.get(
        status.Status, (code_to_category(status.Status), "")
    )
    return f"0x{status.Status:04X} {meaning or category}"


def _diagnose_failure(association: Association, peer: PeerConfig, calling_ae_title: str) -> str:
    """Return why `association` was not established, as text to follow the peer's address."""
    response = association.acceptor.primitive
    if association.is_rejected and response:
        return (
            f"rejected the association ({response.reason_str.lower()}); "
            f"check its AE title, and that it allows the calling AE title {calling_ae_title}"
        )
    # pynetdicom only logs a connection error, so connect again to obtain the exception.
    timeout_seconds = min(peer.timeout_seconds, _MAX_DIAGNOSIS_SECONDS)
    try:
        with socket.create_connection((peer.host, peer.port or 0), timeout_seconds) as connection:
            if peer.tls:
                ssl_context = peer.tls.create_ssl_context()
                ssl_context.wrap_socket(connection, server_hostname=peer.host).close()
    except OSError as error:
        return f"cannot be reached: {error}"
    return (
        "closed the connection or did not respond; check whether it expects TLS or a client "
        "certificate"
    )
