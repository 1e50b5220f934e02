"""The content of HL7 and FHIR messages, as an independent peer receives it."""

import json
import socketserver
import threading
from base64 import b64decode
from contextlib import closing, contextmanager
from dataclasses import replace

import pytest
from pydantic import ValidationError

from dicom_listener.errors import PeerError
from plugin.core.records import RecordEnvelope
from plugin.core.result_types import ResultType
from plugin.core.settings import DestinationConfig, Settings
from plugin.monitoring.checks import catch_check_errors, check_destination
from plugin.records.fhir_bundle import build_transaction
from plugin.records.fhir_client import FhirClient
from plugin.records.hl7_message import get_control_id
from plugin.records.message import RecordMessage
from plugin.records.mllp_client import MllpClient
from plugin.reports.record_content import build_record_content
from testkit import dicom
from testkit.certificates import issue_certificates
from testkit.http_server import run_http_server
from testkit.pdf import read_pdf_text
from testkit.processes import find_free_port, run_process
from testkit.record_system import get_fields
from testkit.requirements import require_tool
from tests.plugin.reports.report_builders import (
    build_dataset,
    build_results,
    build_study_data,
    sign_report,
)


@pytest.fixture(scope="module")
def report_data(tmp_path_factory):
    results = build_results("antrum", 0.9, 0.9, 0.9) + build_results("corpus", None)
    return build_study_data(tmp_path_factory.mktemp("report"), results)


def build_message(report_data, with_pdf=False, authority="NORTH", **attributes):
    envelope = RecordEnvelope(
        report_id="0123456789abcde",
        study_uid=report_data.study_uid,
        patient_study_attributes=report_data.patient_study_attributes | attributes,
        assigning_authority=authority,
        status="final" if report_data.signature else "preliminary",
    )
    return RecordMessage("2.25.1", envelope, build_record_content(report_data, with_pdf=with_pdf))


def send_message(table, message):
    client_class = MllpClient if table["protocol"] == "hl7" else FhirClient
    with closing(client_class(DestinationConfig(**table))) as client:
        client.ensure_connection()
        return client.send_message(message)


def send_both(record_system, message):
    """Return the validated HL7 message, and the FHIR report and observations that are stored."""
    for table in (record_system.hl7, record_system.fhir):
        assert send_message(table, message).stored
    assert record_system.get_transactions()
    (report,) = record_system.get_resources("DiagnosticReport")
    observations = {
        each["identifier"][0]["value"].rpartition("-")[2]: each
        for each in record_system.get_resources("Observation")
    }
    return record_system.get_messages()[-1], report, observations


def run_check(table):
    messages = check_destination(Settings(data_dir="."), DestinationConfig(**table))
    return list(catch_check_errors(messages))


