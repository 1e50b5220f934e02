"""Audit events for views of a study."""

import requests

from testkit.console import ConsoleClient
from testkit.dicom import (
    build_study,
)
from tests.plugin.review.helpers import deliver_studies


def test_auditor_records_page_image_and_result_views(harness, pacs):
    deliver_studies(harness, pacs, build_study(3))
    first, second = ConsoleClient(harness, "one"), ConsoleClient(harness, "two")
    token = harness.create_token("--label")
    first.open_study(1)
    assert first.get("/frames/1-1.jpg").headers["Cache-Control"] == "no-store"
    second.get("/frames/2-1.jpg")
    requests.put(f"{harness.url}/api/frames/1-1/label", json={"mark": "other"}, headers=token)
    requests.get(f"{harness.url}/api/frames/1-1/result", headers=token)
    requests.put(f"{harness.url}/api/frames/2-1/label", json={"mark": "other"}, headers=token)
    assert [(event["actor"], event["what"]) for event in harness.get_events("study_viewed")] == [
        ("one", "page"),
        ("two", "pictures"),
        ("gateway", "result of 1-1"),
    ]
    assert [event["saw_machine"] for event in harness.get_events("frame_labelled")] == [False, True]
