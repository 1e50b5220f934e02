"""The interface between the outbox and a network protocol."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from dicom_listener.client.query_retrieve import FindFunction
from dicom_listener.client.store import StoreResponse
from dicom_listener.commitment import CommitmentReport
from plugin.reports.report_data import EncodedObject


class TransportConnection(Protocol):
    """Sends the objects of one batch."""

    def ensure_connection(self) -> None:
        """Connect if needed, or raise PeerError. It is called before each object is checked."""

    def send_object(self, encoded: EncodedObject) -> StoreResponse:
        """Return the destination's response. A failure of this object alone is not raised."""

    def close(self) -> None:
        """Release the connection, if one is open."""


class Transport(Protocol):
    """One destination, as the outbox sees it. Methods raise PeerError if it is unreachable."""

    def create_connection(self, class_uids: Collection[str]) -> TransportConnection:
        """Return a connection, not yet open, for objects of the SOP classes `class_uids`."""

    def open_query(self) -> AbstractContextManager[FindFunction]:
        """Yield a function that queries the destination, or raise QueryRefusedError."""

    def request_commitment(
        self,
        transaction_uid: str,
        objects: Sequence[EncodedObject],
        record_report: Callable[[CommitmentReport], None],
        is_pending: Callable[[], bool],
    ) -> bool:
        """Request storage commitment, and return whether the destination supports it.

        Another thread may call `record_report` later, for as long as `is_pending()` is true.
        """
