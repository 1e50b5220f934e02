"""DICOM audit messages, and forwarding them to rsyslog."""

import os
from xml.etree import ElementTree

import pytest

from plugin.audit.access import record_listing
from plugin.audit.dicom_message import ForwardedEvent, StudyReference, build_messages
from plugin.audit.forwarding import AuditForwarder
from plugin.audit.syslog_client import SyslogError
from plugin.core.events import SERVICE, EventType
from plugin.core.interface_settings import AtnaConfig
from plugin.monitoring.exposition import render_metrics
from testkit import requirements
from testkit.certificates import issue_certificates
from testkit.console import ConsoleClient
from testkit.pipeline import build_tiny_study, open_pipeline
from testkit.processes import run_process, wait_until
from testkit.rsyslog import Rsyslog
from tests.plugin.web.pipeline_console import get_page_text, serve_console

ACTOR = 'Zoë <&"\0\n'


def encode_event(event_type, study_count=1, **other_details):
    details = {"address": "192.0.2.7", "destination": "PACS", "reason": ACTOR, "comment": "secret"}
    studies = [
        StudyReference(f"1.{index:062}", f"{index:063}^", "H" * 64) for index in range(study_count)
    ]
    event = ForwardedEvent(
        7,
        "2020-01-01T12:00:00+00:00",
        event_type,
        ACTOR,
        "0" * 64,
        details | other_details,
        studies,
    )
    return list(build_messages(event, "ANTRUM"))


def list_object_ids(messages, id_type):
    return [
        element.get("ParticipantObjectID")
        for message in messages
        for element in message.iter("ParticipantObjectIdentification")
        if element[0].get("csd-code") == id_type
    ]


def test_view_names_user_address_and_patient_and_no_other_detail():
    (content,) = encode_event(EventType.STUDY_VIEWED)
    message = ElementTree.fromstring(content)
    assert message.find(".//EventID").get("csd-code") == "110103"
    requestor = message.find("ActiveParticipant[@UserIsRequestor='true']")
    assert requestor.get("UserID") == 'Zoë <&"\ufffd\ufffd'
    assert requestor.get("NetworkAccessPointID") == "192.0.2.7"
    assert list_object_ids([message], "2") == ["0" * 63 + "\\S\\^^^" + "H" * 64]
    details = message.iter("ParticipantObjectDetail")
    assert [detail.get("type") for detail in details] == ["hash", "destination"]


@pytest.mark.parametrize(
    ("object_type", "expected"),
    [("text", "110104"), ("record", "110106"), ("record withdrawal", "110106")],
)
def test_delivery_is_transfer_or_export_to_its_destination(object_type, expected):
    (content,) = encode_event(EventType.OBJECT_DELIVERED, object=object_type)
    message = ElementTree.fromstring(content)
    assert message.find(".//EventID").get("csd-code") == expected
    assert message.find("ActiveParticipant[@UserID='PACS']/RoleIDCode").get("csd-code") == "110152"


def test_long_listing_is_split_into_messages_under_8_kilobytes():
    contents = encode_event(EventType.STUDIES_LISTED, 50)
    assert max(map(len, contents)) < 7800
    assert len(set(list_object_ids(map(ElementTree.fromstring, contents), "2"))) == 50


@pytest.mark.skipif("ANTRUM_AUDIT_SCHEMA" not in os.environ, reason="see docs/atna.md")
def test_every_event_type_is_valid_against_dicom_schema(tmp_path):
    for event_type in EventType:
        for study_count in (0, 2):
            path = tmp_path / f"{event_type}-{study_count}.xml"
            path.write_bytes(*encode_event(event_type, study_count))
    options = ("--noout", "--nonet", "--schema", os.environ["ANTRUM_AUDIT_SCHEMA"])
    result = run_process(requirements.require_tool("xmllint"), *options, *tmp_path.glob("*.xml"))
    assert result.returncode == 0, result.stderr


def test_outage_and_refused_certificate_lose_no_event(tmp_path, bundle):
    repository = Rsyslog(tmp_path)
    with open_pipeline(tmp_path, bundle, atna=repository.settings) as pipeline:
        installation = pipeline.installation

        def forward_batch(**tls):
            settings = repository.settings | {"tls": repository.settings["tls"] | tls}
            return AuditForwarder(installation, AtnaConfig(**settings)).forward_batch()

        with repository.run():
            forwarded_count = forward_batch()
            wait_until(lambda: len(repository.read_messages()) == forwarded_count)
        assert pipeline.deliver_images(build_tiny_study(patient="P7")) == ["delivered"]
        record_listing(installation, SERVICE, [1])
        with pytest.raises(SyslogError, match="cannot be reached"):
            forward_batch()
        metrics = render_metrics(installation).decode()
        assert f"forwarding_events {pipeline.count_events() - forwarded_count}.0" in metrics
        assert "antrum_audit_forwarding_failing 1.0" in metrics
        with serve_console(pipeline) as harness:
            text = get_page_text(ConsoleClient(harness, "admin", "--role", "admin").get("/status"))
        assert "The audit repository is behind by" in text
        assert "cannot be reached" in text

        untrusted = issue_certificates(tmp_path, "untrusted")
        with repository.run():
            for certificate, key in ((untrusted["certificate"], untrusted["key"]), (None, None)):
                with pytest.raises(SyslogError, match="client certificate"):
                    forward_batch(certificate=certificate, key=key)
            assert forward_batch() == pipeline.count_events() - forwarded_count
            assert forward_batch() == 0
            wait_until(lambda: len(repository.read_messages()) >= pipeline.count_events())
        messages = repository.read_messages()
        numbers = sorted(
            int(uri.rpartition(":")[2])
            for id_type in ("10", "12")
            for uri in list_object_ids(messages, id_type)
        )
        assert numbers == list(range(1, pipeline.count_events() + 1))
        assert set(list_object_ids(messages, "2")) == {"P7"}
        assert "antrum_audit_forwarding_failing 0.0" in render_metrics(installation).decode()
