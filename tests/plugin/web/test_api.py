"""The JSON API, on a service without a model."""

import pytest
import requests

from testkit.console import ConsoleClient
from testkit.dicom import build_study
from testkit.harness import ServiceHarness
from testkit.processes import wait_until


@pytest.fixture
def harness(tmp_path, pacs):
    with ServiceHarness(tmp_path, None).run() as harness:
        pacs.send_images(build_study(2), harness.port)
        harness.wait_for_states("collected")
        yield harness


@pytest.fixture
def call_api(harness):
    headers = harness.create_token("--label")

    def call_api(path, method="GET", **options):
        url = f"{harness.url}/api/{path}"
        return requests.request(method, url, headers=headers, timeout=60, **options)

    return call_api


def test_get_model_without_active_model_returns_only_finding(call_api):
    model = call_api("model").json()
    assert model.pop("finding")["label"] == "atrophic"
    assert model == {"hash": None, "validated": None}


def test_put_label_keeps_omitted_field_and_advances_queue(call_api):
    assert call_api("frames/1-1/label").status_code == 404
    for label in ({"mark": "other"}, {"site": "corpus"}, {"regions": []}):
        assert call_api("frames/1-1/label", "PUT", json=label).status_code == 204
    assert call_api("frames/1-1/label").json() == {"mark": "other", "site": "corpus", "regions": []}
    assert [item["labelled"] for item in call_api("frames").json()] == [True, False]
    assert call_api("frames/next").json() == call_api("frames/2-1").json()


def test_put_label_rejects_outdated_expected_label(call_api):
    def undo_label(expected_class):
        body = {"mark": None, "expected": {"mark": expected_class}}
        return call_api("frames/1-1/label?undo=true", "PUT", json=body).status_code

    call_api("frames/1-1/label", "PUT", json={"mark": "other"})
    assert undo_label("negative") == 409
    assert call_api("frames/1-1/lease", "POST").json()["own_label"]["mark"] == "other"
    assert [undo_label("other"), undo_label("other")] == [204, 204]  # a retry is not a conflict
    assert call_api("frames/1-1/label").json()["mark"] is None


def test_put_label_with_only_site_leaves_frame_unlabelled(call_api):
    assert call_api("frames/1-1/label", "PUT", json={"site": "liver"}).status_code in (400, 422)
    assert call_api("frames/1-1/label", "PUT", json={"site": "antrum"}).status_code == 204
    assert call_api("frames/count").json() == {"images": 2, "labelled": 0}


def test_get_picture_returns_jpeg(call_api):
    assert call_api("frames/1-1/picture").content.startswith(b"\xff\xd8")


def test_start_training_without_labels_is_audited_and_fails(harness, call_api):
    assert call_api("training", "POST").status_code == 202
    assert harness.get_events("training_started") == [{"actor": "gateway", "address": "127.0.0.1"}]
    wait_until(lambda: call_api("training").json()["state"] == "failed", 120)
    assert "No study has a label" in call_api("training").json()["message"]


def test_studies_are_filtered_and_shown_with_their_review(harness, pacs, call_api):
    for patient, accession in (("P2", "A-17"), ("P3", "A-170")):
        pacs.send_images(build_study(1, patient=patient, AccessionNumber=accession), harness.port)
    harness.wait_for_states(*["collected"] * 3)
    ConsoleClient(harness).open_study(2).save(outcome="positive", olga_stage="II")
    expected_ids = {
        "accession=A-17": [2],
        "accession=a17": [],
        "patient_id=P3&state=collected": [3],
        "reviewed_outcome=positive": [2],
        "outcome=positive": [],
        "signed=false&before=3": [2, 1],
        "until=2001-01-01": [],
    }
    for query, expected in expected_ids.items():
        assert [study["id"] for study in call_api(f"studies?{query}").json()] == expected, query
    for query in ("acession=A-17", "accession=", "accession=%00", "accession=A&accession=B"):
        assert call_api(f"studies?{query}").status_code == 422, query
    assert "'patient'" in call_api("frames/1-1?patient=P2").json()["detail"]

    study = call_api("studies/2").json()
    assert (study["review"]["olga_stage"], study["reviews"]) == ("II", [study["review"]])
    assert harness.get_events("study_viewed")[-1]["actor"] == "gateway"
    assert call_api("studies/4").status_code == 404

    document = requests.get(f"{harness.url}/openapi.json").json()
    assert document["paths"]["/api/studies/{study_id}"]["get"]["security"]
    assert "/login" not in document["paths"]
