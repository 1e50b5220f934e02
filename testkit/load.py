"""Continuous load from a PACS, and the invariants that must hold afterwards."""

import itertools
import threading
import time
from collections import defaultdict
from contextlib import contextmanager, suppress

from dicom_listener.errors import PeerError
from plugin.database import audit_chain
from testkit import dicom
from testkit.processes import wait_until


@contextmanager
def send_continuously(pacs, *ports, interval_seconds=0.05):
    """Send studies to `ports` round-robin, and yield the growing list of acknowledged images."""
    acknowledged, stopped = [], threading.Event()

    def send_studies():
        for number in itertools.count():
            for image, port in zip(dicom.build_study(patient=f"P{number}"), itertools.cycle(ports)):
                if stopped.is_set():
                    return
                with suppress(PeerError, RuntimeError):
                    acknowledged.extend([image] * (pacs.send_images([image], port) == [0]))
                time.sleep(interval_seconds)

    sender = threading.Thread(target=send_studies)
    sender.start()
    try:
        yield acknowledged
    finally:
        stopped.set()
        sender.join()


def wait_for_acknowledgements(acknowledged, count):
    """Wait until `count` more images are acknowledged."""
    expected_count = len(acknowledged) + count
    wait_until(lambda: len(acknowledged) >= expected_count)


def assert_nothing_lost(harness, pacs, acknowledged):
    """Assert that every acknowledged image is reported, and that resent results are identical."""
    wait_until(lambda: {summary.state for summary in harness.get_studies()} == {"delivered"}, 90)
    latest_reports = {
        report.StudyInstanceUID: report for report in dicom.filter_results(pacs.received, "report")
    }
    assert acknowledged
    for image in acknowledged:
        assert image.SOPInstanceUID in dicom.get_evidence_uids(
            latest_reports[image.StudyInstanceUID]
        )
    assert not any(
        "Not assessed" in dicom.get_report_text(report) for report in latest_reports.values()
    )
    versions = defaultdict(set)
    for result in pacs.received:
        key = result.StudyInstanceUID, result.SeriesNumber, result.InstanceNumber
        versions[key].add(dicom.encode_dataset(result))
    assert {len(files) for files in versions.values()} == {1}
    with harness.database.begin_read() as session:
        assert audit_chain.verify_chain(session).error is None
