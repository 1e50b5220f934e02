"""The console's web server on a stepped pipeline, which needs no worker process."""

import html
import re
from contextlib import contextmanager

import requests

from plugin.pipeline.ingest import Ingestor
from plugin.web.app import create_app
from plugin.web.context import ServiceContext
from plugin.web.server import WebServer


@contextmanager
def serve_console(pipeline):
    """Serve the console of `pipeline` at `pipeline.harness.url`."""
    installation = pipeline.installation
    context = ServiceContext(
        installation, Ingestor(installation), pipeline.workers, lambda: True, lambda: None
    )
    server = WebServer(create_app(context), installation.settings.web)
    server.start()
    try:
        requests.get(f"{pipeline.harness.url}/healthz", timeout=30).raise_for_status()
        yield pipeline.harness
    finally:
        server.stop()


def get_page_text(response):
    """Return the text of an HTML response, with single spaces."""
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", response.text)).split())
