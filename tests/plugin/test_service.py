"""From C-STORE to the result at the PACS."""

import os
import shutil
import signal
import stat
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import active_children

import numpy as np
import pytest
import requests
from pydicom import uid
from pynetdicom import build_context

from dicom_listener.client.association import open_association
from dicom_listener.config import PeerConfig
from monai_bundle.inference.manifest import Bundle
from plugin import registry
from plugin.pipeline import scoring
from plugin.runtime import progress_monitor
from testkit import dicom
from testkit.console import ConsoleClient
from testkit.dicom import (
    build_study,
    copy_with,
    filter_results,
    get_conclusion_code,
    get_evidence_uids,
    get_report_text,
)
from testkit.harness import ServiceHarness, build_destination
from testkit.processes import invoke_command, wait_until


def send_and_get_report(images, harness, pacs):
    assert pacs.send_images(images, harness.port) == [0] * len(images)
    return filter_results(pacs.wait_for_results(images[0].StudyInstanceUID), "report")[-1]


def test_each_step_of_a_study_is_audited(harness, pacs, bundle):
    images = build_study()
    report = send_and_get_report(images, harness, pacs)
    harness.wait_for_states("delivered")

    uids, model = {image.SOPInstanceUID for image in images}, Bundle.open(bundle).hash
    assert get_conclusion_code(report) == dicom.ATROPHY
    assert get_evidence_uids(report) == uids
    assert {
        (e["instance_uid"], e["actor"], e["address"]) for e in harness.get_events("image_received")
    } == {(each, "PACS", "127.0.0.1") for each in uids}
    assert {(e["instance_uid"], e["model"]) for e in harness.get_events("image_scored")} == {
        (each, model) for each in uids
    }
    assert [(e["outcome"], e["model"]) for e in harness.get_events("study_reported")] == [
        ("positive", model)
    ]
    assert {
        (e["instance_uid"], e["destination"], e["answer"])
        for e in harness.get_events("object_delivered")
    } == {(result.SOPInstanceUID, "PACS", "0x0000 Success") for result in pacs.received}
    assert "delivered" in invoke_command("status", "--config", harness.config).stdout


def test_studies_mixed_on_one_association_get_their_own_reports(harness, pacs):
    positive, negative = build_study(patient="A"), build_study(patient="B", positive=False)
    pacs.send_images(
        [image for pair in zip(positive, negative, strict=True) for image in pair], harness.port
    )
    for images, code in ((positive, dicom.ATROPHY), (negative, dicom.ABSENT)):
        (report,) = filter_results(pacs.wait_for_results(images[0].StudyInstanceUID), "report")
        assert (report.PatientID, get_conclusion_code(report)) == (images[0].PatientID, code)


def test_unreadable_image_is_listed_and_the_rest_goes_on(harness, pacs):
    images = build_study(5)
    images[1] = dicom.truncate_stream(images[1])
    report = send_and_get_report(images, harness, pacs)
    assert get_conclusion_code(report) == dicom.ATROPHY
    assert "Not assessed: could not be read, 1 image." in get_report_text(report)
    assert images[1].SOPInstanceUID in get_evidence_uids(report)


