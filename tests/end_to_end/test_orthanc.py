"""Routing, delivery and backfill against a real Orthanc."""

import pytest

from monai_bundle.frames.loader import load_frame
from plugin.pipeline.ingest import Ingestor
from testkit import certificates, dicom, requirements
from testkit.dicom import build_study, filter_results, get_conclusion_code
from testkit.harness import ServiceHarness
from testkit.processes import (
    find_free_port,
    invoke_command,
    run_antrum,
    run_loopback_server,
    run_service,
    wait_until,
)


def create_harness(orthanc, directory, bundle, listener=None, **options):
    listener = {"port": orthanc.antrum_port, "quiet_seconds": 2} | (listener or {})
    return ServiceHarness(directory, bundle, [orthanc.destination | options], listener)


def test_orthanc_routes_real_frames_and_receives_reports(tmp_path, lag_bundle, orthanc):
    """These are the bundle's own training frames, so this shows the path and not accuracy."""
    harness = create_harness(orthanc, tmp_path, lag_bundle)
    studies = {
        code: build_study(
            patient=label,
            frames=[
                load_frame(path)
                for path in sorted(requirements.require_data("lag/images").glob(f"wli-{label}-*"))
            ],
        )
        for label, code in (("atrophic", dicom.ATROPHY), ("normal", dicom.ABSENT))
    }
    with orthanc.run(tmp_path, routing=True), run_service(harness.config, harness.port) as service:
        orthanc.upload(image for images in studies.values() for image in images)
        harness.wait_for_states("delivered", "delivered")
        for code, images in studies.items():
            results = orthanc.get_results(images[0].StudyInstanceUID)
            (report,) = filter_results(results, "report")
            assert get_conclusion_code(report) == code
            assert dicom.get_evidence_uids(report) == {image.SOPInstanceUID for image in images}
            assert [dicom.run_dciodvfy(result, tmp_path) for result in results] == [[], [], []]

        # Orthanc routes in order, so a result sent back would come before this.
        orthanc.upload(build_study(1, patient="last", BodyPartExamined="KNEE"))
        harness.wait_for_states("delivered", "delivered", "skipped")
        assert harness.get_events("object_ignored") == []
        assert orthanc.send_request("GET", "/statistics").json()["CountStudies"] == 3
        # Control: a result that Orthanc does send back is recorded as object_ignored.
        orthanc.send_to_antrum(filter_results(results, "summary"))
        assert len(harness.get_events("object_ignored")) == 1
        service.terminate()
        assert service.wait(30) == 0
    assert "is whole" in run_antrum("audit", "verify", "--config", harness.config).stdout
    assert "atrophic" not in harness.config.with_suffix(".log").read_text(), (
        "a patient's ID is in the log"
    )


def test_mutual_tls_works_in_both_directions_with_storage_commitment(tmp_path, bundle, orthanc):
    tls = certificates.issue_certificates(tmp_path)
    harness = create_harness(
        orthanc, tmp_path, bundle, {"tls": tls}, tls=tls, storage_commitment=True
    )
    with (
        orthanc.run(
            tmp_path,
            tls=True,
            DicomTlsEnabled=True,
            DicomTlsCertificate=tls["certificate"],
            DicomTlsPrivateKey=tls["key"],
            DicomTlsTrustedCertificates=tls["trusted"],
        ),
        harness.run(),
    ):
        orthanc.send_to_antrum(images := build_study())
        harness.wait_for_states("delivered")
        assert len(orthanc.get_results(images[0].StudyInstanceUID)) == 3
        assert [event["answer"] for event in harness.get_events("object_delivered")] == [
            "storage committed"
        ] * 3

        (tmp_path / "other").mkdir()
        untrusted_tls = certificates.issue_certificates(tmp_path, "foreign")
        for options, expected_message in (
            ({}, "whether it expects TLS"),
            ({"tls": tls | {"trusted": untrusted_tls["trusted"]}}, "certificate verify failed"),
            ({"tls": {"trusted": tls["trusted"]}}, "fix   destination"),
        ):
            check_result = invoke_command(
                "check",
                "--config",
                create_harness(orthanc, tmp_path / "other", None, **options).config,
            )
            assert (check_result.exit_code, expected_message in check_result.stdout) == (1, True), (
                check_result.stdout
            )


def test_object_is_not_delivered_without_storage_commitment(tmp_path, bundle, orthanc, pacs):
    harness = create_harness(
        orthanc,
        tmp_path,
        bundle,
        {"port": find_free_port()},
        storage_commitment=True,
        commitment_seconds=1,
    )
    with orthanc.run(tmp_path), harness.run():  # Orthanc reports commitment to a closed port
        pacs.send_images(images := build_study(), harness.port)
        wait_until(lambda: len(harness.get_events("object_stored")) >= 6)
        assert harness.get_events("object_delivered") == []
        assert len(orthanc.get_results(images[0].StudyInstanceUID)) == 3


def test_destination_that_rejects_one_sop_class_receives_the_others(tmp_path, bundle, pacs):
    port = find_free_port()
    (tmp_path / "profile.cfg").write_text(
        "[[TransferSyntaxes]]\n[Plain]\nTransferSyntax1 = LittleEndianImplicit\n"
        "[[PresentationContexts]]\n[Old]\n"
        "PresentationContext1 = SecondaryCaptureImageStorage\\Plain\n"
        "PresentationContext2 = ComprehensiveSRStorage\\Plain\n"
        "[[Profiles]]\n[Old]\nPresentationContexts = Old\n"
    )
    storescp = [
        requirements.require_tool("storescp"),
        "-xf",
        tmp_path / "profile.cfg",
        "Old",
        "-od",
        tmp_path,
        "-fe",
        ".dcm",
        port,
    ]
    harness = ServiceHarness(
        tmp_path, bundle, [{"ae_title": "OLD", "host": "127.0.0.1", "port": port}]
    )
    with run_loopback_server(storescp, port, tmp_path), harness.run():
        pacs.send_images(build_study(), harness.port)
        wait_until(lambda: len(harness.get_events("object_delivered")) == 2)
        assert (
            harness.wait_for_states("failed")[0].note
            == "OLD: it does not accept Comprehensive 3D SR Storage"
        )
        assert "set outlines = false" in invoke_command("check", "--config", harness.config).stdout
    assert len(list(tmp_path.glob("*.dcm"))) == 2


