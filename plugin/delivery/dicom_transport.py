"""Delivery to a PACS, by DIMSE or by DICOMweb."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from io import BytesIO

from pydicom import dcmread

from dicom_listener.client import query_retrieve, store
from dicom_listener.client.storage_commitment import CommitmentClient
from dicom_listener.commitment import CommitmentReport
from dicom_listener.config import PeerConfig
from plugin.delivery.transport import TransportConnection
from plugin.reports.report_data import EncodedObject


class DicomTransport:
    """The Transport for `peer`, which it calls as `calling_ae_title`."""

    def __init__(self, peer: PeerConfig, calling_ae_title: str) -> None:
        self.peer = peer
        self.calling_ae_title = calling_ae_title
        self._commitment_client = CommitmentClient(peer, calling_ae_title)

    def create_connection(self, class_uids: Collection[str]) -> TransportConnection:
        return _DicomConnection(store.StoreClient(self.peer, self.calling_ae_title, class_uids))

    def open_query(self) -> AbstractContextManager[query_retrieve.FindFunction]:
        return query_retrieve.open_query(self.peer, self.calling_ae_title)

    def request_commitment(
        self,
        transaction_uid: str,
        objects: Sequence[EncodedObject],
        record_report: Callable[[CommitmentReport], None],
        is_pending: Callable[[], bool],
    ) -> bool:
        datasets = [
            dcmread(BytesIO(encoded.content), stop_before_pixels=True) for encoded in objects
        ]
        return self._commitment_client.request_commitment(
            transaction_uid, datasets, record_report, is_pending
        )


@dataclass(frozen=True)
class _DicomConnection:
    client: store.StoreClient

    def ensure_connection(self) -> None:
        self.client.ensure_connection()

    def send_object(self, encoded: EncodedObject) -> store.StoreResponse:
        return self.client.send_object(dcmread(BytesIO(encoded.content)))

    def close(self) -> None:
        self.client.close()
