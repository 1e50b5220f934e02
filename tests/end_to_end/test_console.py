"""The study page in Chromium. The tests share one service, and each has studies of its own."""

import io
import re

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from plugin.demo.pacs import EmbeddedPacs
from testkit.console import ConsoleClient, open_browser, press_key, save_review, save_screenshot
from testkit.dicom import (
    build_study,
    burn_in_patient_checksum,
    filter_results,
    get_frame_pixels,
    get_report_text,
)
from testkit.harness import ServiceHarness, build_destination
from testkit.processes import wait_until

MARKUP = "<b>x</b><script>alert(1)</script>"
LIST_CLIPPED_ELEMENTS = """() => [
  ...[document.documentElement, ...document.querySelectorAll("aside, #overview, dialog[open]")]
    .filter((box) => box.scrollHeight > box.clientHeight || box.scrollWidth > box.clientWidth),
  ...[...document.querySelectorAll("main :is(button, select, textarea, .notice)")]
    .filter((each) => each.getBoundingClientRect().bottom > innerHeight),
].map((each) => each.outerHTML.slice(0, 80))"""
CLICK_TWICE = """(button) => {
  let submissionCount = 0;
  addEventListener("submit", (event) => (submissionCount += !event.defaultPrevented));
  button.click();
  button.click();
  return submissionCount;
}"""


@pytest.fixture(scope="module")
def pacs():
    with EmbeddedPacs() as pacs:
        yield pacs


@pytest.fixture(scope="module")
def harness(tmp_path_factory, bundle, pacs):
    directory = tmp_path_factory.mktemp("console")
    with ServiceHarness(directory, bundle, [build_destination(pacs)]).run() as harness:
        harness.add_user()
        yield harness


@pytest.fixture(scope="module")
def page(harness):
    with open_browser(harness) as page:
        page.set_viewport_size({"width": 1366, "height": 650})
        yield page


@pytest.fixture
def deliver_study(harness, pacs):
    """A function that sends the images of a study, and returns its ID once it is delivered."""

    def deliver(images):
        def find_study_id():
            key = images[0].StudyInstanceUID, "delivered"
            studies = harness.get_studies()
            return next((each.id for each in studies if (each.study_uid, each.state) == key), None)

        pacs.send_images(images, harness.port)
        wait_until(find_study_id)
        return find_study_id()

    return deliver


def build_exam(patient, positive_flags, **attributes):
    """Return a study with distinct frames. A flag of None gives a frame that is too dark."""
    frames = [
        burn_in_patient_checksum(
            get_frame_pixels(index % 3, bool(flag)) // (6 if flag is None else 1),
            f"{patient} {index} {attributes}",
        )
        for index, flag in enumerate(positive_flags)
    ]
    return build_study(frames=frames, patient=patient, **attributes)


def capture_stage(page):
    """Return a screenshot of the viewer's #stage element, once it has loaded."""
    expect(page.locator("#stage")).not_to_have_class(re.compile("loading"))
    return np.asarray(Image.open(io.BytesIO(page.locator("#stage").screenshot()))).astype(int)


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def get_tile(page, number):
    return page.locator(f"[data-name='Image {number}']")


def list_numbers(page, selector):
    """Return the numbers of the tiles that match `selector`, in the order of the page."""
    return [int(text.split()[0]) for text in page.locator(f"{selector} .number").all_inner_texts()]


def test_overview_shows_whole_exam_in_instance_order_and_steps_through_positives(
    harness, page, deliver_study
):
    flags = [
        True if number in (7, 66) else None if number == 3 else False for number in range(1, 71)
    ]
    page.goto(f"{harness.url}/studies/{deliver_study(build_exam('LONG', flags)[::-1])}")
    assert sorted(list_numbers(page, ".tile")) == list(range(1, 71))
    for group in page.locator(".site-group").all():
        numbers = list_numbers(group, ".tile")
        assert numbers == sorted(numbers)
    assert page.evaluate(LIST_CLIPPED_ELEMENTS) == []
    save_screenshot(page, "overview")

    page.keyboard.press("l")
    assert sorted(list_numbers(page, ".tile:visible")) == [7, 66]
    page.keyboard.press("l")
    assert list_numbers(page, ".tile:visible") == [3]
    expect(page.locator("#selection")).to_contain_text("Declined: too dark")
    names = []
    for _ in range(3):
        page.keyboard.press("j")
        names.append(page.locator("#frame-name").inner_text())
    assert set(names) == {"Image 7", "Image 66"}
    assert names[0] == names[2]

    clean_frame = capture_stage(page)
    expect(page.locator("#stage .heat-map")).to_be_hidden()
    page.keyboard.press("h")
    assert np.abs(clean_frame - capture_stage(page)).mean() > 3
    press_keys(page, "h", "c")
    expect(page.locator("#stage .contour")).to_be_visible()
    assert page.evaluate(LIST_CLIPPED_ELEMENTS) == []

    page.keyboard.press("Escape")
    page.locator(".tile").nth(10).click()
    page.locator(".tile").nth(12).click(modifiers=["Shift"])
    press_keys(page, "Shift+ArrowRight", "4")
    save_review(page)
    page.reload()
    assert list_numbers(page, ".tile:has(.unusable)") == list_numbers(page, ".tile")[10:14]


