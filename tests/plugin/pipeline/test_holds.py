import pytest

from plugin.core.errors import ApplicationError
from plugin.demo.pacs import EmbeddedPacs
from testkit import dicom
from testkit.dicom import build_study, copy_with, filter_results, get_report_text
from testkit.harness import ServiceHarness, build_destination
from testkit.processes import find_free_port, invoke_command, wait_until


def resolve_hold(harness, keep, hold=1):
    return invoke_command("holds", "resolve", hold, "--keep", keep, "--config", harness.config)


def correct_patient(images):
    return [copy_with(image, PatientID="RIGHT", PatientName="RIGHT^") for image in images]


def test_corrected_patient_is_held_until_an_administrator_decides(tmp_path, bundle, pacs):
    images = build_study(patient="WRONG")
    with ServiceHarness(
        tmp_path, bundle, [build_destination(pacs, rejection_notes=True)]
    ).run() as harness:
        pacs.send_images(images, harness.port)
        harness.wait_for_states("delivered")
        sent = {result.SOPInstanceUID for result in pacs.received}
        assert pacs.send_images(correct_patient(images), harness.port) == [0] * 4
        wait_until(lambda: len(harness.get_events("image_scored")) == 8)
        assert [(s.patient_id, s.images) for s in harness.wait_for_states("held", "held")] == [
            ("WRONG", 4),
            ("RIGHT", 4),
        ]

        listing = invoke_command("holds", "list", "--config", harness.config).stdout
        assert listing.count("Hold ") == 1
        assert all(
            each in listing for each in (*sent, "first: patient WRONG", "second: patient RIGHT")
        )
        assert len(pacs.received) == 3

        resolve_hold(harness, "second")
        later = pacs.wait_for_results(images[0].StudyInstanceUID, 7)[3:]
        harness.wait_for_states("withdrawn", "delivered")
    (note,) = [result for result in later if result.Modality == "KO"]
    assert (note.ConceptNameCodeSequence[0].CodeValue, dicom.get_evidence_uids(note)) == (
        "113037",
        sent,
    )
    assert [result.PatientID for result in later if result is not note] == ["RIGHT"] * 3
    assert {(e["kept"], e["actor"][:6]) for e in harness.get_events("hold_resolved")} == {
        ("second", "shell:")
    }


def test_undelivered_results_of_the_wrong_patient_never_go_out(tmp_path, bundle, pacs):
    unavailable = {"ae_title": "AWAY", "host": "127.0.0.1", "port": find_free_port()}
    images = build_study(patient="WRONG")
    with ServiceHarness(tmp_path, bundle, [unavailable]).run() as harness:
        pacs.send_images(images, harness.port)
        harness.wait_for_states("failed")
        pacs.send_images(correct_patient(images), harness.port)
    # Started afresh, so that no backoff hides a delivery; another study shows that it has run.
    with (
        EmbeddedPacs("AWAY", unavailable["port"]) as restarted,
        ServiceHarness(tmp_path, bundle, [unavailable]).run() as harness,
    ):
        pacs.send_images(build_study(patient="OTHER"), harness.port)
        harness.wait_for_states("held", "held", "delivered")
        assert {result.PatientID for result in restarted.received} == {"OTHER"}
        resolve_hold(harness, "second")
        harness.wait_for_states("withdrawn", "delivered", "delivered")
    assert {result.PatientID for result in restarted.received} == {"OTHER", "RIGHT"}
    assert len(harness.get_events("delivery_cancelled")) == 3


@pytest.mark.parametrize(
    ("keep", "expected_text"), [("first", "seen in 4 of 4"), ("second", "3 of 4 images could")]
)
def test_one_instance_uid_with_other_pixels_is_never_overwritten(
    harness, pacs, keep, expected_text
):
    images = build_study()
    pacs.send_images(
        [*images, dicom.build_uncompressed(images[0], dicom.get_frame_pixels() // 6)], harness.port
    )
    harness.wait_for_states("held")
    assert len(list(harness.installation.spool.iter_names())) == 5
    with pytest.raises(ApplicationError, match="cannot have two images"):
        resolve_hold(harness, "both")

    resolve_hold(harness, keep)
    (report,) = filter_results(pacs.wait_for_results(images[0].StudyInstanceUID), "report")
    assert expected_text in get_report_text(report)
    with pytest.raises(ApplicationError, match="no open hold"):
        resolve_hold(harness, keep)


def test_two_patients_may_really_share_a_study_uid(harness, pacs):
    first = build_study(patient="A")
    second = build_study(patient="B", positive=False, StudyInstanceUID=first[0].StudyInstanceUID)
    pacs.send_images([first[0], *second, *first[1:]], harness.port)
    harness.wait_for_states("held", "held")
    resolve_hold(harness, "both")
    reports = filter_results(pacs.wait_for_results(first[0].StudyInstanceUID, 6), "report")
    assert {r.PatientID: dicom.get_conclusion_code(r) for r in reports} == {
        "A": dicom.ATROPHY,
        "B": dicom.ABSENT,
    }


def test_patients_without_an_id_are_told_apart_by_name(harness, pacs):
    images = build_study(2, PatientID="")
    pacs.send_images([images[0], copy_with(images[1], PatientName="OTHER^")], harness.port)
    assert len(harness.wait_for_states("held", "held")) == 2


def test_image_moved_to_another_patients_study_is_held(harness, pacs):
    images = build_study(patient="WRONG")
    pacs.send_images(
        [*images, copy_with(correct_patient(images)[0], StudyInstanceUID="1.2.3")], harness.port
    )
    harness.wait_for_states("held", "held")
    resolve_hold(harness, "second")
    report = filter_results(pacs.wait_for_results(images[0].StudyInstanceUID), "report")[0]
    assert dicom.get_evidence_uids(report) == {image.SOPInstanceUID for image in images[1:]}


def test_new_image_for_a_withdrawn_study_holds_it_again(harness, pacs):
    *images, late = build_study(5, patient="WRONG")
    pacs.send_images([images[0], *correct_patient(images)], harness.port)
    resolve_hold(harness, "second")
    harness.wait_for_states("withdrawn", "delivered")
    pacs.send_images([late], harness.port)
    harness.wait_for_states("held", "held")
    assert {result.PatientID for result in pacs.received} == {"RIGHT"}
