"""From no model to a signed report, through Chromium, MONAI Label and Orthanc.

It is one test, in steps, because starting MONAI Label and training are slow.
"""

import io
import json

import pytest
import requests
from PIL import Image
from playwright.sync_api import expect
from sqlalchemy import update

from plugin.database.tables import Lease, Study, StudyState, UserSession, get_utc_now
from testkit import dicom
from testkit.console import open_browser, press_key, save_review, save_screenshot
from testkit.dicom import build_study, filter_results, get_conclusion_code, get_frame_pixels
from testkit.harness import PASSWORD, ServiceHarness
from testkit.monai_label import (
    ReviewPage,
    create_client,
    open_user_session,
    run_monai_label,
    save_label,
)
from testkit.processes import ANY_FRAME, is_listening, wait_until

# Presses 4 at 0.3 s after the next frame appears. The page times it, not Playwright.
PRESS_KEY_ON_NEXT_FRAME = """() => new MutationObserver((_, observer) => {
    observer.disconnect();
    const event = () => new KeyboardEvent("keydown", {key: "4", bubbles: true});
    setTimeout(() => document.body.dispatchEvent(event()), 300);
}).observe(document.querySelector("#stage .viewport"), {childList: true})"""


def build_patient_study(number, count=3):
    frames = [get_frame_pixels(6 * number + n, positive=number % 2 == 0) for n in range(count)]
    return build_study(frames=frames, patient=f"P{number}")


def assert_authorisation(harness, url, token):
    def get_status(method, path, headers=token, **options):
        return requests.request(method, url + path, headers=headers, **options).status_code

    assert not is_listening(int(url.rsplit(":", 1)[1]), "127.0.0.2")
    for path in ("/info/", "/datastore/?output=all", "/datastore/image?image=1-1", "/train/"):
        assert (
            get_status("GET", path, {})
            == get_status("GET", path, {"Authorization": "Bearer x"})
            == 401
        )
    assert get_status("GET", "/info/", harness.create_token("--read", name="reader")) == 403
    assert get_status("GET", "/info/", token | {"Origin": "http://127.0.0.1:1"}) == 403
    for method, path in (
        ("PUT", "/model/antrum"),
        ("GET", "/logs/"),
        ("DELETE", "/datastore/image"),
    ):
        assert get_status(method, path) == 403
    local_path = str(harness.config)
    assert get_status("GET", "/datastore/image", params={"image": local_path}) == 404
    assert (
        get_status(
            "POST", "/infer/antrum?image=1-1", data={"params": json.dumps({"image": local_path})}
        )
        == 404
    )
    for query, label in (
        ("&tag=original", b'{"label": "normal"}'),
        ("", b'{"label": "x"}'),
        ("", b"["),
    ):
        assert (
            get_status("PUT", f"/datastore/label?image=1-1{query}", files={"label": label}) == 400
        )


def assert_session_authorisation(url):
    session = open_user_session(url, "reviewer")

    def get_status(method, path, **headers):
        return session.request(method, url + path, headers=headers).status_code

    response = session.get(f"{url}/info/", headers={"Origin": url})
    assert set(response.json()["strategies"]) == {"doubt", "random", "site_balanced"}
    assert not [name for name in response.headers if name.lower().startswith("access-control")]
    assert "default-src 'self'" in requests.get(url).headers["Content-Security-Policy"]
    for headers in ({"Origin": "http://127.0.0.1:1"}, {"Sec-Fetch-Site": "same-site"}):
        assert get_status("GET", "/info/", **headers) == 403
        assert get_status("POST", "/review/session", **headers) == 403
    assert get_status("GET", "/", Host="rebound.example") == 421
    assert get_status("POST", "/activelearning/random", **{"X-CSRF-Token": "other"}) == 401
    assert get_status("GET", "/info/", **{"X-CSRF-Token": "other"}) == 401
    for method, path in (
        ("POST", "/train/antrum"),  # a reviewer is not an admin
        ("POST", "/train/antrum?run_sync=false"),
        ("POST", "/train/"),
        ("GET", "/train/"),
        ("PUT", "/model/antrum"),
    ):
        assert get_status(method, path) == 403
    login = {"name": "reviewer", "password": f"not {PASSWORD}"}
    assert requests.post(f"{url}/review/session", login).status_code == 401


def list_page_labels(harness, event_type="frame_labelled"):
    return [event for event in harness.get_events(event_type) if event["actor"] == "reviewer"]


