"""Single sign-on in Chromium against oidc-provider, and the time limits of sessions."""

import json
from datetime import timedelta

import pytest
import requests
from playwright.sync_api import expect
from sqlalchemy import update

from plugin.auth.users import list_users
from plugin.core.errors import ApplicationError
from plugin.database.tables import UserSession, get_utc_now
from plugin.operations.check import run_checks
from testkit.console import ConsoleClient, open_browser, save_review
from testkit.dicom import build_study
from testkit.harness import ServiceHarness, build_destination
from testkit.pdf import read_pdf_text
from testkit.processes import find_free_port, run_server
from testkit.requirements import ROOT, require_file, require_tool

PEERS_DIRECTORY = ROOT / ".cache/peers"
ACCOUNTS = {
    "u1": {"preferred_username": "Reviewer", "family_name": "Sø^ren", "groups": ["gastro"]},
    "u2": {"preferred_username": "outsider", "groups": ["radiology"]},
}


def set_session_age(harness, column_name, minutes):
    with harness.database.begin_write() as session:
        time = get_utc_now() - timedelta(minutes=minutes)
        session.execute(update(UserSession).values({column_name: time}))


def log_in_at_provider(page, account):
    page.get_by_role("link", name="Use single sign-on").click()
    page.get_by_label("Account").fill(account)
    page.keyboard.press("Enter")


def test_single_sign_on_gives_roles_by_group_and_signing_needs_fresh_login(tmp_path, bundle, pacs):
    require_file(PEERS_DIRECTORY / "node_modules/oidc-provider")
    web_port, provider_port = find_free_port(), find_free_port()
    oidc = {
        "issuer": f"http://127.0.0.1:{provider_port}",
        "client_id": "antrum",
        "client_secret": "a secret+with:symbols",
        "redirect_url": f"http://127.0.0.1:{web_port}/login/oidc/callback",
        "reviewer_groups": ["gastro"],
        "admin_groups": ["pacs"],
    }
    web = {"port": web_port, "oidc": oidc, "idle_minutes": 30, "signing_login_minutes": 60}
    (accounts_path := tmp_path / "accounts.json").write_text(json.dumps(ACCOUNTS))
    command = [require_tool("node"), PEERS_DIRECTORY / "oidc-provider.js", provider_port]
    command += [oidc["redirect_url"], accounts_path]
    with ServiceHarness(tmp_path, bundle, [build_destination(pacs)], web=web).run() as harness:
        assert "cannot be reached" in requests.get(f"{harness.url}/login/oidc").text
        pacs.send_images(build_study(3), harness.port)
        harness.wait_for_states("delivered")
        harness.add_user()
        with (
            run_server(command, provider_port, tmp_path / "provider.log"),
            open_browser(harness, other_urls=[oidc["issuer"]]) as page,
        ):
            checks = run_checks(harness.installation.settings)
            assert next(each for each in checks if "provider" in each.message).level == "ok"
            page.context.clear_cookies()
            page.goto(f"{harness.url}/studies/1")
            log_in_at_provider(page, "u2")
            expect(page.get_by_role("alert")).to_contain_text("none of the groups")
            page.context.clear_cookies()
            page.goto(f"{harness.url}/studies/1")
            with page.expect_request("**/callback?*") as callback:
                log_in_at_provider(page, "u1")
            expect(page.locator(".top form")).to_contain_text("Sø ren (reviewer)")
            assert [user.name for user in list_users(harness.database)] == [
                "reviewer",
                "reviewer-2",
            ]
            assert "another browser" in requests.get(callback.value.url).text

            page.wait_for_load_state()
            page.keyboard.press("p")
            save_review(page)
            set_session_age(harness, "authenticated_at", 61)
            accounts_path.write_text(json.dumps({"u1": ACCOUNTS["u1"] | {"groups": ["pacs"]}}))
            for is_fresh in (False, True):
                page.get_by_role("button", name="Sign…").click()
                page.get_by_role("button", name="Sign and send").click()
                if not is_fresh:
                    expect(page.get_by_role("alert")).to_contain_text("Nothing was signed")
                    assert harness.get_events("study_signed") == []
                    log_in_at_provider(page, "u1")  # although the provider has a session
                    expect(page.locator(".top form")).to_contain_text("(admin)")
                    page.wait_for_load_state()
            expect(page.get_by_role("status")).to_contain_text("Signed")
            with page.expect_download() as download:
                page.get_by_role("link", name="PDF").click()
            assert "Reviewed by Sø ren: atrophic" in read_pdf_text(download.value.path())

            with pytest.raises(ApplicationError, match="single sign-on"):
                harness.run_command("user", "password", "reviewer-2", input="a new password\n")
            login = {"name": "reviewer-2", "password": "!"}
            assert requests.post(f"{harness.url}/login", login).status_code == 401
            harness.run_command("user", "disable", "reviewer-2")
            page.reload()
            page.get_by_role("link", name="Use single sign-on").click()
            expect(page.get_by_role("alert")).to_contain_text("disabled")
            harness.run_command("user", "enable", "reviewer-2")
            log_in_at_provider(page, "u1")
            expect(page.locator("#conclusion")).to_be_visible()

        user = ConsoleClient(harness, "local")
        for headers, expected_status in (({}, 200), ({"Antrum-Poll": "1"}, 401)):
            set_session_age(harness, "active_at", 29)
            assert user.http.get(harness.url, headers=headers).ok
            harness.installation.settings.web.idle_minutes = 28
            assert user.get("/").status_code == expected_status
            harness.installation.settings.web.idle_minutes = 30
