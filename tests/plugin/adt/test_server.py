"""The MLLP server, over loopback sockets."""

import socket
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from dicom_listener.config import ClientTlsConfig
from plugin.adt.receiver import AdtReceiver
from plugin.adt.server import MllpServer
from plugin.core.interface_settings import AdtConfig
from plugin.operations.check import run_checks
from testkit.adt import ADT_SETTINGS, build_adt
from testkit.certificates import issue_certificates
from testkit.harness import ServiceHarness
from testkit.pipeline import build_tiny_study, open_pipeline
from testkit.processes import find_free_port, run_process, wait_until
from testkit.rsyslog import Rsyslog


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    return ServiceHarness(tmp_path_factory.mktemp("adt"), None).database


@contextmanager
def run_listener(database, **settings):
    """Yield a function that connects, and the list of the reasons for refused connections."""
    config, reasons = AdtConfig(**ADT_SETTINGS | {"port": find_free_port()} | settings), []
    server = MllpServer(config, AdtReceiver(database, config), lambda *a: reasons.append(a[-1]))
    server.start()
    try:
        yield lambda: socket.create_connection(("127.0.0.1", server.port), 30), reasons
    finally:
        server.stop()


def build_frame(message):
    return b"\x0b" + message.encode() + b"\x1c\r"


def read_acknowledgement(connection):
    content = b""
    while not content.endswith(b"\x1c\r"):
        byte = connection.recv(1)
        assert byte, "the connection was closed"
        content += byte
    return content.decode()


def test_pipelined_and_oversized_messages_are_answered_in_order(database):
    messages = [build_adt(), build_adt() + "ZZZ|" + "x" * 200_000, build_adt()]
    with run_listener(database, max_message_kilobytes=1) as (connect, _), connect() as connection:
        connection.sendall(b"".join(map(build_frame, messages)))
        for message, code in zip(messages, ("AA", "AE", "AA"), strict=True):
            acknowledgement = read_acknowledgement(connection)
            assert f"MSA|{code}|{message.split('|')[9]}" in acknowledgement
            assert ("exceeds 1 KiB" in acknowledgement) == (code == "AE")


@pytest.mark.parametrize(("prefix", "cause"), [(b"", "start block"), (b"\x0b", "within 0.2 s")])
def test_incomplete_frame_is_refused_and_connection_closed(database, prefix, cause):
    with run_listener(database, timeout_seconds=0.2) as (connect, _), connect() as connection:
        connection.sendall(prefix + build_adt().encode())
        assert cause in read_acknowledgement(connection)
        assert connection.recv(1) == b""


def test_idle_connection_is_closed(database):
    with run_listener(database, idle_seconds=0.1) as (connect, _), connect() as connection:
        assert connection.recv(1) == b""


def test_other_address_is_refused(database):
    with run_listener(database, allowed_addresses=["127.0.0.2"]) as (connect, reasons), connect():
        assert wait_until(lambda: reasons) == ["address not in allowed_addresses"]


def test_connection_past_limit_is_refused(database):
    with run_listener(database, max_connections=1) as (connect, reasons), connect() as first:
        with connect():
            assert wait_until(lambda: reasons) == ["already at max_connections, 1"]
        first.sendall(build_frame(build_adt()))
        assert "MSA|AA" in read_acknowledgement(first)


def test_tls_requires_trusted_client_certificate(database, tmp_path):
    tls = issue_certificates(tmp_path)
    with run_listener(database, tls=tls) as (connect, reasons):
        context = ClientTlsConfig(**tls).create_ssl_context()
        with context.wrap_socket(connect(), server_hostname="127.0.0.1") as connection:
            connection.sendall(build_frame(build_adt()))
            assert "MSA|AA" in read_acknowledgement(connection)
        context = ClientTlsConfig(trusted=tls["trusted"]).create_ssl_context()
        with context.wrap_socket(connect(), server_hostname="127.0.0.1"):
            assert "TLS handshake failed" in wait_until(lambda: reasons)[0]


def test_service_takes_update_from_independent_client_and_forwards_its_event(tmp_path):
    repository, adt = Rsyslog(tmp_path), ADT_SETTINGS | {"port": find_free_port()}
    message_path = tmp_path / "a08.hl7"
    message_path.write_text(build_adt())
    with open_pipeline(tmp_path, None, adt=adt, atna=repository.settings) as pipeline:
        pipeline.receive_objects(build_tiny_study((0,)))
        pipeline.receive_objects(build_tiny_study((1,), "B", IssuerOfPatientID="OTHER"))
        settings = pipeline.installation.settings
        settings.destinations = ()
        with repository.run():
            results = [(each.component, each.level, each.message) for each in run_checks(settings)]
            assert (
                "adt",
                "note",
                "studies with these issuers are not updated: ['OTHER']",
            ) in results
            assert ("atna", "ok") in [result[:2] for result in results]
            with pipeline.harness.run():
                program = Path(sys.executable).with_name("mllp_send")
                arguments = ("--loose", "--port", adt["port"], "--file", message_path, "127.0.0.1")
                assert "MSA|AA" in run_process(program, *arguments).stdout
                assert pipeline.get_study(1).patient_study_attributes["PatientName"] == "Roe^Jane"
                path = ".//EventTypeCode[@csd-code='identity_corrected']"
                wait_until(lambda: [m for m in repository.read_messages() if m.findall(path)])
