"""The client's address in the audit events of HTTP requests."""

import requests

from plugin.auth.tokens import MONAI_LABEL_TOKEN_NAME
from plugin.core.http import CLIENT_ADDRESS_HEADER, PROXY_TOKEN_HEADER
from plugin.monai_label import client
from testkit.console import ConsoleClient
from testkit.pipeline import build_tiny_study
from tests.plugin.web.pipeline_console import serve_console


def test_events_have_peer_address_unless_monai_label_forwards_one(pipeline, monkeypatch):
    harness = pipeline.harness
    pipeline.deliver_images(build_tiny_study())
    program = harness.create_token("--label")
    server = harness.create_token("--label", name=MONAI_LABEL_TOKEN_NAME)
    monkeypatch.setenv(client.URL_VARIABLE, harness.url)
    monkeypatch.setenv(client.CERTIFICATE_VARIABLE, "")
    monkeypatch.setenv(client.TOKEN_VARIABLE, server["Authorization"].split()[1])
    with serve_console(pipeline):
        ConsoleClient(harness, "reviewer").get("/studies/1").raise_for_status()
        claim = {
            CLIENT_ADDRESS_HEADER: "192.0.2.9",
            PROXY_TOKEN_HEADER: program["Authorization"].split()[1],
        }
        requests.get(f"{harness.url}/api/studies", headers=program | claim).raise_for_status()
        context = client.RequestContext("/", "192.0.2.7", program["Authorization"])
        with client.request_context.set(context):
            client.get_json("studies")
    assert [event["address"] for event in harness.get_events("study_viewed")] == ["127.0.0.1"]
    listings = [e for e in harness.get_events("studies_listed") if e["actor"] != "reviewer"]
    assert [event["address"] for event in listings] == ["127.0.0.1", "192.0.2.7"]
    assert "address" not in harness.get_events("study_reported")[0]
