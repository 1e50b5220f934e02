"""OHIF's official build in Chromium, with Orthanc as its data source."""

import json
import os
import threading
from contextlib import contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import requests
from playwright.sync_api import sync_playwright

from testkit import requirements

APP_CONFIG = {
    "routerBasename": None,
    "extensions": [],
    "modes": [],
    "showStudyList": True,
    "showWarningMessageForCrossOrigin": False,
    "investigationalUseDialog": {"option": "never"},
    "defaultDataSourceName": "orthanc",
    "dataSources": [
        {
            "namespace": "@ohif/extension-default.dataSourcesModule.dicomweb",
            "sourceName": "orthanc",
            "configuration": {
                "qidoRoot": "/dicom-web",
                "wadoRoot": "/dicom-web",
                "imageRendering": "wadors",
                "thumbnailRendering": "wadors",
                "enableStudyLazyLoad": True,
                "omitQuotationForMultipartRequest": True,
            },
        }
    ],
}


class OhifRequestHandler(SimpleHTTPRequestHandler):
    """Serves OHIF's files and configuration, and proxies DICOMweb to Orthanc."""

    def do_GET(self):
        with suppress(ConnectionError):  # the browser cancels requests that it no longer needs
            if self.path.startswith("/dicom-web"):
                headers = {name: self.headers[name] for name in ("Accept", "Host")}
                response = requests.get(
                    self.server.orthanc_url + self.path, headers=headers, timeout=60
                )
                self.send_body(
                    response.status_code,
                    response.headers.get("Content-Type", "text/plain"),
                    response.content,
                )
            elif self.path == "/app-config.js":
                self.send_body(
                    200, "text/javascript", f"window.config = {json.dumps(APP_CONFIG)};".encode()
                )
            else:
                self.path = "/index.html" if self.path.startswith("/viewer") else self.path
                super().do_GET()

    def send_body(self, status, content_type, body):
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def open_viewer(orthanc):
    """Yield a function that opens a study by UID, and returns its page and list of errors."""
    build_directory = requirements.require_file(requirements.ROOT / ".cache/ohif/package/dist")
    chromium = requirements.require_tool("chromium")
    server = ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(OhifRequestHandler, directory=build_directory)
    )
    server.orthanc_url = orthanc.url
    threading.Thread(target=server.serve_forever, daemon=True).start()
    flags = [
        "--use-angle=swiftshader",
        "--enable-unsafe-swiftshader",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ]
    with server, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=flags)

        def open_study(study_uid):
            page = browser.new_page(
                viewport={"width": 1400, "height": 900}, service_workers="block"
            )
            errors = []
            page.set_default_timeout(90_000)
            page.on("pageerror", lambda error: errors.append(error))
            # OHIF catches its own exceptions, and only logs them.
            page.on(
                "console",
                lambda message: (
                    "Error" in message.text
                    and message.type == "error"
                    and errors.append(message.text)
                ),
            )
            page.add_init_script("""localStorage.setItem("shownTours", '["basicViewerTour"]')""")
            page.goto(f"http://127.0.0.1:{server.server_port}/viewer?StudyInstanceUIDs={study_uid}")
            return page, errors

        try:
            yield open_study
        finally:
            browser.close()
            server.shutdown()


def show_series(page, series_description):
    page.locator("[data-cy^=study-browser-thumbnail]", has_text=series_description).first.dblclick()


def save_screenshot(page, name):
    """Save a screenshot in the directory ANTRUM_SCREENSHOTS, if that is set."""
    if directory := os.environ.get("ANTRUM_SCREENSHOTS"):
        page.screenshot(path=f"{directory}/{name}.png")
