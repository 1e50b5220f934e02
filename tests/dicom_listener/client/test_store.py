from contextlib import closing

import pytest
from pydicom import Dataset, FileMetaDataset, uid
from pynetdicom import evt
from pynetdicom.sop_class import Verification

from dicom_listener.client.store import StoreClient, find_rejected_classes
from dicom_listener.config import PeerConfig, ServerTlsConfig
from dicom_listener.errors import PeerError
from testkit.certificates import issue_certificates, issue_openssl_certificates
from testkit.dimse_server import run_dimse_server
from testkit.http_server import run_http_server


def send_report(peer_settings):
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    dataset.SOPClassUID, dataset.SOPInstanceUID = uid.ComprehensiveSRStorage, "1.2.3"
    peer = PeerConfig(**peer_settings)
    with closing(StoreClient(peer, "ANTRUM", [dataset.SOPClassUID])) as client:
        client.ensure_connection()
        return client.send_object(dataset)


def build_failure_body(reason, instance_uid="1.2.3"):
    item, body = Dataset(), Dataset()
    item.ReferencedSOPInstanceUID, item.FailureReason = instance_uid, reason
    body.FailedSOPSequence = [item]
    return body.to_json_dict()


@pytest.mark.parametrize(("status", "expected"), [(0x0111, True), (0x0110, False)])
def test_c_store_counts_only_duplicate_status_as_stored(status, expected):
    handlers = [(evt.EVT_C_STORE, lambda _: status)]
    with run_dimse_server([uid.ComprehensiveSRStorage], handlers) as peer_settings:
        assert send_report(peer_settings).stored is expected


@pytest.mark.parametrize(
    ("status", "body", "expected"),
    [
        (409, build_failure_body(45070), True),
        (409, [build_failure_body(0x0111)], True),
        (202, build_failure_body(0x0111), True),
        (409, build_failure_body(45071), False),
        (409, build_failure_body(0x0110), False),
        (409, build_failure_body(45070, "1.2.4"), False),
        (409, {}, False),
        (409, b"", False),
        (409, b"<html>Conflict</html>", False),
    ],
)
def test_stow_counts_only_duplicate_reason_as_stored(status, body, expected):
    with run_http_server(lambda _: (status, body)) as url:
        response = send_report({"url": url})
    assert (response.stored, response.conclusive) == (expected, True)


def build_reference_body(instance_uid):
    item = {"00081155": {"vr": "UI", "Value": [instance_uid]}}
    return {"00081199": {"vr": "SQ", "Value": [item]}}


@pytest.mark.parametrize(
    ("status", "body", "expected"),
    [
        (200, b"", True),
        (201, build_reference_body("1.2.3"), True),
        (201, {}, False),
        (200, build_reference_body("1.2.4"), False),
        (202, build_reference_body("1.2.4"), False),
        (200, {"0008119A": build_failure_body(0xC000)["00081198"]}, False),
    ],
)
def test_stow_success_status_is_checked_against_body(status, body, expected):
    with run_http_server(lambda _: (status, body)) as url:
        assert send_report({"url": url}).stored is expected


def connect_with_tls(protocol, server_tls, client_tls):
    context = ServerTlsConfig(**server_tls).create_ssl_context()
    if protocol == "web":
        with run_http_server(lambda _: (200, []), context) as url:
            return find_rejected_classes(PeerConfig(url=url, tls=client_tls), "ANTRUM", [])
    with run_dimse_server([Verification], [], context) as peer_settings:
        return find_rejected_classes(PeerConfig(**peer_settings, tls=client_tls), "ANTRUM", [])


@pytest.mark.parametrize("protocol", ["dimse", "web"])
def test_mutual_tls_accepts_ca_without_key_usage(tmp_path, protocol):
    tls = issue_openssl_certificates(tmp_path)
    assert connect_with_tls(protocol, tls, tls) == set()


@pytest.mark.parametrize("protocol", ["dimse", "web"])
@pytest.mark.parametrize(
    ("options", "message"), [({"host": "192.0.2.1"}, "mismatch"), ({"days": -1}, "expired")]
)
def test_tls_rejects_wrong_host_and_expired_certificate(tmp_path, protocol, options, message):
    tls = issue_openssl_certificates(tmp_path, **options)
    with pytest.raises(PeerError, match=message):
        connect_with_tls(protocol, tls, tls)


def test_https_rejects_certificate_of_other_ca(tmp_path):
    tls = issue_openssl_certificates(tmp_path)
    with pytest.raises(PeerError, match="certificate verify failed"):
        connect_with_tls("web", tls, tls | {"trusted": issue_certificates(tmp_path)["trusted"]})
