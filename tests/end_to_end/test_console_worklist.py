"""The worklist in Chromium."""

import re

import pytest
from playwright.sync_api import expect

from testkit.console import ConsoleClient, open_browser, press_key, save_screenshot
from testkit.pipeline import open_pipeline
from testkit.worklist import receive_exam
from tests.plugin.web.pipeline_console import serve_console

NAMES = ("Sørensen^Åse", "Nguyễn^Đức", "O'Brien^Seán", "Yildiz^Ipek")
PAGE_SIZE = 8
FIND_CLIPPED_ELEMENTS = """() => [...document.querySelectorAll("main *")]
    .filter((element) => element.getBoundingClientRect().right > innerWidth
        || element.matches("td") && element.scrollWidth > element.clientWidth)
    .map((element) => element.outerHTML)"""


@pytest.fixture(scope="module")
def page(tmp_path_factory, bundle):
    """A browser on a worklist of two pages, with 12 exams by its user and one by others."""
    with (
        pytest.MonkeyPatch.context() as monkeypatch,
        open_pipeline(tmp_path_factory.mktemp("worklist"), bundle) as pipeline,
        serve_console(pipeline) as harness,
    ):
        monkeypatch.setattr("plugin.review.worklist.PAGE_SIZE", PAGE_SIZE)
        for index in range(12):
            receive_exam(
                pipeline,
                (0.02, 0.98, 0.5)[index % 3],
                f"00410{index:02}",
                PatientName=NAMES[index % len(NAMES)],
                PatientBirthDate="19540312",
                StudyDate="20260304",
                AccessionNumber=f"E26-00{index:02}",
                PerformingPhysicianName="Berg^Anna",
            )
        long_values = {"PatientName": "W" * 60, "AccessionNumber": "W" * 16}
        receive_exam(pipeline, 0.5, "8" * 60, OperatorsName=["Roy^Ben", "M" * 60], **long_values)
        pipeline.run_until_idle()
        pipeline.save_review(13)
        ConsoleClient(harness).open_study(13).save(outcome="positive")  # the widest badge
        harness.add_user("anna", "--full-name", "Berg^Anna")
        with open_browser(harness, "anna") as page:
            yield page


def open_worklist(page, query=""):
    page.goto(re.match(r"http://[^/]+/", page.url)[0] + query)


@pytest.mark.parametrize(("width", "height"), [(1920, 1080), (1366, 650)])
def test_worklist_shows_every_column_within_window(page, width, height):
    page.set_viewport_size({"width": width, "height": height})
    open_worklist(page)
    save_screenshot(page, f"worklist-{width}")
    expect(page.locator("#total")).to_have_text(re.compile(r"1.8 of 13 studies"))
    expect(page.locator("tbody tr").last).to_contain_text(
        re.compile(r"1954-03-12.*2026-03-04\s+Berg, Anna", re.DOTALL)
    )
    assert page.evaluate(FIND_CLIPPED_ELEMENTS) == []


def open_second_page_of_own_exams(page):
    open_worklist(page)
    with page.expect_navigation():
        page.get_by_label("Mine").check()
    with page.expect_navigation():
        page.get_by_role("link", name="Next page").first.click()


def test_return_from_study_keeps_page_and_filter(page):
    open_second_page_of_own_exams(page)
    with page.expect_navigation():
        page.locator("a.row").first.click()
    press_key(page, "w")
    expect(page.locator("#total")).to_have_text(re.compile(r"9.12 of 12 matching studies"))


def test_navigation_link_returns_to_page_and_filter(page):
    open_second_page_of_own_exams(page)
    with page.expect_navigation():
        page.locator("a.row").first.click()
    page.locator("header nav").get_by_role("link", name="Worklist").click()
    expect(page.locator("#total")).to_have_text(re.compile(r"9.12 of 12 matching studies"))


def test_skip_key_visits_each_matching_study_once(page):
    open_worklist(page, "?search=sorensen&page=9")
    visited_urls = set()
    for _ in range(3):
        press_key(page, "n")
        visited_urls.add(page.url)
    press_key(page, "n")
    expect(page.locator("main")).to_contain_text("You skipped 3 studies.")
    assert len(visited_urls) == 3
    press_key(page, "n")
    assert page.url in visited_urls


def test_empty_worklist_links_only_admin_to_setup(tmp_path):
    with open_pipeline(tmp_path, None) as pipeline, serve_console(pipeline) as harness:
        users = ConsoleClient(harness, "admin", "--role", "admin"), ConsoleClient(harness)
        assert ["Open the setup checklist" in user.get("/").text for user in users] == [True, False]
