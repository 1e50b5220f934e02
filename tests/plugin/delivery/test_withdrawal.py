"""Taking back results that a destination already has."""

import pytest

from testkit.dicom import assign_new_uids, copy_all_with, copy_with
from testkit.pipeline import build_tiny_study, open_pipeline


def withdraw_study(pipeline, images):
    pipeline.harness.run_command("withdraw", "--study", images[0].StudyInstanceUID)
    return pipeline.run_until_idle()


def build_colon_image(images):
    return copy_with(
        build_tiny_study([99])[0],
        StudyInstanceUID=images[0].StudyInstanceUID,
        BodyPartExamined="COLON",
    )


def test_result_that_the_pacs_still_holds_gets_a_notice(pipeline):
    pipeline.deliver_images(images := build_tiny_study())
    assert withdraw_study(pipeline, images) == ["withdrawn"]
    assert pipeline.get_sent("SeriesDescription", "PatientID") == [("text", "A"), ("notice", "A")]
    assert pipeline.get_tasks() == []


def test_study_that_the_pacs_has_removed_gets_neither_notice_nor_note(tmp_path, bundle):
    with open_pipeline(tmp_path, bundle, {"rejection_notes": True}) as pipeline:
        pipeline.deliver_images(images := build_tiny_study())
        pipeline.archive.remove_study(images[0].StudyInstanceUID)
        withdraw_study(pipeline, images)
        assert (pipeline.archive.objects, pipeline.get_tasks()) == ([], [])


def test_study_that_lives_on_under_the_right_patient_gets_a_replacing_version(pipeline):
    pipeline.deliver_images(images := build_tiny_study())
    replaced = pipeline.archive.received[0].SOPInstanceUID
    pipeline.archive.objects = copy_all_with(pipeline.archive.objects, PatientID="B")
    pipeline.receive_objects(copy_all_with(images, PatientID="B"))
    pipeline.run_until_idle()
    pipeline.resolve_hold("second")
    pipeline.run_until_idle()
    pipeline.retry_deliveries()
    pipeline.run_until_idle()
    assert pipeline.get_sent("SeriesDescription", "PatientID") == [("text", "A"), ("text", "B")]
    report_data = pipeline.get_report_data()
    assert (report_data.version, report_data.predecessors["text"].uid) == (2, replaced)
    assert pipeline.get_tasks() == []


def test_withdrawal_waits_out_an_outage(pipeline):
    pipeline.deliver_images(images := build_tiny_study())
    pipeline.archive.available = False
    withdraw_study(pipeline, images)
    assert "the archive is down" in pipeline.harness.run_command("tasks", "list")
    pipeline.archive.available = True
    pipeline.retry_deliveries()
    pipeline.run_until_idle()
    assert (pipeline.get_sent("SeriesDescription")[-1], pipeline.get_tasks()) == (("notice",), [])


def test_pacs_without_queries_leaves_a_task_until_it_is_closed(tmp_path, bundle):
    with open_pipeline(tmp_path, bundle, {"rejection_notes": True}) as pipeline:
        pipeline.archive.supports_queries = False
        pipeline.deliver_images(images := build_tiny_study())
        withdraw_study(pipeline, images)
        listing = pipeline.harness.run_command("tasks", "list")
        assert "Remove them there" in listing
        assert [result.SOPInstanceUID in listing for result in pipeline.archive.received] == [
            True
        ] * 3
        pipeline.harness.run_command("tasks", "close", 1)
        assert "No task is open" in pipeline.harness.run_command("tasks", "list")


def test_signed_result_does_not_re_create_a_removed_study_until_it_is_sent_again(pipeline):
    pipeline.deliver_images(images := build_tiny_study())
    pipeline.archive.remove_study(images[0].StudyInstanceUID)
    pipeline.sign_study(1)
    pipeline.run_until_idle()
    assert pipeline.archive.objects == []
    assert "no longer has this study" in pipeline.harness.run_command("tasks", "list")
    pipeline.deliver_images(images)
    assert (pipeline.get_report_data().signature.name, pipeline.get_tasks()) == ("Signer", [])