def test_dicomweb_works_in_both_directions(tmp_path, bundle, orthanc):
    credentials = {"username": "antrum", "password": "secret"}
    web = {"name": "web", "url": f"{orthanc.url}/dicom-web"}
    harness = ServiceHarness(
        tmp_path,
        bundle,
        [web | credentials, web | credentials | {"name": "locked out", "password": "wrong"}],
    )
    token = invoke_command("token", "create", "orthanc", "--config", harness.config).stdout.strip()
    servers = {
        "antrum": {
            "Url": f"{harness.url}/dicom-web/",
            "HttpHeaders": {"Authorization": f"Bearer {token}"},
        }
    }
    orthanc.http.auth = tuple(credentials.values())
    with (
        orthanc.run(
            tmp_path,
            AuthenticationEnabled=True,
            RegisteredUsers={"antrum": "secret"},
            DicomWeb={"Servers": servers},
        ),
        harness.run(),
    ):
        images = build_study()
        orthanc.send_request(
            "POST", "/dicom-web/servers/antrum/stow", json={"Resources": orthanc.upload(images)}
        )
        (report,) = filter_results(orthanc.wait_for_results(images[0].StudyInstanceUID), "report")
        assert get_conclusion_code(report) == dicom.ATROPHY
        assert "HTTP 401; check the token" in harness.wait_for_states("failed")[0].note
        wait_until(lambda: len(harness.get_events("object_delivered")) == 3)
    assert {
        (event["destination"], event["answer"]) for event in harness.get_events("object_delivered")
    } == {("web", "HTTP 200")}


@pytest.mark.parametrize("protocol", ["get", "move", "web"])
def test_backfill_fetches_only_new_images_and_sends_only_with_send_option(
    tmp_path, bundle, orthanc, protocol
):
    source = {"url": f"{orthanc.url}/dicom-web"} if protocol == "web" else orthanc.destination
    harness = ServiceHarness(
        tmp_path, bundle, [source], {"port": orthanc.antrum_port, "quiet_seconds": 300}
    )
    old_images = build_study(patient="OLD", StudyDate="20240301")
    accession_images = build_study(patient="NAMED", StudyDate="20200101", AccessionNumber="A1")
    other_images = [
        *build_study(1, patient="COLON", StudyDate="20240301", BodyPartExamined="COLON"),
        *build_study(1, patient="CT", StudyDate="20240302", Modality="CT"),
        *build_study(1, patient="LATER", StudyDate="20240303"),
    ]
    date_options = ("--since", "2024-02-29", "--until", "2024-03-02")

    def run_backfill(*options):
        return invoke_command(
            "backfill", "--config", harness.config, *options, *["--move"] * (protocol == "move")
        ).stdout

    with orthanc.run(tmp_path), harness.run():
        orthanc.upload([*old_images[:3], *accession_images, *other_images])
        assert "New images fetched: 3." in run_backfill(*date_options)
        assert harness.wait_for_states("reported")[0].note == "not sent"
        orthanc.upload(old_images[3:])
        assert "New images fetched: 1." in run_backfill(*date_options)
        wait_until(lambda: harness.get_studies()[0].version == 2)
        assert orthanc.get_results(old_images[0].StudyInstanceUID) == []

        for _ in range(2):
            assert "New images fetched: 0." in run_backfill(*date_options, "--send")
            harness.wait_for_states("delivered")
        assert "New images fetched: 4." in run_backfill("--accession", "A1", "--send")
        assert [
            study.patient_id for study in harness.wait_for_states("delivered", "delivered")
        ] == [
            "OLD",
            "NAMED",
        ]
        assert [
            len(orthanc.get_results(images[0].StudyInstanceUID))
            for images in (old_images, accession_images)
        ] == [
            3,
            3,
        ]


def test_backfill_recovers_unrouted_images_at_lower_priority_than_live_images(
    tmp_path, bundle, orthanc, pacs
):
    with orthanc.run(tmp_path, routing=True):
        orthanc.upload(missed_images := build_study(patient="MISSED", AccessionNumber="A1"))
        # Orthanc logs a failed routing operation, and may still report its job as a success.
        log_path = tmp_path / "orthanc/server.log"
        wait_until(
            lambda: log_path.read_text().count("Unable to send instance") == len(missed_images)
        )
        harness = create_harness(
            orthanc, tmp_path, None, {"port": find_free_port(), "quiet_seconds": 3}
        )
        invoke_command("backfill", "--config", harness.config, "--accession", "A1", "--send")
        live_images = build_study(patient="LIVE")

        for image in live_images:
            Ingestor(harness.installation).store_object(
                [dicom.encode_dataset(image)], "PACS", "127.0.0.1"
            )
        with create_harness(orthanc, tmp_path, bundle).run() as harness:
            harness.wait_for_states("delivered", "delivered")
        assert len(orthanc.get_results(missed_images[0].StudyInstanceUID)) == 3
    assert [event["instance_uid"] for event in harness.get_events("image_scored")] == [
        image.SOPInstanceUID for image in live_images + missed_images
    ]