def assert_page_corrects_and_undoes_label(harness, review_page):
    page = review_page.page
    frame_id = review_page.wait_for_frame()
    expect(page.locator("#prediction b")).to_contain_text("%")
    expect(page.locator("#stage .contour")).to_be_hidden()
    review_page.press_keys("s", "c", "r", "ArrowRight", "ArrowDown", "Space")
    expect(page.locator("#stage .region.labelled")).to_have_count(1)
    save_screenshot(page, "label-regions")

    page.context.set_offline(True)
    review_page.press_keys("3")
    expect(page.locator("#error")).to_contain_text("is not saved")
    review_page.assert_fits_viewport()
    save_screenshot(page, "label-error")
    review_page.press_keys("n")
    expect(page.locator("#error")).to_contain_text("is not skipped")
    page.context.set_offline(False)
    with harness.database.begin_write() as session:
        session.execute(update(UserSession).values(expires_at=get_utc_now()))
    review_page.press_keys("3")
    expect(page.locator("#stage")).to_be_hidden()
    review_page.log_in("reviewer")
    review_page.wait_for_status(f"Saved frame {frame_id}")
    (event,) = list_page_labels(harness)
    assert (event["mark"], event["site"], len(event["regions"])) == ("other", "antrum", 1)

    assert review_page.wait_for_frame() != frame_id
    page.locator("#site").focus()
    review_page.press_keys("ArrowDown", "ArrowDown")
    expect(page.locator("#site")).to_have_value("corpus")
    page.locator("#site").blur()
    review_page.press_keys("u")
    expect(page.locator("#error")).to_contain_text("unsaved corrections")
    review_page.press_keys("u")
    review_page.wait_for_status("Undid")
    assert review_page.wait_for_frame() == frame_id
    (event,) = list_page_labels(harness, "frame_label_undone")
    assert (event["mark"], event["site"], event["regions"]) == (None, None, [])

    review_page.press_keys("r", "n")
    review_page.wait_for_status("Skipped")
    assert review_page.wait_for_frame() != frame_id


def update_study(harness, study_id, **values):
    with harness.database.begin_write() as session:
        session.execute(update(Study).filter_by(id=study_id).values(**values))


def assert_page_reports_concurrent_changes(harness, review_page, url, frame_id):
    """Change the frame on screen, which is the last unlabelled one, from outside the page."""
    page = review_page.page
    assert review_page.wait_for_frame() == frame_id
    study_id = int(page.locator("#frame-details").inner_text().split()[1])
    with harness.database.begin_read() as session:
        state = session.get(Study, study_id).state
    update_study(harness, study_id, state=StudyState.WITHDRAWN)
    review_page.press_keys("4")
    expect(page.locator("#placeholder")).to_contain_text("can no longer be labelled")
    expect(page.locator("#stage img")).to_be_hidden()
    update_study(harness, study_id, state=state)
    review_page.wait_for_frame("empty")
    review_page.press_keys("g")
    review_page.wait_for_frame()

    update_study(harness, study_id, held=True)
    review_page.press_keys("4")
    expect(page.locator("#warning")).to_contain_text("Its study is held")
    review_page.wait_for_frame("empty")
    review_page.assert_fits_viewport()
    save_screenshot(page, "label-warning")
    update_study(harness, study_id, held=False)

    admin_session = open_user_session(url, "admin")
    label_url = f"{url}/datastore/label?image={frame_id}"
    admin_session.put(label_url, files={"label": b'{"label": "other"}'}).raise_for_status()
    review_page.press_keys("u")
    expect(page.locator("#error")).to_contain_text("since saved another label")
    admin_session.put(label_url, files={"label": b'{"label": null}'}).raise_for_status()


def assert_other_tab_follows_logout_and_login(review_page, url):
    """Replace the admin's login with the blind reviewer's, while a second tab shows a frame."""
    page = review_page.page
    other_page = page.context.new_page()
    other_page.goto(url)
    expect(other_page.locator("#prediction b")).to_contain_text("%")
    page.get_by_role("button", name="Log out").click()
    expect(other_page.locator("#review")).to_be_hidden()
    review_page.log_in("blind")
    expect(other_page.locator("#prediction")).to_contain_text("hidden from you")
    other_page.close()


