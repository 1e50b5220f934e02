"""Clients of the console, over plain HTTP and in Chromium."""

import html
import json
import os
import re
from contextlib import contextmanager
from pathlib import Path

import requests
from playwright.sync_api import expect, sync_playwright

from testkit import requirements
from testkit.harness import PASSWORD

CHROMIUM_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


class StudyPage:
    """A snapshot of a study's page, which submits its forms with the values at that time."""

    def __init__(self, user, study_id):
        self.user = user
        self.path = f"/studies/{study_id}"
        self.html = user.get(self.path).text
        self.fields = dict(re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', self.html))
        self.frames = re.findall(r'data-frame="([\d-]+)"', self.html)
        results = re.findall(r'data-result="([^"]*)"', self.html)
        self.results = [json.loads(html.unescape(result)) for result in results]

    def get_region(self, frame, index, positive):
        """Return the label for region `index` of the frame at index `frame`."""
        region = self.results[frame]["regions"][index]
        return {"x": region["x"], "y": region["y"], "size": region["size"], "positive": positive}

    def save(self, action="save", labels=None, status=200, **fields):
        """Submit a review, assert HTTP `status`, and return the response.

        `labels` maps frame indices to their labels.
        """
        labels = {self.frames[index]: label for index, label in (labels or {}).items()}
        viewed_state = html.unescape(self.fields["seen"])
        response = self.user.post(
            f"{self.path}/review",
            action=action,
            seen=viewed_state,
            labels=json.dumps(labels),
            **fields,
        )
        assert response.status_code == status, response.text
        if response.ok and (review_id := (response.json()["rows"] or {}).get("review_id")):
            # As review-form.js does, so that this review is not taken for another tab's.
            state = json.loads(viewed_state) | {"last_review_id": review_id}
            self.fields["seen"] = html.escape(json.dumps(state))
        return response

    def sign(self):
        return self.user.post(f"{self.path}/sign", revision=self.fields["revision"])


class ConsoleClient:
    """An HTTP session of a new user. `options` are passed to `antrum user add`."""

    def __init__(self, harness, name="reviewer", *options):
        harness.add_user(name, *options)
        self.url = harness.url
        self.http = requests.Session()
        page = self.http.post(f"{harness.url}/login", {"name": name, "password": PASSWORD})
        self.csrf = re.search(r'name="csrf" value="([^"]*)"', page.text)[1]

    def get(self, path, **query):
        return self.http.get(self.url + path, params=query)

    def post(self, path, **fields):
        return self.http.post(self.url + path, {"csrf": self.csrf} | fields)

    def open_study(self, study_id):
        return StudyPage(self, study_id)

    def get_worklist(self, **query):
        """Return the IDs of the listed studies, in order."""
        study_ids = re.findall(r'class="row" href="/studies/(\d+)', self.get("/", **query).text)
        return [int(study_id) for study_id in study_ids]


@contextmanager
def open_browser(harness, name="reviewer", other_urls=()):
    """Yield a Playwright page that is logged in as `name`.

    Fails on a script error, a blocked resource or a request outside `harness` and `other_urls`.
    """
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(
            executable_path=requirements.require_tool("chromium"), args=CHROMIUM_FLAGS
        )
        page = chromium.new_context(viewport={"width": 1440, "height": 900}).new_page()
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        page.on(
            "console",
            lambda message: "Security Policy" in message.text and errors.append(message.text),
        )
        urls = (harness.url, *other_urls)
        page.on(
            "request",
            lambda request: request.url.startswith(urls) or errors.append(request.url),
        )
        page.on("dialog", lambda dialog: dialog.accept())
        page.goto(harness.url)
        page.get_by_label("Name").fill(name)
        page.get_by_label("Password").fill(PASSWORD)
        page.keyboard.press("Enter")
        page.get_by_role("heading", name="Worklist").wait_for()
        yield page
        chromium.close()
        assert errors == []


def press_key(page, key):
    """Press `key`, and wait for the navigation that it starts."""
    with page.expect_navigation():
        page.keyboard.press(key)


def save_review(page):
    """Save the review on a study's page, and wait for the confirmation."""
    page.keyboard.press("s")
    expect(page.locator("#messages")).to_contain_text("Saved. Nothing was sent.")


def save_screenshot(page, name):
    """Save a screenshot in the directory ANTRUM_SCREENSHOTS, if that is set."""
    if directory := os.environ.get("ANTRUM_SCREENSHOTS"):
        page.wait_for_load_state("networkidle")
        page.screenshot(path=Path(directory) / f"{name}.png", full_page=True)
