"""Administration in Chromium, from an empty installation to an active model."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from playwright.sync_api import expect

from plugin.demo.pacs import EmbeddedPacs
from plugin.learning import background_job
from testkit.console import ConsoleClient, open_browser, save_screenshot
from testkit.dicom import build_study, get_frame_pixels
from testkit.harness import PASSWORD, ServiceHarness, build_destination
from testkit.processes import find_free_port

NEW_PASSWORD = "another long password"
JOB_TIMEOUT_MS = 240_000


class ThreadedJobPool(ThreadPoolExecutor):
    """Runs a background job in this process. test_learning_loop.py covers a job's own process.

    That process imports torch again, and its low priority lets parallel tests starve it.
    """

    def __init__(self, worker_count, context, *, initializer, initargs):
        super().__init__(worker_count)
        (background_job._shared_progress,) = initargs

    def kill_workers(self):
        self.shutdown(wait=False)


@pytest.fixture(scope="module")
def pacs():
    with EmbeddedPacs() as pacs:
        yield pacs


@pytest.fixture(scope="module")
def harness(tmp_path_factory, pacs):
    unreachable = {"ae_title": "OFFLINE", "host": "127.0.0.1", "port": find_free_port()}
    destinations = [build_destination(pacs), unreachable]
    directory = tmp_path_factory.mktemp("admin")
    with ServiceHarness(directory, None, destinations, {"quiet_seconds": 0.2}).run() as harness:
        harness.run_command("user", "add", "first", input=f"{PASSWORD}\n")
        yield harness


@pytest.fixture(scope="module")
def page(harness):
    with open_browser(harness, "first") as page:
        yield page


def check_layout(page, name):
    """Assert that the page does not scroll sideways, and that its buttons are above the fold."""
    for width, height in ((1920, 1080), (1366, 650)):
        page.set_viewport_size({"width": width, "height": height})
        save_screenshot(page, f"admin-{name}-{width}")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    bottoms = page.locator("main button").evaluate_all(
        "buttons => buttons.map(button => button.getBoundingClientRect().bottom + scrollY)"
    )
    assert max(bottoms) <= 650


def click_button(page, name):
    """Click a button, and wait for the next page. Return the texts of its confirmations."""
    messages = []

    def record_message(dialog):
        messages.append(dialog.message)

    page.on("dialog", record_message)
    page.wait_for_load_state()
    # Not expect_navigation, which history.replaceState also satisfies.
    with page.expect_event("load", timeout=JOB_TIMEOUT_MS):
        page.get_by_role("button", name=name).click(no_wait_after=True)
    page.remove_listener("dialog", record_message)
    return messages


def fill_new_password(page, password, repeated_password=None):
    page.get_by_label("New password").fill(password)
    page.get_by_label("Repeat it").fill(repeated_password or password)


def read_checklist(page, harness):
    """Open the checklist, and return each item's state by its title."""
    page.goto(f"{harness.url}/admin/setup")
    page.locator("#checklist[aria-busy=false]").wait_for()
    rows = page.locator("#checklist tr").evaluate_all(
        "rows => rows.map(row => [row.cells[1].textContent, row.dataset.state])"
    )
    return dict(rows)


def test_admin_goes_from_empty_installation_to_active_model(
    harness, pacs, page, bundle, tmp_path, monkeypatch
):
    monkeypatch.setattr(background_job, "ProcessPoolExecutor", ThreadedJobPool)
    assert read_checklist(page, harness) == {
        "Admin": "done",
        "Reviewers": "missing",
        "Allowed callers": "note",
        f"Destination {pacs.ae_title}": "done",
        "Destination OFFLINE": "missing",
        "Images": "missing",
        "Labels": "missing",
        "Active model": "missing",
        "Encryption": "done",
        "Backup": "missing",
    }
    check_layout(page, "setup")

    page.goto(f"{harness.url}/admin/models")
    expect(page.locator("#training")).to_contain_text(
        "2 more positive patients and 2 more negative"
    )
    page.get_by_label("Sites").fill("liver")
    click_button(page, "Train a candidate")
    expect(page.get_by_role("alert")).to_contain_text("liver")
    expect(page.get_by_label("Sites")).to_have_value("liver")
    page.get_by_label("Sites").fill("")
    click_button(page, "Train a candidate")
    expect(page.get_by_role("alert")).to_contain_text(
        "No study has a label", timeout=JOB_TIMEOUT_MS
    )
    check_layout(page, "models-empty")

    reviewer = ConsoleClient(harness, "labeller")
    for index in range(5):
        positive = index % 2 == 1
        frames = [get_frame_pixels(2 * index + offset, positive) for offset in range(2)]
        pacs.send_images(build_study(frames=frames, patient=f"P{index}"), harness.port)
        reviewer.open_study(index + 1).save(outcome="positive" if positive else "negative")
    page.get_by_label("Sites").fill("any")
    page.get_by_label("Light").select_option("any")
    click_button(page, "Train a candidate")
    expect(page.locator("#training")).to_contain_text("Started by first")
    page.get_by_role("link", name="See its comparison").click(timeout=JOB_TIMEOUT_MS)
    expect(page.locator("#comparison")).to_contain_text("Held out: 1 patient (0 positive)")
    expect(page.locator("#card")).to_contain_text("Atrophic gastritis")
    (confirmation,) = click_button(page, "Activate")
    assert "Activate model 1?" in confirmation
    assert "research only" in confirmation
    expect(page.locator("#active-model")).to_contain_text("Model 1")

    harness.run_command("model", "add", bundle)
    page.goto(f"{harness.url}/admin/models/2")
    click_button(page, "Compare with the active model")
    expect(page.locator("#comparison th")).to_have_text(
        ["", "Model 2", "Model 1 (active)"], timeout=JOB_TIMEOUT_MS
    )
    check_layout(page, "model")
    click_button(page, "Activate")
    check_layout(page, "models")
    assert "model 1 in place of model 2" in click_button(page, "Roll back to model 1")[0]
    expect(page.locator("#active-model")).to_contain_text("Model 1")
    assert [event["actor"] for event in harness.get_events("model_activated")] == ["first"] * 2

    harness.run_command("model", "activate", "2")
    click_button(page, "Roll back to no model")
    expect(page.get_by_role("alert")).to_contain_text("The active model has changed")
    expect(page.locator("#active-model")).to_contain_text("Model 2")

    (first_activation, *_) = harness.get_events("model_activated")
    model_directory = harness.installation.models_directory / first_activation["model"]
    (model_directory / "configs/inference.json").write_text("{}")
    click_button(page, "Roll back to model 1")
    expect(page.get_by_role("alert")).to_contain_text("damaged")
    assert len(harness.get_events("model_rolled_back")) == 1

    harness.run_command("backup", tmp_path / "backup")
    states = read_checklist(page, harness)
    assert [title for title in states if states[title] == "missing"] == ["Destination OFFLINE"]


