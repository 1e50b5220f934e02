"""Agreement between the model and reviewers, as the status page shows it."""

import re

from testkit.console import ConsoleClient
from testkit.dicom import (
    build_study,
)
from tests.plugin.review.helpers import deliver_studies


def test_agreement_counts_overruled_blind_reviews(harness, pacs):
    deliver_studies(harness, pacs, *(build_study(3, patient=patient) for patient in "ABCD"))
    blind, colleague = ConsoleClient(harness, "blind", "--blind"), ConsoleClient(harness)
    for study_id, outcome in enumerate(["positive"] * 2 + ["negative"] * 2, 1):
        blind.open_study(study_id).save(outcome=outcome)
    for study_id in (3, 4):
        colleague.open_study(study_id).save("accept")
    assert re.findall(r"%</b> (\d of \d)", colleague.get("/status").text) == ["2 of 2", "2 of 4"]
    assert "badge positive" not in blind.open_study(3).html
    assert blind.get("/").text.count("badge positive") == 2  # their own reviews


def test_agreement_separates_unblinded_blind_and_histology(harness, pacs):
    deliver_studies(harness, pacs, build_study(3), build_study(3, patient="P2"))
    unblinded, blind = ConsoleClient(harness), ConsoleClient(harness, "blind", "--blind")
    page = blind.open_study(1)
    assert page.results == [{}] * 3
    assert "Study reported" not in page.html
    assert "badge positive" not in page.html + blind.get("/").text
    assert blind.get_worklist(outcome="negative") == blind.get_worklist()
    page.save("accept", status=409)
    page.save(outcome="negative")
    assert blind.open_study(1).sign().status_code == 400
    unblinded.open_study(1).save(outcome="negative", histology="positive")
    unblinded.open_study(2).save("accept", histology="negative")

    assert [event["saw_machine"] for event in harness.get_events("study_reviewed")] == [
        False,
        True,
        True,
    ]
    page_text = " ".join(unblinded.get("/status").text.split())
    assert re.findall(r"%</b> (\d of \d)", page_text) == ["1 of 2", "0 of 1", "1 of 2"]
