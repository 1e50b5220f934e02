"""Signing a review from the console."""

import pytest

from testkit import dicom
from testkit.console import ConsoleClient
from testkit.dicom import (
    build_study,
    filter_results,
    get_conclusion_code,
    get_report_text,
)
from testkit.harness import ServiceHarness, build_destination
from tests.plugin.review.helpers import deliver_studies, list_training_images


def test_sign_sends_verified_version_and_save_sends_nothing(
    tmp_path, bundle, pacs, database_settings
):
    *images, late_image = build_study(5)
    with ServiceHarness(
        tmp_path, bundle, [build_destination(pacs)], **database_settings
    ).run() as harness:
        deliver_studies(harness, pacs, images)
        user = ConsoleClient(harness, "reviewer", "--full-name", "Prüfer^Erste")
        assert user.open_study(1).sign().status_code == 400
        user.open_study(1).save(
            outcome="negative", grade="C-0", histology="negative", comment="a\0\\b"
        )
        harness.wait_for_states("reviewed")
        assert len(pacs.received) == 3
        assert user.open_study(1).sign().ok

        results = pacs.wait_for_results(late_image.StudyInstanceUID, 6)
        for result_type in ("report", "outlines"):
            first, signed = filter_results(results, result_type)
            assert (get_conclusion_code(first), get_conclusion_code(signed)) == (
                dicom.ATROPHY,
                dicom.ABSENT,
            )
            assert (signed.VerificationFlag, signed.InstanceNumber) == ("VERIFIED", 2)
            assert signed.VerifyingObserverSequence[0].VerifyingObserverName == "Prüfer^Erste"
            assert dicom.get_referenced_uids(signed.PredecessorDocumentsSequence) == {
                first.SOPInstanceUID
            }
            assert "Reviewed by Prüfer, Erste: no atrophic gastritis seen." in get_report_text(
                signed
            )
            assert "Kimura-Takemoto grade: C-0. Histology: negative" in get_report_text(signed)
            assert "Preliminary" not in get_report_text(signed)
            assert not list(dicom.iter_items(signed, "SCOORD"))
        assert "Verified and signed" in filter_results(results, "summary")[1].ImageComments
        assert [dicom.run_dciodvfy(result, tmp_path) for result in results[3:]] == [[]] * 3

        harness.wait_for_states("reviewed")
        stale_page = user.open_study(1)
        pacs.send_images([late_image], harness.port)
        harness.wait_for_states("reopened")
        assert (len(pacs.received), len(list_training_images(harness))) == (6, 4)
        assert stale_page.sign().status_code == 409
        assert user.open_study(1).sign().status_code == 400
        user.open_study(1).save(outcome="negative", grade="C-0", histology="negative")
        assert user.open_study(1).sign().ok
        third = filter_results(pacs.wait_for_results(late_image.StudyInstanceUID, 9), "report")[-1]
        assert (third.InstanceNumber, len(dicom.get_evidence_uids(third))) == (3, 5)
        assert [event["outcome"] for event in harness.get_events("study_reported")] == ["positive"]


def test_sign_outlines_regions_that_reviewer_corrected(harness, pacs, tmp_path):
    deliver_studies(harness, pacs, images := build_study(3, positive=False))
    user = ConsoleClient(harness)
    page = user.open_study(1)
    page.save(outcome="positive", labels={1: {"regions": [page.get_region(1, 0, True)]}})
    user.open_study(1).sign()
    signed = filter_results(pacs.wait_for_results(images[0].StudyInstanceUID, 6), "outlines")[-1]
    (outline,) = dicom.iter_items(signed, "SCOORD")
    source = outline.ContentSequence[0].ReferencedSOPSequence[0].ReferencedSOPInstanceUID
    assert source == images[1].SOPInstanceUID
    assert min(outline.GraphicData[::2]) == pytest.approx(page.get_region(1, 0, True)["x"], abs=2)
    assert dicom.run_dciodvfy(signed, tmp_path) == []


def test_sign_cancels_pending_preliminary_result(tmp_path, bundle, pacs):
    unreachable = build_destination(pacs, port=1)
    with ServiceHarness(tmp_path, bundle, [unreachable]).run() as harness:
        pacs.send_images(images := build_study(), harness.port)
        harness.wait_for_states("failed")
        user = ConsoleClient(harness)
        user.open_study(1).save("accept")
        assert user.open_study(1).sign().ok
    with ServiceHarness(tmp_path, bundle, [build_destination(pacs)]).run() as harness:
        harness.wait_for_states("reviewed")
    assert [
        result.InstanceNumber for result in pacs.wait_for_results(images[0].StudyInstanceUID)
    ] == [2] * 3


def test_sign_rejects_review_from_before_patient_correction(harness, pacs):
    deliver_studies(harness, pacs, images := build_study())
    user = ConsoleClient(harness)
    page = user.open_study(1)
    pacs.send_images(dicom.copy_all_with(images, PatientName="Corrected^"), harness.port)
    pacs.wait_for_results(images[0].StudyInstanceUID, 6)
    page.save("accept")
    harness.wait_for_states("reopened")
    assert user.open_study(1).sign().status_code == 400
