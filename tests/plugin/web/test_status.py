"""The status page and its actions."""

import re
from datetime import timedelta

import pytest
import requests
from pydicom import uid
from pynetdicom import build_context
from sqlalchemy import select, update

from dicom_listener.client.association import open_association
from dicom_listener.config import PeerConfig
from dicom_listener.errors import InvalidObjectError, PeerError
from monai_bundle.core.results import FrameResult, Outcome, RejectionReason, ScoredFrame
from plugin.core.events import EventType, Principal, PrincipalType
from plugin.database import audit_chain
from plugin.database.tables import Delivery, Image, get_utc_now
from plugin.delivery import worker
from plugin.demo.pacs import EmbeddedPacs
from plugin.monitoring import refusals
from plugin.monitoring.exposition import render_metrics
from plugin.pipeline.ingest import Ingestor
from plugin.review import overview
from plugin.runtime.backoff import Backoff
from testkit.console import ConsoleClient
from testkit.dicom import (
    build_study,
    copy_all_with,
)
from testkit.harness import ServiceHarness, build_destination
from testkit.pipeline import build_tiny_study, open_pipeline
from testkit.processes import wait_until
from tests.plugin.web.pipeline_console import get_page_text, serve_console


def test_retry_button_skips_backoff(tmp_path, bundle, monkeypatch):
    monkeypatch.setattr(worker, "_OUTAGE_BACKOFF", Backoff(3600, 3600))
    with EmbeddedPacs() as stopped_pacs:
        pass
    with ServiceHarness(tmp_path, bundle, [build_destination(stopped_pacs)]).run() as harness:
        stopped_pacs.send_images(build_study(), harness.port)
        harness.wait_for_states("failed")
        admin = ConsoleClient(harness, "admin", "--role", "admin")
        assert "cannot be reached" in admin.get("/status").text
        with EmbeddedPacs(port=stopped_pacs.port) as pacs:
            admin.post("/status/retry", destination="PACS")
            wait_until(lambda: len(pacs.received) == 3)


def test_refused_contexts_callers_and_objects_are_shown(tmp_path):
    contexts = [
        build_context(uid.CTImageStorage),
        build_context(uid.VLEndoscopicImageStorage, uid.JPEG2000MC),
    ]
    with ServiceHarness(tmp_path, None).run() as harness:
        peer = PeerConfig(ae_title="ANTRUM", host="127.0.0.1", port=harness.port)
        for _ in range(2):
            with open_association(peer, "PACS", contexts) as association:
                assert association.send_c_echo().Status == 0
        with pytest.raises(PeerError), open_association(peer, "STRANGER", contexts):
            pass
        with pytest.raises(InvalidObjectError) as refusal:
            Ingestor(harness.installation).store_object([b"not DICOM"], "PACS", "127.0.0.1")
        wait_until(lambda: harness.get_events("caller_refused"))
        assert [event["actor"] for event in harness.get_events("contexts_refused")] == ["PACS"]
        page = ConsoleClient(harness, "reviewer").get("/status").text
        for text in (page, harness.run_command("status")):
            assert f"({uid.JPEG2000MC}); CT Image Storage ({uid.CTImageStorage})" in text
            assert re.search(r"STRANGER.*not in allowed_callers", text, re.S)
            assert str(refusal.value) in text
        assert "A sender was refused" in page
        metrics = requests.get(f"{harness.url}/metrics", headers=harness.create_token()).text
        assert 'antrum_failures_total{step="fingerprinting"}' in metrics


@pytest.fixture
def admin(pipeline):
    with serve_console(pipeline) as harness:
        yield ConsoleClient(harness, "admin", "--role", "admin")


def test_status_reports_missing_model_and_images(tmp_path):
    with open_pipeline(tmp_path, None) as pipeline, serve_console(pipeline) as harness:
        user = ConsoleClient(harness)
        text = get_page_text(user.get("/status"))
        assert "No model is active" in text
        assert "No images have come from a sender yet" in text
        pipeline.deliver_images(build_tiny_study())
        assert "No images have come" not in user.get("/status").text
        with harness.database.begin_write() as session:
            session.execute(update(Image).values(received_at=get_utc_now() - timedelta(5)))
        assert "No images have come for 5 days" in user.get("/status").text


def test_retry_reports_outcome_with_last_and_next_try(pipeline, admin, monkeypatch):
    monkeypatch.setattr(worker, "_OUTAGE_BACKOFF", Backoff(100, 100))
    pipeline.archive.available = False
    pipeline.deliver_images(build_tiny_study())
    response = admin.post("/status/retry", destination="PACS")
    assert re.search(r"Retried 3 objects for PACS .* 3 not tried yet", get_page_text(response))

    pipeline.run_until_idle()
    text = get_page_text(admin.http.get(response.url))
    assert "3 failed again" in text
    assert re.search(r"Last try [\d: -]+\. Next try [\d: -]+\.", text)
    with pipeline.harness.database.begin_read() as session:
        intervals = [d.due_at - d.attempted_at for d in session.scalars(select(Delivery))]
    assert all(timedelta(0) < interval <= timedelta(seconds=100) for interval in intervals)

    pipeline.archive.available = True
    response = admin.post("/status/retry", destination="PACS")
    assert pipeline.run_until_idle() == ["delivered"]
    assert "3 stored." in admin.http.get(response.url).text
    assert "No failed object" in admin.post("/status/retry", destination="PACS").text


