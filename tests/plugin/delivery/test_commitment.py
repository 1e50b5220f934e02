"""Storage commitment reports that come late, or on the request's association."""

import threading
from functools import partial

import pytest
from pydicom import Dataset
from pynetdicom import evt
from pynetdicom.sop_class import StorageCommitmentPushModel, StorageCommitmentPushModelInstance
from sqlalchemy import func, select, update

from dicom_listener.commitment import CommitmentReport
from dicom_listener.config import PeerConfig
from plugin.database.tables import Delivery, SupersededCommitment, get_utc_now
from plugin.delivery import receipts
from plugin.delivery.dicom_transport import DicomTransport
from testkit.dimse_server import run_dimse_server
from testkit.pipeline import build_tiny_study, open_pipeline
from testkit.processes import wait_until


@pytest.fixture
def pipeline(tmp_path, bundle):
    """A pipeline whose archive appends each commitment request to `transaction_uids`."""
    with open_pipeline(tmp_path, bundle, {"storage_commitment": True}) as pipeline:
        pipeline.transaction_uids = []
        pipeline.archive.request_commitment = lambda transaction_uid, *_: (
            pipeline.transaction_uids.append(transaction_uid) or True
        )
        yield pipeline


def run_due_deliveries(pipeline):
    with pipeline.harness.database.begin_write() as session:
        session.execute(
            update(Delivery).where(Delivery.due_at.is_not(None)).values(due_at=get_utc_now())
        )
    pipeline.run_step("delivery")


def report_commitment(pipeline, request_index, *, is_success=True):
    uids = frozenset(dataset.SOPInstanceUID for dataset in pipeline.archive.received)
    outcome = (uids, {}) if is_success else (frozenset(), dict.fromkeys(uids, 0x0112))
    report = CommitmentReport(pipeline.transaction_uids[request_index], *outcome)
    receipts.record_commitment(pipeline.installation, report)


def test_commitment_timeout_is_shown_as_failure(pipeline):
    assert pipeline.deliver_images(build_tiny_study()) == ["reported"]
    for _ in range(2):  # the timeout, then the resend
        run_due_deliveries(pipeline)
        (study,) = pipeline.harness.get_studies()
        assert (study.state, "no storage commitment report" in study.note) == ("failed", True)


@pytest.mark.parametrize(("step_count", "sent_count"), [(1, 3), (2, 6), (4, 9)])
def test_late_report_finishes_delivery(pipeline, step_count, sent_count):
    pipeline.deliver_images(build_tiny_study())
    for _ in range(step_count):
        run_due_deliveries(pipeline)
    report_commitment(pipeline, 0)
    run_due_deliveries(pipeline)
    assert (pipeline.get_states(), len(pipeline.archive.received)) == (["delivered"], sent_count)
    with pipeline.harness.database.begin_read() as session:
        assert session.scalar(select(func.count(SupersededCommitment.id))) == 0


def test_failure_counts_only_for_latest_request(pipeline):
    pipeline.deliver_images(build_tiny_study())
    run_due_deliveries(pipeline)
    run_due_deliveries(pipeline)
    report_commitment(pipeline, 0, is_success=False)
    assert "0x0112" not in pipeline.harness.get_studies()[0].note
    report_commitment(pipeline, 1, is_success=False)
    assert "0x0112" in pipeline.harness.get_studies()[0].note


def test_report_on_same_association_finishes_delivery(pipeline):
    senders, statuses, released = [], [], threading.Event()

    def send_report(association, information):
        status, _ = association.send_n_event_report(
            information, 1, StorageCommitmentPushModel, StorageCommitmentPushModelInstance
        )
        statuses.append(status.get("Status"))

    def handle_action(event):
        senders.append(partial(send_report, event.assoc, event.action_information))
        return 0, Dataset()

    handlers = [(evt.EVT_N_ACTION, handle_action), (evt.EVT_RELEASED, lambda _: released.set())]
    with run_dimse_server([StorageCommitmentPushModel], handlers) as peer_settings:
        transport = DicomTransport(PeerConfig(**peer_settings), "ANTRUM")
        pipeline.archive.request_commitment = transport.request_commitment
        assert pipeline.deliver_images(build_tiny_study()) == ["reported"]
        senders[0]()
        wait_until(released.is_set, 10)
    assert (statuses, pipeline.get_states()) == ([0], ["delivered"])
