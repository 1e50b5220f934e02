"""Requesting storage commitment, on an association that stays open for the report."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import structlog
from pydicom import Dataset
from pynetdicom import evt
from pynetdicom.association import Association
from pynetdicom.sop_class import StorageCommitmentPushModel  # type: ignore[attr-defined]

from dicom_listener.client.association import (
    build_uncompressed_context,
    describe_status,
    is_class_accepted,
    is_success_status,
    open_association,
)
from dicom_listener.commitment import (
    CommitmentReport,
    handle_commitment_report,
    send_commitment_request,
)
from dicom_listener.config import PeerConfig
from dicom_listener.errors import PeerError

_MAX_OPEN_ASSOCIATIONS = 3
_EVICTION_DELAY_SECONDS = 5
_POLL_INTERVAL_SECONDS = 0.5

log = structlog.get_logger()


class CommitmentClient:
    """Requests storage commitment from one peer. Call it from one thread."""

    def __init__(self, peer: PeerConfig, calling_ae_title: str) -> None:
        self._peer = peer
        self._calling_ae_title = calling_ae_title
        self._waiters: list[_ReportWaiter] = []

    def request_commitment(
        self,
        transaction_uid: str,
        datasets: Sequence[Dataset],
        record_report: Callable[[CommitmentReport], None],
        is_pending: Callable[[], bool],
    ) -> bool:
        """Request storage commitment for `datasets`, and return whether the peer supports it.

        The peer may report on this association, to `record_report`, or on a new one to the server.
        So this one stays open in the background while `is_pending()`, for at most the peer's
        `timeout_seconds`. Raises PeerError if the peer is unreachable or refuses the request.
        """
        self._limit_open_associations()
        report_threads: list[threading.Thread] = []

        def receive_report(report: CommitmentReport) -> None:
            report_threads.append(threading.current_thread())
            record_report(report)

        with ExitStack() as exit_stack:
            association = exit_stack.enter_context(
                open_association(
                    self._peer,
                    self._calling_ae_title,
                    [build_uncompressed_context(StorageCommitmentPushModel)],
                    event_handlers=[
                        (evt.EVT_N_EVENT_REPORT, handle_commitment_report, [receive_report])
                    ],
                )
            )
            if not is_class_accepted(association, StorageCommitmentPushModel):
                return False
            status = send_commitment_request(association, transaction_uid, datasets)
            if not is_success_status(status):
                raise PeerError(
                    f"{self._peer.address} refused storage commitment: {describe_status(status)}"
                )
            waiter = _ReportWaiter(
                association,
                exit_stack.pop_all(),
                report_threads,
                is_pending,
                self._peer.timeout_seconds,
            )
        waiter.start()
        self._waiters.append(waiter)
        return True

    def _limit_open_associations(self) -> None:
        self._waiters = [waiter for waiter in self._waiters if waiter.is_alive()]
        if len(self._waiters) >= _MAX_OPEN_ASSOCIATIONS:
            oldest = self._waiters.pop(0)
            oldest.deadline = min(oldest.deadline, oldest.start_time + _EVICTION_DELAY_SECONDS)
            oldest.join(_EVICTION_DELAY_SECONDS + self._peer.timeout_seconds)


class _ReportWaiter(threading.Thread):
    """Closes `exit_stack`, which releases `association`, once no report is expected on it."""

    def __init__(
        self,
        association: Association,
        exit_stack: ExitStack,
        report_threads: list[threading.Thread],
        is_pending: Callable[[], bool],
        timeout_seconds: float,
    ) -> None:
        super().__init__(name="storage commitment", daemon=True)
        self._association = association
        self._exit_stack = exit_stack
        self._report_threads = report_threads
        self._is_pending = is_pending
        self._timeout_seconds = timeout_seconds
        self.start_time = time.monotonic()
        self.deadline = self.start_time + timeout_seconds

    def run(self) -> None:
        try:
            with self._exit_stack:
                while self._is_report_expected():
                    time.sleep(_POLL_INTERVAL_SECONDS)
                # pynetdicom answers each report on a thread of its own, but not after a release.
                for thread in self._report_threads:
                    thread.join(self._timeout_seconds)
        except Exception:  # the request times out and is repeated
            log.exception("commitment_wait_failed")

    def _is_report_expected(self) -> bool:
        return (
            self._association.is_established
            and time.monotonic() < self.deadline
            and threading.main_thread().is_alive()  # an open association would delay the exit
            and self._is_pending()
        )
