"""Delivery to a patient record system, by HL7 v2 or by FHIR."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from pydantic import TypeAdapter

from dicom_listener.client.query_retrieve import FindFunction
from dicom_listener.client.store import StoreResponse
from dicom_listener.commitment import CommitmentReport
from dicom_listener.errors import QueryRefusedError
from plugin.core.settings import DestinationConfig
from plugin.delivery.transport import TransportConnection
from plugin.records.fhir_client import FhirClient
from plugin.records.message import RecordMessage
from plugin.records.mllp_client import MllpClient
from plugin.reports.report_data import EncodedObject

MESSAGE_ADAPTER = TypeAdapter(RecordMessage)


@dataclass(frozen=True)
class RecordTransport:
    """The Transport for objects whose content is a RecordMessage in JSON."""

    destination: DestinationConfig

    def create_connection(self, class_uids: Collection[str]) -> TransportConnection:
        client_class = MllpClient if self.destination.protocol == "hl7" else FhirClient
        return _RecordConnection(client_class(self.destination))

    def open_query(self) -> AbstractContextManager[FindFunction]:
        raise QueryRefusedError("a patient record system lists no studies")

    def request_commitment(
        self,
        transaction_uid: str,
        objects: Sequence[EncodedObject],
        record_report: Callable[[CommitmentReport], None],
        is_pending: Callable[[], bool],
    ) -> bool:
        return False


@dataclass(frozen=True)
class _RecordConnection:
    client: MllpClient | FhirClient

    def ensure_connection(self) -> None:
        self.client.ensure_connection()

    def send_object(self, encoded: EncodedObject) -> StoreResponse:
        return self.client.send_message(MESSAGE_ADAPTER.validate_json(encoded.content))

    def close(self) -> None:
        self.client.close()
