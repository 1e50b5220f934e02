"""The preview of a hold's resolution, compared with what the pipeline then does."""

import pytest

from plugin.pipeline.hold_effects import preview_choices
from testkit.dicom import assign_new_uids, copy_all_with
from testkit.pipeline import build_tiny_study, open_pipeline


def hold_shared_uid(pipeline):
    pipeline.deliver_images(images := build_tiny_study())
    pipeline.deliver_images(copy_all_with(images, PatientID="B"))


def hold_copied_study(pipeline):
    pipeline.deliver_images(images := build_tiny_study())
    pipeline.deliver_images(assign_new_uids(images, PatientID="B"))


def hold_moved_image(pipeline):
    pipeline.deliver_images(build_tiny_study((0, 1, 2, 3)))
    pipeline.deliver_images(build_tiny_study((3, 4, 5, 6), "B"))


def hold_signed_study(pipeline):
    pipeline.deliver_images(build_tiny_study((0, 1, 2, 3)))
    pipeline.sign_study(1)
    pipeline.run_until_idle()
    pipeline.deliver_images(build_tiny_study((3, 4, 5, 6), "B"))


def hold_undelivered_study(pipeline):
    pipeline.archive.available = False
    hold_shared_uid(pipeline)
    pipeline.archive.available = True


def hold_other_pixels(pipeline):
    pipeline.deliver_images(images := build_tiny_study())
    images[0].PixelData = bytes([9]) * len(images[0].PixelData)
    pipeline.deliver_images(images[:1])


def hold_resent_study(pipeline):
    pipeline.deliver_images(images := build_tiny_study())
    pipeline.harness.run_command("withdraw", "--study", images[0].StudyInstanceUID)
    pipeline.run_until_idle()
    pipeline.deliver_images(images)


def hold_three_patients(pipeline):
    for index, patient in enumerate("ABC"):
        images = build_tiny_study(range(3 * index, 3 * index + 3), patient)
        pipeline.deliver_images(copy_all_with(images, StudyInstanceUID="1.2.3"))


def get_choices(pipeline):
    previews = preview_choices(pipeline.installation, pipeline.get_holds()[0].id)
    return {preview.keep: preview for preview in previews}


@pytest.mark.parametrize(
    ("open_hold", "keep"),
    [
        *((hold_shared_uid, keep) for keep in ("first", "second", "both")),
        *((hold_copied_study, keep) for keep in ("first", "second")),
        *((hold_moved_image, keep) for keep in ("first", "second")),
        *((hold_undelivered_study, keep) for keep in ("first", "second")),
        *((hold_resent_study, keep) for keep in ("first", "second")),
        (hold_signed_study, "second"),
        (hold_other_pixels, "second"),
        (hold_three_patients, "second"),
    ],
)
def test_preview_matches_what_is_sent_and_withdrawn(pipeline, open_hold, keep):
    open_hold(pipeline)
    previous_state = pipeline.count_events(), pipeline.get_states(), len(pipeline.get_tasks())
    effects = get_choices(pipeline)[keep].effects
    assert previous_state == (
        pipeline.count_events(),
        pipeline.get_states(),
        len(pipeline.get_tasks()),
    )

    sent_count = len(pipeline.get_sent())
    previous_events = len(pipeline.harness.get_events("task_opened"))
    pipeline.resolve_hold(keep)
    pipeline.retry_deliveries()
    states = pipeline.run_until_idle()
    sent = pipeline.get_sent("SeriesDescription", "PatientID")[sent_count:]
    new_tasks = pipeline.harness.get_events("task_opened")[previous_events:]
    assert sorted(patient for object_type, patient in sent if object_type == "text") == sorted(
        effect.patient_study_attributes["PatientID"] for effect in effects if effect.send_to
    )
    assert [task["destination"] for task in new_tasks if task["type"] == "withdrawal"] == [
        destination for effect in effects for destination in effect.withdraw_from
    ]
    for effect in effects:
        assert effect.is_withdrawn == (states[effect.study_id - 1] == "withdrawn")
        assert ("is sent to PACS" in effect.description) == bool(effect.send_to)


def test_preview_counts_removed_images_and_names_the_signature(pipeline):
    hold_signed_study(pipeline)
    assert [effect.description for effect in get_choices(pipeline)["second"].effects] == [
        "The study loses 1 image and keeps 3 images. "
        "Nothing is sent, and earlier results stay, until it is signed again.",
        "The study keeps 4 images. A new result is sent to PACS.",
    ]


def test_preview_offers_both_only_for_two_studies(pipeline):
    hold_other_pixels(pipeline)
    assert list(get_choices(pipeline)) == ["first", "second"]


def test_preview_is_deferred_while_images_are_uncompared(pipeline):
    pipeline.deliver_images(images := build_tiny_study())
    copies = assign_new_uids(images, PatientID="B")
    pipeline.deliver_images(copies[:1])
    pipeline.receive_objects(copies[1:])
    assert [choice.is_deferred for choice in get_choices(pipeline).values()] == [True, True, False]


def test_preview_promises_no_result_without_a_model(tmp_path):
    with open_pipeline(tmp_path, None) as pipeline:
        hold_shared_uid(pipeline)
        choices = get_choices(pipeline).values()
        assert not any(effect.send_to for choice in choices for effect in choice.effects)
