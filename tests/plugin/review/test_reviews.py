"""Saving reviews and labels from the console."""

import json
import re

import pytest
import requests

from testkit import dicom
from testkit.console import ConsoleClient
from testkit.dicom import (
    build_study,
    filter_results,
    get_conclusion_code,
    get_report_text,
)
from testkit.harness import ServiceHarness, build_destination
from tests.plugin.review.helpers import deliver_studies, list_training_labels
from tests.plugin.web.pipeline_console import serve_console


def test_save_keeps_conflicting_reviews_until_one_is_signed(
    tmp_path, bundle, pacs, database_settings
):
    with ServiceHarness(
        tmp_path, bundle, [build_destination(pacs)], **database_settings
    ).run() as harness:
        deliver_studies(harness, pacs, images := build_study())
        first, second = ConsoleClient(harness, "one"), ConsoleClient(harness, "two")
        first_page, second_page = first.open_study(1), second.open_study(1)
        labels = {0: {"mark": "other"}, 1: {"regions": [first_page.get_region(1, 0, False)]}}
        first_page.save(outcome="negative", grade="C-0", comment="first", labels=labels)
        labels = {0: {"mark": "negative"}, 2: {"mark": "negative"}}
        response = second_page.save("accept", comment="second", labels=labels)
        assert response.json()["has_disagreement"]
        assert first_page.sign().status_code == 409
        assert [
            (event["actor"], event["outcome"], event["grade"], event["comment"])
            for event in harness.get_events("study_reviewed")
        ] == [("one", "negative", "C-0", "first"), ("two", "positive", "", "second")]
        assert "Reviewers disagree" in first.open_study(1).html
        assert "Reviewers disagree" in first.get("/").text
        assert list_training_labels(harness) == ["normal"], "only the undisputed mark is a label"

        third = ConsoleClient(harness, "three")
        assert third.open_study(1).sign().status_code == 400
        assert third.get("/next").url.endswith("/studies/1")
        assert "done" in first.get("/next").url
        assert first.open_study(1).sign().ok
        signed = filter_results(pacs.wait_for_results(images[0].StudyInstanceUID, 6), "report")[-1]
        assert (get_conclusion_code(signed), "Comment: first" in get_report_text(signed)) == (
            dicom.ABSENT,
            True,
        )
        assert "second" not in get_report_text(signed)
        assert "Image 3" not in "".join(re.findall("Marked by.*", get_report_text(signed)))
        assert list_training_labels(harness) == ["other", "normal", "normal", "normal"]


def test_accept_stores_model_outcome_after_concurrent_review(harness, pacs):
    deliver_studies(harness, pacs, build_study())
    first = ConsoleClient(harness, "one")
    first.open_study(1).save(outcome="positive")
    page = first.open_study(1)
    ConsoleClient(harness, "two").open_study(1).save(outcome="negative")
    page.save("accept", outcome="positive", comment="accepted")
    saved = [(event["actor"], event["outcome"]) for event in harness.get_events("study_reviewed")]
    assert saved == [("one", "positive"), ("two", "negative"), ("one", "positive")]


@pytest.mark.parametrize("reviewer", ["one", "two"])
def test_save_after_signature_reopens_study(harness, pacs, reviewer):
    deliver_studies(harness, pacs, build_study())
    users = {name: ConsoleClient(harness, name) for name in ("one", "two")}
    users["one"].open_study(1).save("accept")
    assert users["two"].open_study(1).sign().ok, "a colleague may sign an undisputed review"
    users["one"].open_study(1).save("accept")
    assert harness.wait_for_states("reviewed")[0].signed
    users[reviewer].open_study(1).save(outcome="negative")
    assert not harness.wait_for_states("reopened")[0].signed
    assert ", signed" not in users["one"].get("/").text
    assert users[reviewer].get("/next").url.endswith("/studies/1")


def test_save_rejects_grade_that_contradicts_outcome(harness, pacs):
    deliver_studies(harness, pacs, build_study())
    page = ConsoleClient(harness).open_study(1)
    for outcome, grade in (("negative", "O-3"), ("positive", "C-0"), ("not_assessable", "C-2")):
        assert grade in page.save(outcome=outcome, grade=grade, status=400).text
    page.save("accept", grade="C-0", status=400)
    assert "OLGA stage II" in page.save(olga_stage="II", histology="negative", status=400).text
    assert "OLGIM stage 0" in page.save(olgim_stage="0", metaplasia="positive", status=400).text
    assert harness.get_events("study_reviewed") == []


def test_save_with_cleared_outcome_resets_worklist_and_labelled_count(tmp_path, pacs):
    with ServiceHarness(tmp_path, None).run() as harness:
        pacs.send_images(build_study(3), harness.port)
        harness.wait_for_states("collected")
        user, token = ConsoleClient(harness), harness.create_token("--label")

        def count_labelled():
            return requests.get(f"{harness.url}/api/frames/count", headers=token).json()["labelled"]

        user.open_study(1).save(outcome="positive", labels={0: {"mark": "other"}})
        assert (user.get_worklist(outcome="positive"), count_labelled()) == ([1], 3)
        user.open_study(1).save(outcome="")
        assert (user.get_worklist(outcome="positive"), count_labelled()) == ([], 1)


def test_save_rejects_unknown_region_grade_or_frame(harness, pacs):
    deliver_studies(harness, pacs, build_study(3), build_study(3, patient="P2"))
    page = ConsoleClient(harness).open_study(1)
    page.save(labels={0: {"regions": [page.get_region(0, 0, True) | {"x": 1}]}}, status=400)
    page.save(grade="C-9", status=422)
    page.frames[0] = "4-1"
    page.save(outcome="positive", labels={0: {"mark": "other"}}, status=404)
    assert harness.get_events("study_reviewed") == harness.get_events("frame_labelled") == []


def test_undo_restores_review_and_labels_until_saved_again_or_signed(harness, pacs):
    deliver_studies(harness, pacs, build_study(3))
    user, other = ConsoleClient(harness, "one"), ConsoleClient(harness, "two")
    page = user.open_study(1)

    def undo(response, client=user):
        return client.post("/studies/1/undo", rows=json.dumps(response.json()["rows"])).status_code

    first = page.save("accept", labels={0: {"mark": "other"}})
    assert undo(first, other) == 404
    assert (undo(first), undo(first)) == (200, 409)
    assert harness.wait_for_states("delivered")[0].reviewed_outcome is None
    assert list_training_labels(harness) == []

    page = user.open_study(1)
    page.save(outcome="negative", olga_stage="0", labels={0: {"mark": "unusable"}})
    assert undo(page.save("accept", labels={0: {"mark": "other"}})) == 200
    assert harness.get_events("review_undone")[-1]["olga_stage"] == "0"
    assert list_training_labels(harness) == ["normal", "normal"]

    last = user.open_study(1).save("accept")
    assert user.open_study(1).sign().ok
    assert undo(last) == 409


def test_save_from_stale_tab_keeps_review_of_other_tab(pipeline):
    pipeline.deliver_images(build_study())
    with serve_console(pipeline) as harness:
        user = ConsoleClient(harness)
        first_tab, second_tab = user.open_study(1), user.open_study(1)
        first_tab.save(outcome="positive")
        first_tab.save(outcome="positive", olga_stage="III")
        assert "another tab" in second_tab.save(status=409).text
        assert harness.get_events("study_reviewed")[-1]["olga_stage"] == "III"