def test_admin_adds_user_after_error_that_keeps_input(harness, page):
    page.goto(f"{harness.url}/admin/users")
    page.get_by_label("Login name").fill("Second")
    page.get_by_label("Full name").fill('<b>"Second"</b>^User')
    page.get_by_label("Blind reviewer").check()
    fill_new_password(page, PASSWORD, NEW_PASSWORD)
    click_button(page, "Add user")
    expect(page.get_by_role("alert")).to_contain_text("differ")
    check_layout(page, "users")
    fill_new_password(page, PASSWORD)
    click_button(page, "Add user")
    row = page.locator("#users tr", has_text='<b>"Second"</b>')
    expect(row).to_contain_text("Blind reviewer")
    expect(page.locator(".admin [role=status]")).to_contain_text("Added second")


def test_changes_to_user_apply_to_open_session(harness, page):
    user = ConsoleClient(harness, "third")
    page.goto(f"{harness.url}/admin/users")
    page.get_by_role("link", name="Edit third").click()
    for role, expected_status in (("admin", 200), ("reviewer", 403), ("blind reviewer", 401)):
        page.locator(f"[name=access_level][value='{role}']").check()
        click_button(page, "Save")
        assert user.get("/admin/users").status_code == expected_status
    check_layout(page, "user")
    assert "third" in click_button(page, "Disable user")[0]
    assert user.post("/login", name="third", password=PASSWORD).status_code == 401
    fill_new_password(page, NEW_PASSWORD)
    click_button(page, "Enable user")
    assert user.post("/login", name="third", password=NEW_PASSWORD).status_code == 200


def test_last_admin_cannot_demote_or_disable_own_account(harness, page):
    page.goto(f"{harness.url}/admin/users/1")
    page.locator("[name=access_level][value=reviewer]").check()
    for button_name in ("Save", "Disable user"):
        click_button(page, button_name)
        expect(page.get_by_role("alert")).to_contain_text("last enabled admin")


def test_blind_reviewer_reaches_only_account_page(harness):
    user = ConsoleClient(harness, "blind", "--blind")
    for path in ("setup", "users", "users/1", "tokens", "models", "models/1", "models/progress"):
        assert user.get(f"/admin/{path}").status_code == 403, path
    post_paths = ["setup", "users", "users/1", "users/1/password", "users/1/disable", "tokens"]
    post_paths += ["tokens/revoke", "models/train", "models/rollback"]
    for path in (*post_paths, "models/1/compare", "models/1/activate"):
        assert user.post(f"/admin/{path}").status_code == 403, path
    assert user.get("/account").status_code == 200


def test_token_is_shown_once_and_works_until_revoked(harness, page):
    page.goto(f"{harness.url}/admin/tokens")
    page.get_by_label("Name").fill("monai-label-training")
    page.locator("[name=scope][value=read]").check()
    click_button(page, "Create token")
    expect(page.get_by_role("alert")).to_contain_text("reserved")
    page.get_by_label("Name").fill("gateway")
    click_button(page, "Create token")
    secret = page.locator("#secret").text_content()
    check_layout(page, "tokens")
    headers = {"Authorization": f"Bearer {secret}"}
    assert requests.get(f"{harness.url}/api/token", headers=headers).json()["scope"] == "read"
    assert page.reload().request.method == "GET"
    assert secret not in page.content() + page.url
    click_button(page, "Revoke gateway")
    assert requests.get(f"{harness.url}/api/token", headers=headers).status_code == 401
    assert [event["actor"] for event in harness.get_events("token_created")] == ["first"]


def test_password_change_needs_current_password_and_ends_other_sessions(harness, page):
    other_session = requests.Session()
    assert other_session.post(f"{harness.url}/login", {"name": "first", "password": PASSWORD}).ok
    page.goto(f"{harness.url}/account")
    for current_password, expected in (("wrong", "is wrong"), (PASSWORD, "is changed")):
        page.get_by_label("Current password").fill(current_password)
        fill_new_password(page, NEW_PASSWORD)
        click_button(page, "Change password")
        expect(page.locator(".admin > .notice")).to_contain_text(expected)
    check_layout(page, "account")
    assert other_session.get(harness.url).status_code == 401
    assert requests.post(f"{harness.url}/login", {"name": "first", "password": NEW_PASSWORD}).ok