def label_remaining_frames(harness, review_page, frame_count):
    """Label `frame_count` frames by keyboard. The last is the one that was skipped."""
    page = review_page.page
    patient_ids = {summary.id: summary.patient_id for summary in harness.get_studies()}
    expected_classes = []
    for index in range(frame_count):
        if index == frame_count - 1:
            review_page.wait_for_frame("empty")
            review_page.press_keys("k")
        frame_id = review_page.wait_for_frame()
        study_id = int(page.locator("#frame-details").inner_text().split()[1])
        label_class = ("positive", "negative")[int(patient_ids[study_id][1:]) % 2]
        expected_classes.append(label_class)
        is_prediction_right = label_class in page.locator("#accept").inner_text()
        key = "a" if is_prediction_right else {"positive": "1", "negative": "2"}[label_class]
        if index in (6, 12):
            review_page.press_keys("m")  # the next sampling strategy
        if index == 3:
            save_screenshot(page, "label")
        page.keyboard.down(key)
        review_page.wait_for_status(f"Saved frame {frame_id}")
        if index == 0:  # neither auto-repeat nor a tap as the next frame appears may label it
            review_page.wait_for_frame()
            page.keyboard.down(key)
        page.keyboard.up(key)
        if index == 0:
            page.evaluate(PRESS_KEY_ON_NEXT_FRAME)
    review_page.wait_for_frame("empty")
    expect(page.locator("#progress")).to_contain_text("38 of 38 images labelled · 20 by you")
    events = list_page_labels(harness)[1:]
    assert [event["mark"] for event in events] == expected_classes
    assert len({event["instance_uid"] for event in events}) == frame_count
    assert all(event["saw_machine"] for event in events)


def train_from_page(harness, review_page):
    page = review_page.page
    review_page.press_keys("t")
    expect(page.get_by_text("Only an admin")).to_be_visible()
    review_page.press_keys("Escape")
    page.get_by_role("button", name="Log out").click()
    review_page.log_in("admin")
    review_page.wait_for_frame("empty")
    review_page.press_keys("t", "Tab", "Enter")
    expect(page.locator("#training-state")).to_contain_text("started by admin", timeout=60_000)
    expect(page.locator("#training-state")).not_to_contain_text("is running", timeout=600_000)
    expect(page.locator("#training-state")).to_contain_text("Candidate 2 is ready")
    expect(page.locator("#comparison th")).to_have_text(["", "Candidate", "Active model"])
    expect(page.locator("#comparison-summary")).to_contain_text("Held out: 2 patients")
    save_screenshot(page, "label-training")
    review_page.assert_fits_viewport()
    review_page.press_keys("Escape")
    assert harness.get_events("training_started")[-1] == {"actor": "admin", "address": "127.0.0.1"}
    candidate = harness.get_events("model_added")[-1]
    assert candidate["actor"] == "admin"
    assert candidate["model"][:12] in harness.run_command("model", "list")


def assert_blind_page_shows_no_prediction(harness, review_page, url, frame_id):
    page = review_page.page
    assert review_page.wait_for_frame() == frame_id
    expect(page.locator("#prediction")).to_contain_text("hidden from you")
    expect(page.locator("#strategy option")).to_have_text(["Random", "Site-balanced"])
    save_screenshot(page, "label-blind")
    session = open_user_session(url, "blind")
    for path in (f"/infer/antrum?image={frame_id}", "/activelearning/doubt"):
        assert session.post(url + path).status_code == 403
    overridden = session.post(f"{url}/activelearning/random", json={"strategy": "doubt"})
    assert overridden.status_code == 403
    assert session.get(f"{url}/datastore/label?label=20-1&tag=final").status_code == 404
    assert session.get(f"{url}/info/").json()["train_stats"] == {"antrum": {}}
    review_page.press_keys("a", "4")
    review_page.wait_for_frame("empty")
    event = harness.get_events("frame_labelled")[-1]
    assert (event["actor"], event["mark"], event["saw_machine"]) == ("blind", "unusable", False)
    page.get_by_role("button", name="Log out").click()
    expect(page.get_by_label("Password")).to_be_visible()


