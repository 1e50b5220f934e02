"""The status page, the navigation and logging out, in Chromium."""

import pytest
from playwright.sync_api import expect

from testkit.console import open_browser, save_screenshot
from testkit.dicom import build_study, copy_all_with
from testkit.harness import PASSWORD
from testkit.pipeline import open_pipeline
from tests.plugin.web.pipeline_console import serve_console

FULL_NAME = "Featherstonehaugh-Wolfeschlegelstein^Maximiliana Bartholomea"
LIST_CLIPPED_ELEMENTS = """() => [...document.querySelectorAll(".top *, .hold *")]
  .filter((each) => !each.matches(".top a span"))
  .filter((each) => {
    const box = each.getBoundingClientRect();
    return box.right > innerWidth || box.bottom > (each.closest(".top") ? 48 : innerHeight);
  })
  .map((each) => each.outerHTML.slice(0, 80))"""


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory, bundle):
    with open_pipeline(tmp_path_factory.mktemp("status"), bundle) as pipeline:
        yield pipeline


@pytest.fixture(scope="module")
def harness(pipeline):
    with serve_console(pipeline) as harness:
        harness.add_user("admin", "--role", "admin", "--full-name", FULL_NAME)
        yield harness


@pytest.fixture(scope="module")
def page(harness):
    with open_browser(harness, "admin") as page:
        yield page


def test_status_page_lets_admin_resolve_hold(harness, pipeline, page):
    images = build_study(
        5,
        PatientName="Wrong^<b>One</b>",
        PatientBirthDate="19500102",
        AccessionNumber="ACC1",
        IssuerOfPatientID="NORTH",
    )
    pipeline.deliver_images(images)
    copies = copy_all_with(
        images, PatientID="P2", PatientName="Right^Two", PatientBirthDate="19610304"
    )
    assert pipeline.deliver_images(copies) == ["held", "held"]

    page.get_by_role("link", name="Status").click()
    expect(page.locator("nav [aria-current]")).to_have_text("Status")
    first_side, second_side = page.locator(".sides section").all()
    for text in ("Wrong, <b>One</b>", "1950-01-02", "ACC1", "NORTH", "Already sent", "4 shown"):
        expect(first_side).to_contain_text(text)
    expect(second_side.locator("mark")).to_have_text(["P2", "1961-03-04"])
    expect(page.locator("#card")).to_contain_text("Research only")
    page.wait_for_load_state()
    for selector in (".hold img", "#card img"):
        widths = page.locator(selector).evaluate_all("all => all.map(each => each.naturalWidth)")
        assert min(widths) > 0
    for width, height in ((1920, 1080), (1366, 650)):
        page.set_viewport_size({"width": width, "height": height})
        save_screenshot(page, f"status-{width}")
        assert page.evaluate(LIST_CLIPPED_ELEMENTS) == []

    questions = []
    page.on("dialog", lambda dialog: questions.append(dialog.message))
    page.get_by_role("button", name="Keep the second").click()
    expect(page.locator("#action")).to_contain_text("Hold 1 is resolved: the second side is kept.")
    expect(page.locator("#action")).to_contain_text("(P1): The study is withdrawn.")
    expect(page.locator(".hold")).to_have_count(0)
    assert "Keep the second: Right, Two (P2), born 1961-03-04." in questions[0]
    save_screenshot(page, "status-resolved")
    assert pipeline.run_until_idle() == ["withdrawn", "delivered"]
    assert {event["actor"] for event in harness.get_events("hold_resolved")} == {"admin"}


def test_logout_from_old_tab_ends_session_and_history(harness, page):
    page.goto(f"{harness.url}/status?hold=1")
    page.goto(f"{harness.url}/unknown")
    save_screenshot(page, "error")
    new_tab = page.context.new_page()
    new_tab.goto(f"{harness.url}/login")
    new_tab.get_by_label("Name").fill("admin")
    new_tab.get_by_label("Password").fill(PASSWORD)
    new_tab.get_by_role("button", name="Log in").click()
    new_tab.get_by_role("heading", name="Worklist").wait_for()

    for tab in (page, new_tab):  # the first has a stale token, and the second then has no session
        tab.get_by_role("button", name="Log out").click()
        expect(tab).to_have_url(f"{harness.url}/login")
        tab.go_back()
        expect(tab.get_by_role("button", name="Log out")).to_have_count(0)
    page.go_back()
    page.get_by_label("Name").fill("admin")
    page.get_by_label("Password").fill(PASSWORD)
    page.get_by_role("button", name="Log in").click()
    expect(page.get_by_role("heading", name="Status")).to_be_visible()
    expect(page).to_have_url(f"{harness.url}/status?hold=1")
