"""The messages of the Storage Commitment Push Model (PS3.4 J.3)."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from pydicom import Dataset
from pynetdicom.association import Association
from pynetdicom.events import Event
from pynetdicom.sop_class import (  # type: ignore[attr-defined]
    StorageCommitmentPushModel,
    StorageCommitmentPushModelInstance,
)

from dicom_listener.store_handler import SUCCESS

_REQUEST_ACTION_TYPE_ID = 1
_PROCESSING_FAILURE = 0x0110


@dataclass(frozen=True)
class CommitmentReport:
    """The result of a storage commitment request, as the peer reports it."""

    transaction_uid: str
    committed_uids: frozenset[str]
    failure_reasons: dict[str, int]
    """The Failure Reason of each instance that was not committed, by SOP Instance UID."""


def send_commitment_request(
    association: Association, transaction_uid: str, datasets: Iterable[Dataset]
) -> Dataset:
    """Send an N-ACTION for `datasets`, and return its status, which is empty if none arrived."""
    request = Dataset()
    request.TransactionUID = transaction_uid
    request.ReferencedSOPSequence = [
        build_sop_reference(dataset.SOPClassUID, dataset.SOPInstanceUID) for dataset in datasets
    ]
    status, _ = association.send_n_action(
        request,
        _REQUEST_ACTION_TYPE_ID,
        StorageCommitmentPushModel,
        StorageCommitmentPushModelInstance,
    )
    return status


def handle_commitment_report(
    event: Event, record_report: Callable[[CommitmentReport], None]
) -> tuple[int, None]:
    """Pass an N-EVENT-REPORT to `record_report`, and return the status and an empty event reply."""
    information = event.event_information
    committed_items = information.get("ReferencedSOPSequence", ())
    failed_items = information.get("FailedSOPSequence", ())
    record_report(
        CommitmentReport(
            str(information.TransactionUID),
            frozenset(item.ReferencedSOPInstanceUID for item in committed_items),
            {
                item.ReferencedSOPInstanceUID: item.get("FailureReason") or _PROCESSING_FAILURE
                for item in failed_items
            },
        )
    )
    return SUCCESS, None


def build_sop_reference(class_uid: str, instance_uid: str) -> Dataset:
    """Return an item for a Referenced SOP Sequence."""
    item = Dataset()
    item.ReferencedSOPClassUID = class_uid
    item.ReferencedSOPInstanceUID = instance_uid
    return item