@pytest.mark.install
def test_learning_loop_goes_from_no_model_to_signed_report(tmp_path, orthanc):
    listener = {"port": orthanc.antrum_port, "quiet_seconds": 2}
    harness = ServiceHarness(tmp_path, None, [orthanc.destination], listener)
    harness.add_user("reviewer", "--full-name", "Reviewer^First")
    harness.add_user("admin", "--role", "admin")
    harness.add_user("blind", "--blind")
    token = harness.create_token("--label", name="researcher")
    with (
        orthanc.run(tmp_path),
        harness.run(),
        run_monai_label(harness) as url,
        open_browser(harness, other_urls=[url]) as page,
    ):
        collected = [build_patient_study(number) for number in range(6)]
        orthanc.send_to_antrum([image for images in collected for image in images])
        harness.wait_for_states(*["collected"] * 6)
        study_id_by_patient = {summary.patient_id: summary.id for summary in harness.get_studies()}
        assert_authorisation(harness, url, token)
        assert_session_authorisation(url)
        label_client = create_client(url, token, tmp_path)
        label_client.train_start("antrum", {})
        wait_until(lambda: label_client.train_status()["status"] in ("DONE", "ERROR"), 300)
        assert label_client.train_status()["status"] == "ERROR"
        training_status = label_client.info()["train_stats"]["antrum"]
        assert "No study has a label" in training_status["message"]

        for number in (0, 1, 2):
            page.goto(f"{harness.url}/studies/{study_id_by_patient[f'P{number}']}")
            page.keyboard.press("px"[number % 2])
            save_review(page)
        assert len(label_client.datastore()["objects"]) == 18
        label_by_study = {
            study_id_by_patient[f"P{n}"]: ("atrophic", "normal")[n % 2] for n in (3, 4, 5)
        }
        while sample := label_client.next_sample("doubt", {}):
            last_frame_id = sample["id"]
            save_label(label_client, last_frame_id, label_by_study[sample["study"]], tmp_path)
        assert [event["actor"] for event in harness.get_events("frame_labelled")] == [
            "researcher"
        ] * 9
        assert label_client.info()["datastore"]["completed"] == 18

        (tmp_path / "site.json").write_text(json.dumps({"site": "corpus"}))
        label_client.save_label("1-1", str(tmp_path / "site.json"))
        assert harness.get_events("frame_labelled")[-1]["site"] == "corpus"

        unlabelled = [build_patient_study(number, count=4) for number in range(7, 12)]
        orthanc.send_to_antrum([image for images in unlabelled for image in images])
        harness.run_command("train", "--reviewed", "--no-evaluate", *ANY_FRAME)
        assert {summary.outcome for summary in harness.get_studies()} == {None}
        wait_until(lambda: [s.state for s in harness.get_studies()[6:]] == ["collected"] * 5)
        harness.run_command("model", "activate", "1")
        wait_until(lambda: all(summary.outcome for summary in harness.get_studies()))

        review_page = ReviewPage(page)
        page.set_viewport_size({"width": 1366, "height": 650})
        page.goto(url)  # the console's login covers it
        assert_page_corrects_and_undoes_label(harness, review_page)
        label_remaining_frames(harness, review_page, frame_count=20)
        train_from_page(harness, review_page)  # the candidate inherits the scope of model 1
        save_label(label_client, last_frame_id, None, tmp_path)  # returns it to the queue
        with harness.database.begin_write() as session:
            session.execute(update(Lease).values(expires_at=get_utc_now()))
        review_page.press_keys("g")
        assert_page_reports_concurrent_changes(harness, review_page, url, last_frame_id)
        assert_other_tab_follows_logout_and_login(review_page, url)
        assert_blind_page_shows_no_prediction(harness, review_page, url, last_frame_id)
        page.goto(harness.url)
        review_page.log_in("reviewer")
        page.get_by_role("heading", name="Worklist").wait_for()
        assert "Held out: 2 patients" in harness.run_command("model", "compare", "2")
        harness.run_command("model", "activate", "2")
        assert label_client.info()["train_stats"]["antrum"]["active"]

        orthanc.send_to_antrum(new_images := build_patient_study(6, count=6))
        study_uid = new_images[0].StudyInstanceUID
        assert (
            get_conclusion_code(filter_results(orthanc.wait_for_results(study_uid), "report")[0])
            == dicom.ATROPHY
        )
        image_id = label_client.next_sample("doubt", {})["id"]
        results = {
            i: json.loads(label_client.infer("antrum", i, {})[1])
            for i in [f"{n}-1" for n in range(39, 45)]
        }
        assert image_id == min(results, key=lambda i: abs((results[i]["probability"] or 9) - 0.5))
        api_result = requests.get(
            f"{harness.url}/api/frames/{image_id}/result", headers=token
        ).json()
        prediction = [{"idx": 1, "label": "atrophic", "score": api_result["probability"]}]
        assert results[image_id] == api_result | {"prediction": prediction}
        image_bytes = requests.get(f"{url}/datastore/image?image={image_id}", headers=token).content
        assert Image.open(io.BytesIO(image_bytes)).size == (
            new_images[0].Columns,
            new_images[0].Rows,
        )

        page.goto(f"{harness.url}/?search=P6")
        press_key(page, "n")
        page.keyboard.press("x")
        save_review(page)
        page.get_by_role("button", name="Sign…").click()
        page.get_by_role("button", name="Sign and send").click()
        expect(page.get_by_role("status")).to_contain_text("Signed")
        signed = filter_results(orthanc.wait_for_results(study_uid, 6), "report")[-1]
        assert (signed.VerificationFlag, get_conclusion_code(signed)) == ("VERIFIED", dicom.ABSENT)
        assert signed.VerifyingObserverSequence[0].VerifyingObserverName == "Reviewer^First"
        assert not any(orthanc.get_results(images[0].StudyInstanceUID) for images in collected)
    assert "monai-label-training" not in harness.run_command("token", "list")
