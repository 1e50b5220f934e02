"""The training set that reviews define."""

from testkit.console import ConsoleClient
from testkit.dicom import (
    build_study,
    get_frame_pixels,
)
from tests.plugin.review.helpers import deliver_studies, list_training_images, list_training_labels


def test_training_set_uses_only_human_labels_and_prefers_histology(harness, pacs):
    frames = [get_frame_pixels(index) for index in range(4)]
    dark_frame = get_frame_pixels(4) // 6
    deliver_studies(harness, pacs, build_study(frames=[*frames, dark_frame]))
    assert list_training_images(harness) == []
    user = ConsoleClient(harness)
    page = user.open_study(1)
    labels = {
        0: {"mark": "negative", "regions": [page.get_region(0, 3, True)]},
        1: {"mark": "unusable"},
    }
    page.save(labels=labels | {2: {"mark": "other"}})
    assert list_training_labels(harness) == ["normal", "other"]

    user.open_study(1).save("accept")
    assert list_training_labels(harness) == ["normal", "other", "atrophic"], (
        "the dark frame is left out"
    )
    assert len(list_training_images(harness)[0].regions) == 1
    user.open_study(1).save(outcome="negative", histology="positive")
    assert list_training_labels(harness) == ["atrophic", "other", "atrophic"]
    user.open_study(1).save(outcome="positive", histology="negative")
    assert (list_training_labels(harness), list_training_images(harness)[0].regions) == (
        ["normal", "other", "normal"],
        (),
    )

    pacs.send_images(
        build_study(1, StudyInstanceUID=harness.get_studies()[0].study_uid, patient="P2"),
        harness.port,
    )
    harness.wait_for_states("held", "held")
    assert list_training_images(harness) == []