def test_held_study_is_not_reported_as_outage(tmp_path, bundle, database_settings):
    with (
        open_pipeline(tmp_path, bundle, **database_settings) as pipeline,
        serve_console(pipeline) as harness,
    ):
        pipeline.archive.available = False
        pipeline.deliver_images(images := build_tiny_study())
        pipeline.deliver_images(copy_all_with(images, PatientID="B"))
        admin = ConsoleClient(harness, "admin", "--role", "admin")
        text = get_page_text(admin.get("/status"))
        assert "Blocked by a hold: 3 objects" in text
        assert "Antrum cancels 3 unsent objects" in text
        assert not re.search("failing|Retry now|is down", text + harness.run_command("status"))
        assert "No failed object" in admin.post("/status/retry", destination="PACS").text
        metrics = render_metrics(pipeline.installation).decode()
    assert dict(re.findall(r"^antrum_outbox_(\w+)\{.*\} (.*)", metrics, re.M)) == {
        "objects": "0.0",
        "failing_objects": "0.0",
        "age_seconds": "0.0",
        "held_objects": "3.0",
    }


def test_truncated_lists_state_their_totals(pipeline, admin, monkeypatch):
    monkeypatch.setattr(overview, "MAX_ROWS", 2)
    pipeline.archive.available = False
    pipeline.deliver_images(build_tiny_study((20, 21, 22), "D"))
    for patient in "ABC":
        pipeline.deliver_images(build_tiny_study(patient=patient))
    for index in range(12):
        with pipeline.harness.database.begin_write() as session:
            sender = Principal(PrincipalType.SENDER, f"SENDER{index}")
            audit_chain.record_event(
                session, EventType.CALLER_REFUSED, principal=sender, address="", reason="unknown"
            )
    text = get_page_text(admin.get("/status", hold=3))
    assert "Failed deliveries: the oldest 2 of 3 are shown" in text
    assert "Open holds: the oldest 2 of 3 are shown" in text
    assert "Hold 3: " in text
    assert "the latest 10 of 12 are shown" in text
    output = pipeline.harness.run_command("status", "--limit", "1")
    assert "Only the latest 1" in output
    assert "not shown: 2" in output

    monkeypatch.setattr(refusals, "get_utc_now", lambda: get_utc_now() + timedelta(8))
    assert "SENDER" not in admin.get("/status").text


def render_status_pages(directory, bundle, frame_result):
    """Return the blind and the unblinded page of an installation that scores `frame_result`."""
    directory.mkdir()
    with open_pipeline(directory, bundle) as pipeline, serve_console(pipeline) as harness:
        pipeline.workers.get_scored_frame = lambda file: ScoredFrame(frame_result)
        for index, patient in enumerate("ABCD"):
            images = build_tiny_study(range(3 * index, 3 * index + 3), patient)
            # Such a study is skipped if the model declines its frames.
            for image in images:
                for keyword in ("StudyDescription", "BodyPartExamined", "AnatomicRegionSequence"):
                    image.pop(keyword, None)
            pipeline.archive.available = patient != "D"
            pipeline.deliver_images(copy_all_with(images, StudyInstanceUID=f"1.2.{index}"))
        pipeline.save_review(1)
        harness.run_command("withdraw", "--study", "1.2.1")
        pipeline.deliver_images(build_tiny_study((30, 31, 32), "E", StudyInstanceUID="1.2.2"))
        users = ConsoleClient(harness, "blind", "--blind"), ConsoleClient(harness)
        pages = (user.get("/status").text.replace(user.csrf, "") for user in users)
        volatile_values = rf"\d{{4}}-\d\d-\d\d \d\d:\d\d(:\d\d)?|port {harness.port}"
        return [re.sub(volatile_values, "", page) for page in pages]


def test_blind_status_page_does_not_depend_on_model_answers(tmp_path, bundle):
    frame_results = (
        FrameResult(outcome=Outcome.POSITIVE, probability=0.9),
        FrameResult(outcome=Outcome.NEGATIVE, probability=0.1),
        FrameResult(outcome=Outcome.NOT_ASSESSABLE, reason=next(iter(RejectionReason))),
    )
    blind_pages, unblinded_pages = zip(
        *(render_status_pages(tmp_path / each.outcome, bundle, each) for each in frame_results),
        strict=True,
    )
    assert blind_pages[0] == blind_pages[1] == blind_pages[2]
    assert "Hold 1" in blind_pages[0]
    assert ["Open tasks" in page for page in unblinded_pages] == [True, True, False]
