"""Retrieving the images of one study, and tracking which of them arrive."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import batched

from sqlalchemy import delete, select

from dicom_listener.client.query_retrieve import MAX_UIDS_PER_REQUEST, Archive
from dicom_listener.errors import DicomError
from plugin.database.tables import RetrievalRequest, get_utc_now
from plugin.pipeline.ingest import RETRIEVAL_LIFETIME
from plugin.storage.installation import Installation


@dataclass
class StudyRetrieval:
    """Retrieves from `archive`. A failure is recorded in `errors`, and stops no other image."""

    installation: Installation
    archive: Archive
    study_uid: str
    arrived_uids: set[str]
    """The archive's store function adds to it; for C-MOVE, this class does."""
    send: bool
    move: bool
    queued_uids: set[str] = field(default_factory=set)
    """The instances that a successful C-MOVE has not delivered yet."""
    errors: list[str] = field(default_factory=list)
    _request_counts: Counter[str] = field(default_factory=Counter)
    """The number of RetrievalRequest rows of each instance just before its latest C-MOVE."""

    def retrieve_instances(self, series_uid: str, instance_uids: Sequence[str]) -> None:
        """Retrieve in batches. A PACS may end a batch at its first failure, so retry singly."""
        missing_uids = [uid for uid in instance_uids if uid not in self.arrived_uids]
        for batch in batched(missing_uids, MAX_UIDS_PER_REQUEST, strict=False):
            if len(batch) > 1 and self._request_instances(series_uid, batch) is None:
                continue
            for uid in batch:
                if uid not in self.arrived_uids and (
                    error_message := self._request_instances(series_uid, [uid])
                ):
                    self.errors.append(f"image {uid}: {error_message}")

    def retrieve_series(self, series_uid: str, expected_count: int) -> None:
        """Retrieve a series whose instances cannot all be listed. `expected_count` may be 0."""
        problem = f"series {series_uid}: the PACS truncates or fails the query for its images"
        if self.move:  # the listener could not tell the unlisted images from live ones
            self.errors.append(f"{problem}; raise its limit, or try without --move")
            return
        previous_count = len(self.arrived_uids)
        try:
            self.archive.retrieve_instances(self.study_uid, series_uid, (), self.count_arrivals)
        except DicomError as error:
            self.errors.append(f"{problem}, and {error}")
            return
        if (arrived_count := len(self.arrived_uids) - previous_count) < max(expected_count, 1):
            self.errors.append(f"{problem}, and sent only {arrived_count}")

    def count_arrivals(self) -> int:
        """Return the number of images that have arrived. The listener deletes a row for each."""
        if self._request_counts:
            self.arrived_uids.update(self._request_counts - self._count_requests())
            self.queued_uids -= self.arrived_uids
        return len(self.arrived_uids)

    def _request_instances(self, series_uid: str, uids: Sequence[str]) -> str | None:
        """Return an error message, or None if every instance has arrived or is queued."""
        if self.move:
            self._record_move_requests(uids)
        error_message = None
        try:
            self.archive.retrieve_instances(self.study_uid, series_uid, uids, self.count_arrivals)
        except DicomError as error:
            error_message = str(error)
        self.count_arrivals()
        if not (missing_uids := set(uids) - self.arrived_uids):
            return None
        if self.move and error_message is None:
            self.queued_uids |= missing_uids
            return None
        return error_message or "the PACS reported success, but did not send it"

    def _record_move_requests(self, uids: Sequence[str]) -> None:
        with self.installation.database.begin_write() as session:
            is_expired = RetrievalRequest.created_at < get_utc_now() - RETRIEVAL_LIFETIME
            session.execute(delete(RetrievalRequest).where(is_expired))
            session.add_all(
                RetrievalRequest(instance_uid=uid, study_uid=self.study_uid, send_results=self.send)
                for uid in uids
            )
        request_counts = self._count_requests()
        for uid in uids:
            self._request_counts[uid] = max(request_counts[uid], 1)

    def _count_requests(self) -> Counter[str]:
        query = select(RetrievalRequest.instance_uid).filter_by(study_uid=self.study_uid)
        with self.installation.database.begin_read() as session:
            return Counter(session.scalars(query))