@contextmanager
def run_mllp_server(response):
    """Yield the table of a server that sends the bytes `response`, or nothing if it is None."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            while (chunk := self.request.recv(2**16)) and not chunk.endswith(b"\x1c\r"):
                pass
            if response is None:
                self.request.recv(1)
            else:
                self.request.sendall(response)

    with socketserver.TCPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.handle_request, daemon=True)
        thread.start()
        yield {"protocol": "hl7", "host": "127.0.0.1", "port": server.server_address[1]}
        thread.join(10)


def test_preliminary_result_codes_the_conclusion_and_each_site(record_system, report_data):
    text, report, observations = send_both(record_system, build_message(report_data))
    values = [value.split("^")[0] for value in get_fields(text, "OBX-5")]
    assert values[:3] == [dicom.ATROPHY, dicom.ATROPHY, dicom.NOT_ASSESSABLE]
    assert "NM" not in get_fields(text, "OBX-2")
    assert observations["antrum"]["bodySite"]["coding"][0]["code"] == "66051006"
    assert observations["conclusion"]["valueCodeableConcept"] == report["conclusionCode"][0]
    assert "valueQuantity" not in json.dumps(observations)
    references = {f"Observation/{each['id']}" for each in observations.values()}
    assert {each["reference"] for each in report["result"]} == references


def test_not_assessable_and_research_only_survive(record_system, report_data):
    signed = sign_report(report_data, outcome="not_assessable")
    text, report, observations = send_both(record_system, build_message(signed))
    assert get_fields(text, "OBX-5")[0].startswith(dicom.NOT_ASSESSABLE)
    assert "(research only)" in get_fields(text, "OBX-3")[0]
    for narrative in (text, report["conclusion"]):
        assert "For research only" in narrative
        assert "not a negative result" in narrative
    assert "valueCodeableConcept" not in observations["conclusion"]
    assert "not a negative" in observations["conclusion"]["dataAbsentReason"]["text"]
    assert all("research only" in each["note"][0]["text"] for each in observations.values())


def test_names_and_delimiters_arrive_intact(record_system, report_data):
    comment = r"a|b^c&d~e\f ü"
    signed = sign_report(report_data, outcome="positive", grade="C-2", comment=comment)
    attributes = {"PatientName": "Mü|ler^Jo^A^Dr^Jr=山田^太郎", "PatientID": "7&8"}
    text, report, observations = send_both(record_system, build_message(signed, **attributes))
    assert get_fields(text, "PID-5") == [r"Mü\F\ler^Jo^A^Jr^Dr^^^A~山田^太郎^^^^^^I"]
    assert get_fields(text, "PID-3") == [r"7\T\8^^^NORTH^MR"]
    assert r"a\F\b\S\c\T\d\R\e\E\f ü" in text
    assert "C-2^C-2^99ANTRUM" in get_fields(text, "OBX-5")
    assert comment in report["conclusion"]
    assert "山田" in report["subject"]["display"]
    assert observations["antrum"]["valueString"].startswith("The model, before review")


def test_long_comment_is_wrapped_without_loss(record_system, report_data):
    signed = sign_report(report_data, outcome="positive", comment="萎|" * 300)
    text, _, _ = send_both(record_system, build_message(signed))
    assert "萎\\F\\" * 300 in text.replace("~", "")


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"StudyDate": "20260102", "StudyTime": "0930"}, "2026-01-02T09:30:00+05:30"),
        ({"StudyDate": "20260102", "StudyTime": "noon"}, "2026-01-02"),
        ({"StudyDate": "99991231", "PatientName": r"M\374ller", "AccessionNumber": ""}, None),
    ],
)
def test_incomplete_attributes_give_valid_messages(
    record_system, report_data, attributes, expected
):
    message = build_message(report_data, TimezoneOffsetFromUTC="+0530", **attributes)
    text, report, _ = send_both(record_system, message)
    assert report.get("effectiveDateTime") == expected
    assert "374" not in get_fields(text, "PID-5")[0]


@pytest.mark.parametrize(
    ("authority", "expected"),
    [
        ("NORTH", "https://north.example/mrn"),
        ("1.2.3", "urn:oid:1.2.3"),
        ("South Wing", "urn:antrum:issuer:South%20Wing"),
    ],
)
def test_identifier_system_follows_the_authority(report_data, authority, expected):
    message = build_message(report_data, authority=authority)
    bundle = build_transaction(message, {"NORTH": "https://north.example/mrn"})
    assert {e["resource"]["subject"]["identifier"]["system"] for e in bundle["entry"]} == {expected}


def test_each_fhir_validator_rejects_an_invalid_bundle(record_system, report_data):
    bundle = build_transaction(build_message(report_data), {})
    bundle["entry"][-1]["resource"]["unknownElement"] = 1
    assert all(record_system.send_request("validate", bundle).values())


def test_repeated_transaction_creates_nothing(record_system, report_data):
    first, second = (send_both(record_system, build_message(report_data))[1] for _ in range(2))
    assert (first["id"], first["result"]) == (second["id"], second["result"])
    assert len(record_system.get_resources("Observation")) == 3
    assert record_system.get_resources("Patient") == []


def test_pdf_is_attached_to_both_formats(record_system, report_data, tmp_path):
    text, report, _ = send_both(record_system, build_message(report_data, with_pdf=True))
    data = report["presentedForm"][0]["data"]
    assert get_fields(text, "OBX-5")[-1] == f"^AP^PDF^Base64^{data}"
    (tmp_path / "report.pdf").write_bytes(b64decode(data))
    assert "Suggests atrophic gastritis" in read_pdf_text(tmp_path / "report.pdf")


def test_encapsulated_pdf_is_valid(report_data, tmp_path):
    attributes = report_data.patient_study_attributes | {"PatientName": "Müller^Jo"}
    named = replace(report_data, patient_study_attributes=attributes)
    dataset = build_dataset(sign_report(named, outcome="positive"), ResultType.PDF)
    assert (dataset.PatientName, dataset.VerificationFlag) == ("Müller^Jo", "VERIFIED")
    assert dicom.run_dciodvfy(dataset, tmp_path) == []
    path = dicom.save_dataset(dataset, tmp_path / "report.dcm")
    run_process(require_tool("dcm2pdf"), path, tmp_path / "report.pdf", check=True)
    assert "Müller, Jo" in read_pdf_text(tmp_path / "report.pdf")


def test_mllp_over_tls_verifies_both_sides(record_system, report_data, tmp_path):
    message, table = build_message(report_data), record_system.hl7_tls
    assert send_message(table, message).stored
    anonymous = table | {"tls": {"trusted": record_system.tls["trusted"]}}
    assert not send_message(anonymous, message).stored
    with pytest.raises(PeerError, match="certificate verify failed"):
        send_message(table | {"tls": issue_certificates(tmp_path)}, message)
    assert len(record_system.get_messages()) == 1


@pytest.mark.parametrize(
    ("segments", "stored", "conclusive", "description"),
    [
        ("MSA|AA|{}", True, True, "acknowledged with AA"),
        ("MSA|CA|{}\n", True, True, "acknowledged with CA"),
        ("MSA|AA|other", False, False, "MSA-2 is not the message's control ID"),
        ("MSA|OK|{}", False, False, "MSA-1 is not an acknowledgement code"),
        ("MSA|AR|{}|Doe", False, True, "refused with AR"),
        ("MSA|AE|{}\rERR||PID^1^3|204^Doe", False, True, "refused with AE, error 204, in PID-3"),
        ("PID|1", False, False, "the response is not an HL7 acknowledgement"),
    ],
)
def test_only_a_matching_acceptance_is_a_delivery(
    report_data, segments, stored, conclusive, description
):
    message = build_message(report_data)
    response = f"\x0bMSH|^~\\&|EHR\r{segments.format(get_control_id(message))}\x1c\r"
    with run_mllp_server(response.encode()) as table:
        outcome = send_message(table, message)
    assert (outcome.stored, outcome.conclusive) == (stored, conclusive)
    assert outcome.description == description


@pytest.mark.parametrize(("response", "cause"), [(None, "timed out"), (b"\x0bMSH|", "closed")])
def test_missing_acknowledgement_is_inconclusive(report_data, response, cause):
    with run_mllp_server(response) as table:
        outcome = send_message(table | {"timeout_seconds": 1}, build_message(report_data))
    assert (outcome.stored, outcome.conclusive) == (False, False)
    assert cause in outcome.description


@pytest.mark.parametrize(
    ("status", "body", "conclusive"),
    [
        (200, b"<html>", False),
        (200, {"entry": [{"response": {"status": "400"}}] * 4}, False),
        (422, {"issue": [{"code": "invalid", "diagnostics": "Doe"}]}, True),
        (504, b"", False),
    ],
)
def test_unconfirmed_transaction_is_not_a_delivery(report_data, status, body, conclusive):
    with run_http_server(lambda request: (status, body)) as url:
        outcome = send_message({"protocol": "fhir", "url": url}, build_message(report_data))
    assert (outcome.stored, outcome.conclusive) == (False, conclusive)
    assert "Doe" not in outcome.description


def test_fhir_client_renews_a_rejected_oauth_token(record_system, report_data):
    tokens = iter(["expired", "valid"])

    def respond(request):
        if request.path == "/token":
            return 200, {"access_token": next(tokens)}
        if request.headers["Authorization"] != "Bearer valid":
            return 401, {}
        return 200, record_system.send_request("fhir", json.loads(request.body))

    with run_http_server(respond) as url:
        oauth = {"token_url": f"{url}/token", "client_id": "antrum", "client_secret": "secret"}
        table = {"protocol": "fhir", "url": url, "oauth": oauth}
        assert send_message(table, build_message(report_data)).stored


def test_check_connects_and_stores_nothing(record_system):
    for table in (record_system.hl7_tls, record_system.fhir):
        assert [level for level, _ in run_check(table)] == ["ok", "note"]
    assert record_system.get_messages() == record_system.get_transactions() == []
    assert run_check(record_system.hl7 | {"port": find_free_port()})[0][0] == "fix"
    with run_http_server(lambda request: (401, {})) as url:
        assert "HTTP 401" in run_check(record_system.fhir | {"url": url})[0][1]


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ({"protocol": "hl7", "url": "http://127.0.0.1"}, "needs host and port"),
        ({"protocol": "fhir", "host": "127.0.0.1", "port": 1}, "needs a url"),
        ({"protocol": "fhir", "url": "http://127.0.0.1", "rejection_notes": True}, "not apply"),
        ({"url": "http://127.0.0.1", "attach_pdf": True}, "attach_pdf does not apply"),
    ],
)
def test_destination_rejects_settings_of_another_protocol(table, expected):
    with pytest.raises(ValidationError, match=expected):
        DestinationConfig(**table)
