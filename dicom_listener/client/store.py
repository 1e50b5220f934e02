"""Sending objects to a peer by C-STORE or STOW-RS."""

from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass

from pydicom import Dataset
from pynetdicom.association import Association

from dicom_listener.client.association import (
    build_uncompressed_context,
    describe_status,
    is_class_accepted,
    is_success_status,
    open_association,
)
from dicom_listener.client.dicomweb import DUPLICATE_INSTANCE, DicomWebClient
from dicom_listener.config import PeerConfig
from dicom_listener.errors import PeerError


@dataclass(frozen=True)
class StoreResponse:
    """The outcome of sending one object."""

    stored: bool
    description: str
    conclusive: bool = True
    """False if the peer returned no status for the object, and so may or may not have stored it."""


class StoreClient:
    """Sends objects of the SOP classes `class_uids` one at a time, reusing its association."""

    def __init__(
        self, peer: PeerConfig, calling_ae_title: str, class_uids: Collection[str]
    ) -> None:
        self._peer = peer
        self._calling_ae_title = calling_ae_title
        self._contexts = [build_uncompressed_context(class_uid) for class_uid in class_uids]
        self._web_client = DicomWebClient(peer) if peer.url else None
        self._association: Association | None = None
        self._exit_stack = ExitStack()

    def ensure_connection(self) -> None:
        """Open an association if one is needed, or raise PeerError. Call before `send_object`."""
        if self._web_client:
            self._web_client.ensure_token()
        elif not (self._association and self._association.is_established):
            self.close()
            self._association = self._exit_stack.enter_context(
                open_association(self._peer, self._calling_ae_title, self._contexts)
            )

    def send_object(self, dataset: Dataset) -> StoreResponse:
        """Return the peer's response. A failure affects only this object, and is not raised."""
        try:
            if self._web_client:
                return StoreResponse(*self._web_client.store_instance(dataset))
            return self._send_c_store(dataset)
        except PeerError as error:
            return StoreResponse(False, str(error), conclusive=False)

    def close(self) -> None:
        """Release the association, if one is open."""
        self._exit_stack.close()

    def _send_c_store(self, dataset: Dataset) -> StoreResponse:
        assert self._association
        if not is_class_accepted(self._association, dataset.SOPClassUID):
            return StoreResponse(False, f"it does not accept {dataset.SOPClassUID.name}")
        try:
            status = self._association.send_c_store(dataset)
        except RuntimeError as error:
            raise PeerError(f"{self._peer.address} closed the association") from error
        if status.get("Status") == DUPLICATE_INSTANCE:
            return StoreResponse(True, f"0x{DUPLICATE_INSTANCE:04X} already stored")
        has_status = "Status" in status
        if not has_status:
            self._association.abort()  # otherwise `is_established` can stay True briefly
        return StoreResponse(is_success_status(status), describe_status(status), has_status)


def find_rejected_classes(
    peer: PeerConfig, calling_ae_title: str, class_uids: Collection[str]
) -> set[str]:
    """Connect without storing anything, and return those of `class_uids` that the peer rejects.

    The set is empty for DICOMweb, which has no negotiation. Raises PeerError if connecting fails.
    """
    if peer.url:
        DicomWebClient(peer).check_connection()
        return set()
    contexts = [build_uncompressed_context(class_uid) for class_uid in class_uids]
    with open_association(peer, calling_ae_title, contexts) as association:
        return {uid for uid in class_uids if not is_class_accepted(association, uid)}