def test_dark_study_is_not_assessable_and_never_negative(harness, pacs):
    dark = [dicom.get_frame_pixels(n, False) // 6 for n in range(4)]
    report = send_and_get_report(
        build_study(frames=[*dark, dicom.get_frame_pixels(9, False)]), harness, pacs
    )
    assert get_conclusion_code(report) == dicom.NOT_ASSESSABLE
    assert "Not assessed: too dark, 4 images." in get_report_text(report)


def test_late_image_makes_a_new_version_of_every_object(harness, pacs):
    *images, late = build_study(5)
    send_and_get_report(images, harness, pacs)
    pacs.send_images([late], harness.port)
    results = pacs.wait_for_results(late.StudyInstanceUID, 6)

    assert len({result.SeriesInstanceUID for result in results}) == 3
    for result_type in ("report", "outlines", "summary"):
        first, second = filter_results(results, result_type)
        assert (first.InstanceNumber, second.InstanceNumber) == (1, 2)
        for keyword in ("SeriesInstanceUID", "SeriesNumber", "SeriesDescription", "SeriesTime"):
            assert first[keyword] == second[keyword]
        if result_type == "summary":
            assert (
                second.ReferencedImageSequence[0].ReferencedSOPInstanceUID == first.SOPInstanceUID
            )
        else:
            assert dicom.get_referenced_uids(second.PredecessorDocumentsSequence) == {
                first.SOPInstanceUID
            }
            assert late.SOPInstanceUID in get_evidence_uids(second) - get_evidence_uids(first)
            assert "It replaces version 1" in get_report_text(second)


def test_version_with_another_conclusion_opens_series_of_its_own(harness, pacs):
    images = build_study(4)
    send_and_get_report(images[:2], harness, pacs)
    for count, late in ((6, images[2]), (9, images[3])):
        pacs.send_images([late], harness.port)
        results = pacs.wait_for_results(late.StudyInstanceUID, count)

    reports = filter_results(results, "report")
    assert [(r.InstanceNumber, r.SeriesNumber, r.SeriesDescription[:9]) for r in reports] == [
        (1, 9001, "Report, r"),
        (2, 9011, "Report 2,"),
        (3, 9011, "Report 2,"),
    ]
    assert (
        get_conclusion_code(reports[0])
        != get_conclusion_code(reports[1])
        == get_conclusion_code(reports[2])
    )
    assert len({result.SeriesInstanceUID for result in results}) == 6


def test_same_image_again_changes_nothing_in_any_lossless_syntax(harness, pacs):
    images = [dicom.build_uncompressed(image) for image in build_study()]
    send_and_get_report(images, harness, pacs)
    again = [copy_with(image) for image in images]
    for image, syntax in zip(
        again, (uid.RLELossless, uid.JPEGLSLossless, uid.JPEG2000Lossless), strict=False
    ):
        image.compress(syntax, generate_instance_uid=False)

    assert pacs.send_images(again, harness.port) == [0] * 4
    wait_until(lambda: len(harness.get_events("image_repeated")) == 4)
    (summary,) = harness.wait_for_states("delivered")
    assert (summary.images, summary.version, len(pacs.received)) == (4, 1, 3)


def test_its_own_results_routed_back_are_ignored(harness, pacs):
    send_and_get_report(build_study(), harness, pacs)
    stripped = [copy_with(result, Manufacturer="") for result in pacs.received]
    assert pacs.send_images([*pacs.received, *stripped], harness.port) == [0] * 6
    assert {e["reason"] for e in harness.get_events("object_ignored")} == {
        "it is one of Antrum's own results"
    }
    assert harness.wait_for_states("delivered")[0].images == 4


@pytest.mark.parametrize(
    ("attributes", "frames"),
    [
        ({"BodyPartExamined": "COLON"}, None),
        ({"StudyDescription": "Bronchoscopy"}, None),
        ({"StudyDescription": None}, [np.full((600, 500, 3), 250, np.uint8)] * 4),
    ],
)
def test_what_is_not_a_gastroscopy_is_recorded_and_gets_nothing(harness, pacs, attributes, frames):
    assert pacs.send_images(build_study(frames=frames, **attributes), harness.port) == [0] * 4
    harness.wait_for_states("skipped")
    assert (len(harness.get_events("study_skipped")), pacs.received) == (1, [])


def test_secondary_capture_that_says_nothing_is_analysed(harness, pacs):
    images = build_study(
        SOPClassUID=uid.SecondaryCaptureImageStorage, Modality="OT", StudyDescription=None
    )
    assert get_conclusion_code(send_and_get_report(images, harness, pacs)) == dicom.ATROPHY


def test_colon_half_of_a_double_examination_is_left_out(harness, pacs):
    stomach = build_study(positive=False, BodyPartExamined="STOMACH")
    colon = build_study(
        6, BodyPartExamined="COLON", StudyInstanceUID=stomach[0].StudyInstanceUID, SeriesNumber=2
    )
    report = send_and_get_report(stomach + colon, harness, pacs)
    assert (get_conclusion_code(report), len(get_evidence_uids(report))) == (dicom.ABSENT, 10)
    assert "left out by routing as not a gastroscopy, 6 images" in get_report_text(report)


def test_video_is_reported_by_frame(harness, pacs):
    clip = dicom.build_video([np.roll(dicom.get_frame_pixels(n // 10), n, 1) for n in range(30)])
    assert pacs.send_images([clip], harness.port) == [0]
    results = pacs.wait_for_results(clip.StudyInstanceUID)
    assert "seen in 8 of 8 assessed" in get_report_text(filter_results(results, "report")[0])
    shown = {
        int(i.ReferencedSOPSequence[0].ReferencedFrameNumber)
        for i in dicom.iter_items(filter_results(results, "outlines")[0], "IMAGE")
    }
    assert len(shown) == 8


def test_each_kind_of_result_can_be_turned_off(tmp_path, bundle, pacs):
    with ServiceHarness(
        tmp_path, bundle, [build_destination(pacs)], results={"outlines": False, "sheet": False}
    ).run() as harness:
        pacs.send_images(build_study(), harness.port)
        harness.wait_for_states("delivered")
    assert [result.SeriesDescription for result in pacs.received] == [
        "Report, research only, Antrum AI"
    ]


def test_without_a_model_images_are_collected_and_a_first_model_sends_nothing_for_them(
    tmp_path, bundle, pacs
):
    with ServiceHarness(tmp_path, None, [build_destination(pacs)]).run() as harness:
        pacs.send_images(build_study(), harness.port)
        harness.wait_for_states("collected")
    with ServiceHarness(tmp_path, bundle, [build_destination(pacs)]).run() as harness:
        (summary,) = harness.wait_for_states("reported")
    assert (summary.outcome, summary.note, pacs.received) == ("positive", "not sent", [])


def test_killed_worker_is_replaced(harness, pacs):
    (worker,) = active_children()
    os.kill(worker.pid, signal.SIGKILL)
    assert "seen in 4 of 4" in get_report_text(send_and_get_report(build_study(), harness, pacs))


def test_file_that_hangs_its_decoder_is_set_aside(tmp_path, bundle, pacs, monkeypatch):
    monkeypatch.setattr(scoring, "MAX_CRASHES", 2)
    with ServiceHarness(tmp_path, None, listener={"quiet_seconds": 3}).run() as harness:
        pacs.send_images(images := build_study(), harness.port)
    fifo_path = harness.installation.spool.get_path(next(harness.installation.spool.iter_names()))
    fifo_path.unlink()
    os.mkfifo(fifo_path)  # reading it never ends
    settings = {"scoring": {"workers": 1, "timeout_seconds": 6}}
    with ServiceHarness(tmp_path, bundle, [build_destination(pacs)], **settings).run():
        (report,) = filter_results(pacs.wait_for_results(images[0].StudyInstanceUID), "report")
    assert "seen in 3 of 3" in get_report_text(report)
    assert "could not be read, 1 image" in get_report_text(report)


def test_exact_copies_count_once_and_are_all_cited(harness, pacs):
    negative = [dicom.get_frame_pixels(n, False) for n in range(9)]
    few = send_and_get_report(build_study(frames=[dicom.get_frame_pixels(50)] * 3), harness, pacs)
    many = send_and_get_report(
        build_study(frames=[*negative, *[dicom.get_frame_pixels()] * 20]), harness, pacs
    )
    assert (get_conclusion_code(few), len(get_evidence_uids(few))) == (dicom.NOT_ASSESSABLE, 3)
    assert (get_conclusion_code(many), len(get_evidence_uids(many))) == (dicom.ABSENT, 29)
    assert "not counting 19 exact copies" in get_report_text(many)
    assert get_report_text(many).count(": positive (") == 1


def test_another_patients_file_in_the_spool_is_not_scored(tmp_path, bundle, pacs):
    with ServiceHarness(tmp_path, None, listener={"quiet_seconds": 3}).run() as harness:
        pacs.send_images(images := build_study(3, positive=False), harness.port)
    spool = harness.installation.spool
    for name, other in zip(spool.iter_names(), build_study(3, patient="P2"), strict=True):
        dicom.save_dataset(other, spool.get_path(name))
    with ServiceHarness(tmp_path, bundle, [build_destination(pacs)]).run() as harness:
        (report,) = filter_results(pacs.wait_for_results(images[0].StudyInstanceUID), "report")
        assert get_conclusion_code(report) == dicom.NOT_ASSESSABLE
        assert ConsoleClient(harness).get("/frames/1-1.jpg").status_code == 404


def test_healthz_fails_while_scoring_makes_no_progress(tmp_path, bundle, pacs, monkeypatch):
    def get_health():
        return requests.get(f"{harness.url}/healthz").status_code

    monkeypatch.setattr(progress_monitor, "STALL_TIMEOUT_SECONDS", 2)
    with ServiceHarness(tmp_path, bundle, [build_destination(pacs)]).run() as harness:
        next(tmp_path.rglob("head.onnx")).write_bytes(b"cut")
        active_children()[0].kill()
        time.sleep(3)
        assert get_health() == 200
        pacs.send_images(build_study(), harness.port)
        wait_until(lambda: get_health() == 503)
        harness.run_command("model", "add", bundle)
        harness.wait_for_states("delivered")
        assert get_health() == 200


def test_pages_open_with_a_damaged_retired_model(harness, pacs, other_bundle):
    send_and_get_report(build_study(), harness, pacs)
    harness.run_command("model", "add", other_bundle)
    harness.run_command("model", "activate", "2")
    shutil.rmtree(
        harness.installation.models_directory / harness.get_events("model_added")[0]["model"]
    )
    registry._open_bundle.cache_clear()
    user = ConsoleClient(harness)
    assert "damaged: add it again" in user.get("/status").text
    assert "missing or damaged" in user.open_study(1).html


def test_nearly_full_disk_is_refused_as_out_of_resources(tmp_path, pacs):
    with ServiceHarness(tmp_path, None, keep_free_megabytes=10**9).run() as harness:
        assert pacs.send_images(build_study(1), harness.port) == [0xA700]
    assert (harness.get_studies(), list(harness.installation.spool.iter_names())) == ([], [])


def test_success_is_not_answered_if_the_row_is_not_committed(tmp_path, pacs):
    with ServiceHarness(tmp_path, None).run() as harness:
        with harness.database.engine.begin() as connection:
            connection.exec_driver_sql(
                "CREATE TRIGGER away BEFORE INSERT ON images BEGIN SELECT RAISE(ABORT, 'away'); END"
            )
        assert pacs.send_images(build_study(1), harness.port) == [0xA700]
    assert (harness.get_studies(), harness.get_events("image_received")) == ([], [])


@pytest.mark.filterwarnings("ignore:Invalid value")
@pytest.mark.parametrize("study_uid", [None, "../../escape"])
def test_image_that_cannot_be_filed_is_refused_with_its_cause(tmp_path, pacs, study_uid):
    with ServiceHarness(tmp_path, None).run() as harness:
        assert pacs.send_images(build_study(1, StudyInstanceUID=study_uid), harness.port) == [
            0xC000
        ]
    assert "StudyInstanceUID" in harness.get_events("object_refused")[0]["reason"]
    assert list(harness.installation.spool.iter_names()) == []


def test_study_past_its_limit_is_refused(tmp_path, pacs):
    with ServiceHarness(tmp_path, None, max_images_per_study=2).run() as harness:
        assert pacs.send_images(build_study(3), harness.port) == [0, 0, 0xC000]


def test_stored_files_are_private(harness, pacs):
    send_and_get_report(build_study(), harness, pacs)
    stored = list((harness.config.parent / "data").rglob("*"))
    assert len(stored) > 7
    assert not any(path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO) for path in stored)


def test_fifty_senders_at_once_are_served(tmp_path, database_settings):
    all_connected = threading.Barrier(50, timeout=60)

    def send(image):
        antrum = PeerConfig(ae_title="ANTRUM", host="127.0.0.1", port=harness.port)
        context = build_context(image.SOPClassUID, image.file_meta.TransferSyntaxUID)
        with open_association(antrum, "PACS", [context]) as association:
            all_connected.wait()
            return association.send_c_store(image).Status

    with (
        ServiceHarness(tmp_path, None, **database_settings).run() as harness,
        ThreadPoolExecutor(50) as pool,
    ):
        assert list(pool.map(send, build_study(frames=[dicom.get_frame_pixels()] * 50))) == [0] * 50
    assert [summary.images for summary in harness.get_studies()] == [50]
