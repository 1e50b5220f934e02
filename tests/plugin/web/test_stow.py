"""STOW-RS, and the tokens that it requires."""

from xml.etree import ElementTree

import pytest
import requests
from dicomweb_client import DICOMwebClient
from pydicom import Dataset, uid

from dicom_listener.multipart import encode_multipart
from plugin.web.stow_encoding import DICOM_JSON, DICOM_XML, select_media_type
from testkit import dicom
from testkit.dicom import build_study
from testkit.harness import ServiceHarness
from testkit.processes import invoke_command


def post_instance(harness, headers, file, path="", body_end=None):
    content_type, body = encode_multipart(file)
    return requests.post(
        f"{harness.url}/dicom-web/studies{path}",
        body[:body_end],
        headers={"Content-Type": content_type} | headers,
    )


@pytest.fixture
def service(tmp_path):
    """A service without a model, which accepts objects of up to 1 MB."""
    listener = {"max_object_megabytes": 1, "caller_character_sets": {"gateway": "GB18030"}}
    with ServiceHarness(tmp_path, None, listener=listener).run() as harness:
        yield harness


def test_api_and_stow_require_token_but_health_does_not(service):
    assert requests.get(f"{service.url}/healthz").status_code == 200
    for headers in ({}, {"Authorization": "Bearer wrong"}):
        assert requests.get(f"{service.url}/api/studies", headers=headers).status_code == 401
        assert (
            post_instance(service, headers, dicom.encode_dataset(build_study(1)[0])).status_code
            == 401
        )
    assert service.get_studies() == []


def test_token_is_limited_to_its_scope_until_revoked(service):
    sender, reader = service.create_token(), service.create_token("--read", name="reader")
    assert (
        post_instance(service, sender, dicom.encode_dataset(build_study(1)[0])).status_code == 200
    )
    assert requests.get(f"{service.url}/api/studies", headers=sender).status_code == 403
    assert (
        requests.get(f"{service.url}/api/studies", headers=reader).json()[0]["patient_id"] == "P1"
    )
    assert service.get_events("studies_listed") == [
        {"actor": "reader", "address": "127.0.0.1", "studies": [1]}
    ]
    invoke_command("token", "revoke", "reader", "--config", service.config)
    assert requests.get(f"{service.url}/api/studies", headers=reader).status_code == 401
    assert "gateway" in invoke_command("token", "list", "--config", service.config).stdout


def test_stow_study_is_reported(harness, pacs):
    images = [dicom.build_uncompressed(image) for image in build_study()]
    response = DICOMwebClient(
        f"{harness.url}/dicom-web", headers=harness.create_token()
    ).store_instances(images)
    assert [item.ReferencedSOPInstanceUID for item in response.ReferencedSOPSequence] == [
        image.SOPInstanceUID for image in images
    ]
    report = dicom.filter_results(pacs.wait_for_results(images[0].StudyInstanceUID), "report")[0]
    assert dicom.get_conclusion_code(report) == dicom.ATROPHY
    assert {event["actor"] for event in harness.get_events("image_received")} == {"gateway"}


def test_stow_partial_failure_lists_failed_object(service):
    matching, mismatched = build_study(2)
    client = DICOMwebClient(f"{service.url}/dicom-web", headers=service.create_token())
    response = client.store_instances(
        [matching, dicom.copy_with(mismatched, StudyInstanceUID="1.2.3")], matching.StudyInstanceUID
    )
    assert [item.ReferencedSOPInstanceUID for item in response.FailedSOPSequence] == [
        mismatched.SOPInstanceUID
    ]
    assert [study.images for study in service.get_studies()] == [1]


def test_stow_invalid_upload_returns_specific_status_and_stores_nothing(service):
    headers = service.create_token()
    image = build_study(1)[0]
    assert (
        post_instance(service, headers | {"Content-Type": "application/dicom"}, b"").status_code
        == 415
    )
    assert post_instance(service, headers, bytes(2**21)).status_code == 413
    assert (
        post_instance(service, headers, dicom.encode_dataset(image), body_end=-2000).status_code
        == 400
    )
    for file, expected_reason in (
        (b"not DICOM", 0xC000),
        (dicom.encode_dataset(dicom.copy_with(image, SOPClassUID=uid.CTImageStorage)), 0x0122),
    ):
        response = post_instance(service, headers, file)
        assert response.status_code == 409
        assert (
            Dataset.from_json(response.json()).OtherFailuresSequence[0].FailureReason
            == expected_reason
        )
    assert (service.get_studies(), list(service.installation.spool.iter_names())) == ([], [])


@pytest.mark.parametrize(
    ("accept", "expected"),
    [
        ("", DICOM_JSON),
        ("text/html, */*; q=.2", DICOM_JSON),
        ("Application/DICOM+XML; charset=utf-8, */*", DICOM_XML),
        (f"{DICOM_JSON};q=0.5, {DICOM_XML};q=0.9", DICOM_XML),
        (f"{DICOM_JSON};q=0, application/*", DICOM_XML),
        ("application/json", "application/json"),
        ("text/html", None),
        ("*/*;q=0", None),
    ],
)
def test_select_media_type_follows_accept_header(accept, expected):
    assert select_media_type(accept) == expected


def test_stow_honours_accept_type_parameters_and_caller_character_set(service):
    (image,) = build_study(1, SpecificCharacterSet=None, PatientName="张三".encode("gb18030"))
    content_type, body = encode_multipart(dicom.encode_dataset(image))
    content_type = content_type.replace('dicom"', f'dicom; transfer-syntax={uid.JPEGBaseline8Bit}"')
    url = f"{service.url}/dicom-web/studies"
    headers = service.create_token() | {"Content-Type": content_type}
    assert requests.post(url, body, headers=headers | {"Accept": "text/html"}).status_code == 406
    assert service.get_studies() == []

    response = requests.post(url, body, headers=headers | {"Accept": DICOM_XML})
    assert (response.status_code, response.headers["Content-Type"]) == (200, DICOM_XML)
    values = ElementTree.fromstring(response.content).findall(".//*[@tag='00081190']/{*}Value")
    study_url = f"{url}/{image.StudyInstanceUID}"
    assert [value.text for value in values] == [
        study_url,
        f"{study_url}/series/{image.SeriesInstanceUID}/instances/{image.SOPInstanceUID}",
    ]
    assert service.get_studies()[0].patient_name == "张三"