def test_review_survives_failed_and_slow_saves_and_is_signed_as_confirmed(
    harness, pacs, page, deliver_study
):
    images = build_exam("MIXED", [True, True, False, False, None], PatientName=MARKUP)
    study_id = deliver_study(images)
    page.goto(f"{harness.url}/studies/{study_id}")
    expect(page.locator(".heading h1").first).to_have_text(MARKUP)
    for key in "sd":
        page.wait_for_timeout(1600 * (key == "d"))
        page.keyboard.press(key)
        expect(page.get_by_role("alert")).to_contain_text("Nothing to save")

    get_tile(page, 2).dblclick()
    page.keyboard.press("r")
    page.locator("#stage circle").first.click()
    page.keyboard.press("Escape")
    get_tile(page, 4).click()
    page.get_by_label("Site of the selected").select_option("duodenum")
    page.keyboard.press("3")
    for label, value in {"Kimura": "C-2", "OLGA": "II", "H. pylori": "negative"}.items():
        page.get_by_label(label).focus()
        page.get_by_label(label).select_option(value)
        press_keys(page, "p", "ArrowDown", "ArrowUp", "End", "o")
        expect(page.get_by_label(label)).to_have_value(value)
    page.get_by_role("radio", name="Positive").click()
    press_keys(page, "ArrowDown", "Enter", "Escape", "Escape")
    expect(page.get_by_role("radio", name="Positive")).to_be_checked()
    expect(page.get_by_role("button", name="Accept")).to_be_disabled()
    page.get_by_label("Comment").press_sequentially(f"a {MARKUP}</textarea>")
    page.keyboard.press("Escape")

    page.context.set_offline(True)
    page.keyboard.press("s")
    expect(page.get_by_role("alert")).to_contain_text("Not saved")
    assert page.evaluate(LIST_CLIPPED_ELEMENTS) == []
    page.context.set_offline(False)

    def mark_frame_during_request(route):
        get_tile(page, 3).click(modifiers=["Control"])
        get_tile(page, 3).click()
        page.keyboard.press("2")
        route.continue_()

    page.route("**/review", mark_frame_during_request, times=1)
    page.keyboard.press("d")
    expect(page.get_by_role("alert")).to_contain_text("not saved yet")
    expect(page.get_by_role("button", name="Sign…")).to_be_disabled()
    save_review(page)
    expect(page.locator("#frame-name")).to_have_text("Image 3")
    labels = harness.get_events("frame_labelled")[-3:]
    assert [(each["mark"], each["site"], len(each["regions"])) for each in labels] == [
        (None, None, 1),
        ("other", "duodenum", 0),
        ("negative", None, 0),
    ]
    page.keyboard.press("y")
    expect(page.locator("#reviews")).to_contain_text(f"a {MARKUP}</textarea>")
    page.keyboard.press("Escape")

    page.get_by_role("button", name="Sign…").click()
    for text in (MARKUP, "MIXED", "grade C-2, histology positive, OLGA II", "image 3", "PACS"):
        expect(page.locator("#signing")).to_contain_text(text)
    assert page.evaluate(LIST_CLIPPED_ELEMENTS) == []
    save_screenshot(page, "signing")
    assert page.get_by_role("button", name="Sign and send").evaluate(CLICK_TWICE) == 1
    expect(page.get_by_role("status")).to_contain_text("Signed")
    signed = filter_results(pacs.wait_for_results(images[0].StudyInstanceUID, 6), "report")[-1]
    assert "OLGA stage: II. H. pylori: negative." in get_report_text(signed)
    blind_user = ConsoleClient(harness, "blind-after-signing", "--blind")
    assert not re.findall("was signed|Sign again", blind_user.open_study(study_id).html)