@pytest.mark.parametrize(("delivered", "sent"), [(False, []), (True, [("text",), ("notice",)])])
def test_late_colonoscopy_image_cancels_or_withdraws_the_result(pipeline, delivered, sent):
    pipeline.archive.available = delivered
    pipeline.deliver_images(images := build_tiny_study(StudyDescription=None))
    pipeline.receive_objects([build_colon_image(images)])
    pipeline.archive.available = True
    pipeline.retry_deliveries()
    pipeline.run_step("delivery")  # within the quiet time
    assert pipeline.run_until_idle() == ["skipped"]
    assert pipeline.get_sent("SeriesDescription") == sent


def test_late_colonoscopy_image_leaves_the_result_of_a_gastroscopy(pipeline):
    pipeline.deliver_images(images := build_tiny_study())
    assert pipeline.deliver_images([build_colon_image(images)]) == ["delivered"]
    assert pipeline.get_sent("SeriesDescription") == [("text",), ("text",)]


def test_late_colonoscopy_image_reopens_a_signed_study(pipeline):
    pipeline.deliver_images(images := build_tiny_study(StudyDescription=None))
    pipeline.sign_study(1)
    assert pipeline.deliver_images([build_colon_image(images)]) == ["reopened"]
    assert "another organ" in pipeline.get_study(1).note
    assert len(pipeline.get_sent()) == 1


def test_study_that_is_removed_during_its_quiet_time_is_not_re_created(pipeline):
    pipeline.archive.objects += (images := build_tiny_study())
    pipeline.receive_objects(images)
    pipeline.run_step("delivery")
    pipeline.archive.remove_study(images[0].StudyInstanceUID)
    pipeline.run_until_idle()
    assert (pipeline.archive.objects, len(pipeline.get_tasks())) == ([], 1)
    withdraw_study(pipeline, images)
    assert pipeline.get_tasks() == []


def test_result_is_not_sent_after_a_query_shows_corrected_details(pipeline):
    pipeline.deliver_images(build_tiny_study())
    pipeline.archive.objects = copy_all_with(pipeline.archive.objects, PatientName="New^")
    pipeline.sign_study(1)
    pipeline.run_until_idle()
    assert (len(pipeline.get_sent()), len(pipeline.get_tasks())) == (1, 1)
    pipeline.run_backfill(send=False)
    pipeline.run_until_idle()
    pipeline.sign_study(1)
    pipeline.run_until_idle()
    assert (pipeline.get_sent("PatientName")[1:], pipeline.get_tasks()) == ([("New^",)], [])


@pytest.mark.parametrize("with_results", [False, True])
def test_results_that_the_pacs_copied_to_a_wrong_patient_leave_a_task(pipeline, with_results):
    pipeline.deliver_images(images := build_tiny_study())
    pipeline.deliver_images(copies := assign_new_uids(images, PatientID="B"))
    if with_results:
        attributes = {"PatientID": "B", "StudyInstanceUID": copies[0].StudyInstanceUID}
        pipeline.archive.objects += assign_new_uids(pipeline.archive.received, **attributes)
    pipeline.resolve_hold("first")
    pipeline.run_until_idle()
    assert [task.manual for task in pipeline.get_tasks()] == [True] * with_results


def test_resend_restores_results_that_the_pacs_has_lost(pipeline):
    pipeline.deliver_images(images := build_tiny_study())
    pipeline.deliver_images(images)
    assert len(pipeline.archive.received) == 3
    pipeline.archive.remove_study(images[0].StudyInstanceUID)
    assert pipeline.deliver_images(images) == ["delivered"]
    assert pipeline.archive.received[3:] == pipeline.archive.received[:3]


def test_silently_truncated_query_does_not_hide_results(pipeline):
    pipeline.deliver_images(images := build_tiny_study())
    find_matches = pipeline.archive.find_matches
    pipeline.archive.find_matches = lambda level, keys: find_matches(level, keys)[:1]
    withdraw_study(pipeline, images)
    assert pipeline.get_sent("SeriesDescription") == [("text",), ("notice",)]


def test_archive_that_ignores_uid_key_leaves_manual_task(pipeline):
    pipeline.deliver_images(images := build_tiny_study())
    find_matches = pipeline.archive.find_matches
    pipeline.archive.find_matches = lambda level, keys: find_matches(
        level, keys | {"SeriesInstanceUID": ""}
    )[:1]
    withdraw_study(pipeline, images)
    assert [task.manual for task in pipeline.get_tasks()] == [True]