def test_accept_ignores_second_tap_and_can_be_undone(harness, page, deliver_study):
    study_ids = [
        deliver_study(build_exam(f"TAP{index}", [True] * 3, PatientName=f"Tap^Number{index}"))
        for index in range(2)
    ]

    def list_outcomes():
        return [each.reviewed_outcome for each in harness.get_studies() if each.id in study_ids]

    page.clock.install()  # so that a slow machine cannot make the second tap a late one
    page.goto(f"{harness.url}/studies/{study_ids[0]}?search=Tap", wait_until="networkidle")
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 5)
    press_key(page, "a")
    for _ in range(8):
        page.clock.run_for(300)
        page.keyboard.press("a")
    page.clock.resume()
    expect(page.get_by_role("alert")).to_contain_text("Tap, Number1 has only just opened")
    expect(page.locator("#last-save")).to_contain_text("Saved: Tap, Number0 (ID TAP0), positive")
    assert list_outcomes() == ["positive", None]
    press_key(page, "b")
    expect(page.get_by_role("status")).to_contain_text("undone")
    expect(page.locator(".heading h1").first).to_have_text("Tap, Number0")
    assert list_outcomes() == [None, None]


def test_review_handles_full_screen_late_image_and_key_during_save(harness, page, deliver_study):
    images = build_exam("LATE", [True] * 4, PatientName="Late^Image")
    study_id = deliver_study(images[:3])
    page.goto(f"{harness.url}/studies/{study_id}?search=Late")
    press_keys(page, "g", "l", "l")
    expect(page.locator("#no-frames")).to_be_visible()
    press_keys(page, "l", "f", "p")
    heading = page.locator("#full-screen-heading")
    expect(heading).to_be_visible()
    expect(heading).to_have_text("Late, Image LATE Your conclusion: positive")
    page.keyboard.press("f")

    deliver_study(images[3:])
    page.keyboard.press("a")
    expect(page.get_by_role("alert")).to_contain_text("have changed since this page was opened")

    def press_next_during_request(route):
        page.keyboard.press("d")
        route.continue_()

    page.reload()
    page.route("**/review?*", press_next_during_request, times=1)
    press_keys(page, "1", "s")
    expect(page.locator("#last-save")).to_contain_text("Already saved: Late, Image")


def test_study_page_explains_shortfall_and_lists_only_same_patients_exams(
    harness, page, deliver_study
):
    patient = {"PatientName": "Same^Person", "PatientBirthDate": "19500102"}
    earlier_id = deliver_study(build_exam("SHARED", [True] * 3, StudyDate="20200304", **patient))
    for change in ({"PatientName": "Other^Name"}, {"PatientBirthDate": "19610708"}):
        deliver_study(build_exam("SHARED", [True], StudyDate="20210101", **patient | change))
    study_id = deliver_study(build_exam("SHARED", [True, None, None], **patient))
    colleague = ConsoleClient(harness, "colleague")
    colleague.open_study(earlier_id).save(outcome="positive", olga_stage="III")
    colleague.open_study(study_id).save("accept", comment="remark " * 500)

    page.goto(f"{harness.url}/studies/{study_id}")
    conclusion = page.locator("#conclusion")
    expect(conclusion).to_contain_text("1 of 3 images could be assessed; a conclusion needs at")
    expect(conclusion).to_contain_text("least 3. Declined: too dark (2).")
    expect(page.locator("#other-exams a")).to_have_text(["2020-03-04"])
    expect(page.locator("#other-exams")).to_contain_text("OLGA III")
    assert page.evaluate(LIST_CLIPPED_ELEMENTS) == []
    save_screenshot(page, "not-assessable")

    blind_html = ConsoleClient(harness, "blind", "--blind").open_study(study_id).html
    assert "2020-03-04" in blind_html
    assert not re.findall(r"badge|checked|OLGA III|too dark|remark|eclined", blind_html)


def test_withdrawn_study_explains_itself_and_has_no_review_form(harness, page, deliver_study):
    study_id = deliver_study(images := build_exam("WRONG", [True] * 3))
    harness.run_command("withdraw", "--study", images[0].StudyInstanceUID)
    page.goto(f"{harness.url}/studies/{study_id}")
    expect(page.locator("#withdrawal")).to_contain_text("do not belong to this patient")
    expect(page.locator("#review, #signing, [data-label-class]")).to_have_count(0)
    press_keys(page, "a", "1", "g")
    expect(page.locator("#stage img")).to_be_visible()
