"""Corrections, holds and IOCM notes, one rule at a time."""

import json

import pytest
from pydicom.sr.codedict import codes
from sqlalchemy import delete, select, update

from dicom_listener.header import PATIENT_STUDY_KEYWORDS
from plugin.core.errors import ApplicationError, ConflictError
from plugin.core.identity import is_same_person
from plugin.database import audit_chain
from plugin.database.tables import AuditEvent, EventIdentifiers
from plugin.learning.training_set import list_labelled_images
from plugin.review.worklist_query import WorklistFilters, select_studies
from testkit.dicom import (
    assign_new_uids,
    build_iocm_note,
    build_uncompressed,
    copy_all_with,
    copy_with,
)
from testkit.pipeline import SIGNER, build_tiny_study, open_pipeline


def search_worklist(pipeline, text):
    with pipeline.harness.database.begin_read() as session:
        query = select_studies(session, WorklistFilters(search=text), SIGNER)
        return [study.id for study in session.scalars(query)]


def get_cited_uids(report_data):
    return [source.reference.uid for source in report_data.sources]


def get_uids(images):
    return [image.SOPInstanceUID for image in images]


def replace_pixels(image, pixel_value):
    return build_uncompressed(image, build_tiny_study([pixel_value])[0].pixel_array)


@pytest.mark.parametrize(
    ("one", "other", "expected"),
    [
        (("7", "", "Doe^Jo", ""), ("7", "NORTH", "DOE^JO^ANN", "19500101"), True),
        (("7", "NORTH", "Doe^Jo", ""), ("7", "SOUTH", "Doe^Jo", ""), False),
        (("7", "NORTH", "Doe^Jo", ""), ("7", "NORTH", "Doe^Jo", ""), True),
        (("7", "", "Doe^Jo", "19500101"), ("7", "", "Roe^Al", "1950-01-01"), True),
        (("7", "", "Doe^Jo", "19500101"), ("7", "", "Doe^Jo", "19500110"), True),
        (("7", "", "Doe^Jo", "19500101"), ("7", "", "Roe^Jo", "19600101"), False),
        (("7", "", "Doe^Jo", ""), ("7", "", "Dow^Jo", ""), True),
        (("7", "", "Doe^Jo", ""), ("7", "", "Roe^Al", ""), False),
        (("0", "", "Doe^Jo", "19500101"), ("0", "", "Doe^Al", "19500101"), False),
        (("UNKNOWN", "", "Doe", "19500101"), ("UNKNOWN", "", "Doe", "19600101"), False),
        (("", "", "Doe^Jo", "19500101"), ("", "", "Doe^Jo", "19600101"), False),
    ],
)
def test_is_same_person_compares_id_issuer_name_and_birth_date(one, other, expected):
    keywords = ("PatientID", "IssuerOfPatientID", "PatientName", "PatientBirthDate")
    blank = dict.fromkeys(PATIENT_STUDY_KEYWORDS, "")
    one, other = (blank | dict(zip(keywords, values, strict=True)) for values in (one, other))
    assert is_same_person(one, other) == is_same_person(other, one) == expected


def test_another_issuer_under_one_study_uid_is_held(pipeline):
    images = build_tiny_study(IssuerOfPatientID="NORTH")
    pipeline.deliver_images(images)
    assert pipeline.deliver_images(copy_all_with(images, IssuerOfPatientID="SOUTH")) == [
        "held",
        "held",
    ]


@pytest.mark.parametrize(
    "correction",
    [
        {"PatientName": "Right^Name"},
        {"PatientBirthDate": "19510202"},
        {"AccessionNumber": "A2"},
        {"AccessionNumber": ""},
        {"PatientName": "Right^Name", "PatientBirthDate": "19510202"},
    ],
)
def test_resend_with_corrected_details_sends_a_new_version_in_a_new_series(pipeline, correction):
    images = build_tiny_study(PatientBirthDate="19500101", AccessionNumber="A1")
    pipeline.deliver_images(images)
    assert pipeline.deliver_images(copy_all_with(images, **correction)) == ["delivered"]
    report_data = pipeline.get_report_data()
    assert (report_data.version, report_data.series.first_version) == (2, 2)
    assert correction.items() <= report_data.patient_study_attributes.items()
    (event,) = pipeline.harness.get_events("identity_corrected")
    assert event["corrected"] == correction


def test_correction_can_be_undone_by_the_original_bytes(pipeline):
    images = build_tiny_study(PatientName="First^")
    for name in ("First^", "Second^", "First^"):
        pipeline.deliver_images(copy_all_with(images, PatientName=name))
    assert pipeline.get_sent("PatientName") == [("First^",), ("Second^",), ("First^",)]


def test_images_with_the_former_name_do_not_undo_a_correction(pipeline):
    *images, late = build_tiny_study(range(4), PatientName="Old^Jo")
    pipeline.deliver_images(images)
    pipeline.deliver_images([copy_with(images[0], PatientName="New^Jo"), images[1], late])
    assert pipeline.get_report_data().patient_study_attributes["PatientName"] == "New^Jo"


def test_correction_reopens_a_signed_study_and_stops_its_undelivered_result(pipeline):
    pipeline.deliver_images(images := build_tiny_study(PatientName="Old^"))
    pipeline.sign_study(1)
    pipeline.receive_objects(copy_all_with(images, PatientName="New^"))
    pipeline.run_step("delivery")  # before the resend has been compared
    assert pipeline.run_until_idle() == ["reopened"]
    assert pipeline.get_sent("PatientName") == [("Old^",)]
    pipeline.sign_study(1)
    assert pipeline.run_until_idle() == ["reviewed"]
    assert pipeline.get_sent("PatientName") == [("Old^",), ("New^",)]


def test_patient_identifiers_of_events_can_be_erased_but_not_edited(pipeline):
    pipeline.deliver_images(images := build_tiny_study(patient="SECRET1", PatientName="Secret^Old"))
    pipeline.deliver_images(copy_all_with(images, PatientName="Secret^New"))
    assert "Secret^New" in pipeline.harness.run_command("audit", "show", "--patient", "SECRET1")
    with pipeline.harness.database.begin_write() as session:
        assert "secret" not in "".join(session.scalars(select(AuditEvent.details))).lower()
        session.execute(update(EventIdentifiers).values(details=json.dumps({"patient_id": "X"})))
        assert "has been changed" in audit_chain.verify_chain(session).error
        session.execute(delete(EventIdentifiers))
        assert audit_chain.verify_chain(session).error is None


@pytest.mark.parametrize("new_uids", [False, True])
@pytest.mark.parametrize(("keep", "resent", "sides"), [("second", 0, "BA"), ("first", 1, "AB")])
def test_resend_of_discarded_side_opens_a_new_hold(pipeline, new_uids, keep, resent, sides):
    images = build_tiny_study()
    versions = images, (assign_new_uids if new_uids else copy_all_with)(images, PatientID="B")
    pipeline.deliver_images(versions[0])
    assert pipeline.deliver_images(versions[1]) == ["held", "held"]
    assert [hold.patient_ids for hold in pipeline.get_holds()] == [("A", "B")]
    pipeline.resolve_hold(keep)
    assert sorted(pipeline.run_until_idle()) == ["delivered", "withdrawn"]
    assert pipeline.deliver_images(versions[resent]) == ["held", "held"]
    assert [hold.patient_ids for hold in pipeline.get_holds()] == [tuple(sides)]
    pipeline.resolve_hold("second")
    assert pipeline.run_until_idle()[resent] == "delivered"
    assert pipeline.get_report_data().patient_study_attributes["PatientID"] == sides[1]


def test_resend_of_the_first_side_makes_it_the_second_and_invalidates_an_older_listing(pipeline):
    pipeline.deliver_images(images := build_tiny_study())
    pipeline.deliver_images(copy_all_with(images, PatientID="B"))
    assert "second: patient B" in pipeline.harness.run_command("holds", "list")
    pipeline.deliver_images(images)
    with pytest.raises(ConflictError, match="is now the second"):
        pipeline.resolve_hold("second")
    assert "second: patient A" in pipeline.harness.run_command("holds", "list")
    pipeline.resolve_hold("second")
    assert pipeline.run_until_idle() == ["delivered", "withdrawn"]


def test_same_pixels_under_another_patient_are_held_without_a_model(tmp_path):
    with open_pipeline(tmp_path, None) as pipeline:
        pipeline.deliver_images(images := build_tiny_study())
        assert pipeline.deliver_images(assign_new_uids(images, PatientID="B")) == ["held", "held"]


def test_same_pixels_under_the_same_patient_are_not_held(pipeline):
    pipeline.deliver_images(images := build_tiny_study())
    assert (
        pipeline.deliver_images(assign_new_uids(images, AccessionNumber="A2")) == ["delivered"] * 2
    )


def test_copy_under_the_same_id_with_a_corrected_name_replaces_the_study(pipeline):
    pipeline.deliver_images(images := build_tiny_study(PatientName="Old^"))
    pipeline.archive.remove_study(images[0].StudyInstanceUID)
    states = pipeline.deliver_images(assign_new_uids(images, PatientName="New^"))
    assert states == ["withdrawn", "delivered"]
    assert (pipeline.get_report_data().version, pipeline.get_tasks()) == (2, [])


def test_decision_waits_for_images_that_are_not_yet_compared(pipeline):
    pipeline.deliver_images(images := build_tiny_study())
    copies = assign_new_uids(images, PatientID="B")
    pipeline.deliver_images(copies[:1])
    pipeline.receive_objects(copies[1:])
    assert not pipeline.resolve_hold("second")
    assert pipeline.run_until_idle() == ["withdrawn", "delivered"]
    assert len(pipeline.harness.get_events("study_held")) == 2


def test_single_image_that_two_patients_may_share_holds_no_third(pipeline):
    pipeline.deliver_images(build_tiny_study((0, 1, 2)))
    pipeline.deliver_images(build_tiny_study((0, 3, 4), "B"))
    pipeline.resolve_hold("both")
    assert pipeline.deliver_images(build_tiny_study((0, 5, 6), "C")) == ["delivered"] * 3


def test_placeholder_id_with_another_name_and_birth_date_is_held(pipeline):
    images = build_tiny_study(range(6), "0", PatientName="Doe^Jo", PatientBirthDate="19500101")
    others = copy_all_with(images[3:], PatientName="Roe^Al", PatientBirthDate="19600101")
    assert pipeline.deliver_images([*images[:3], *others]) == ["held", "held"]
    pipeline.resolve_hold("both")
    pipeline.run_until_idle()
    assert sorted(pipeline.get_sent("PatientName")) == [("Doe^Jo",), ("Roe^Al",)]


@pytest.mark.parametrize("moved", [False, True], ids=["other pixels", "other patient"])
def test_discarded_image_leaves_no_details_on_its_study(pipeline, moved):
    details = {"PatientName": "Intruder^A", "AccessionNumber": "INTRUDER"}
    pipeline.deliver_images(images := build_tiny_study())
    conflicting_image = replace_pixels(images[0], 9)
    if moved:
        pipeline.deliver_images(other := build_tiny_study((7, 8, 9), "B"))
        conflicting_image = copy_with(
            other[2], PatientID="A", StudyInstanceUID=images[0].StudyInstanceUID
        )
    pipeline.deliver_images([copy_with(conflicting_image, **details)])
    pipeline.resolve_hold("first")
    pipeline.run_until_idle()
    attributes = pipeline.get_study(1).patient_study_attributes
    assert (attributes["PatientName"], attributes["AccessionNumber"]) == ("A^", "")
    assert search_worklist(pipeline, "intruder") == []
    assert {name for (name,) in pipeline.get_sent("PatientName")} <= {"A^", "B^"}


@pytest.mark.parametrize("new_uids", [False, True])
def test_forty_moved_images_make_one_hold(pipeline, new_uids):
    pipeline.deliver_images(images := build_tiny_study(range(43)))
    move = assign_new_uids if new_uids else copy_all_with
    pipeline.deliver_images(move(images[3:], PatientID="B", StudyInstanceUID="1.2.3"))
    assert len(pipeline.get_holds()) == 1
    assert "40 images" in pipeline.harness.run_command("holds", "list")
    pipeline.resolve_hold("second")
    assert pipeline.run_until_idle() == ["delivered", "delivered"]
    cited = {len(pipeline.get_report_data(index).sources) for index in (-1, -2)}
    assert cited == {3, 40}


def test_entire_study_with_other_pixels_makes_one_hold(pipeline):
    pipeline.deliver_images(images := build_tiny_study())
    pipeline.deliver_images([replace_pixels(image, 10 + n) for n, image in enumerate(images)])
    assert len(pipeline.get_holds()) == 1
    pipeline.resolve_hold("second")
    assert pipeline.run_until_idle() == ["delivered"]
    assert len(pipeline.harness.get_events("image_discarded")) == 3


@pytest.mark.parametrize(
    "code",
    [
        codes.DCM.RejectedForPatientSafetyReasons,
        codes.DCM.IncorrectModalityWorklistEntry,
        codes.DCM.RejectedForQualityReasons,
    ],
)
def test_iocm_note_removes_images_from_results_and_training(pipeline, code):
    pipeline.deliver_images(images := build_tiny_study(range(5)))
    pipeline.save_review(1)
    pipeline.receive_objects([build_iocm_note(images[3:], code), images[4]])
    assert pipeline.run_until_idle() == ["reopened"]
    assert get_cited_uids(pipeline.get_report_data()) == get_uids(images[:3])
    with pipeline.harness.database.begin_read() as session:
        assert len(list_labelled_images(pipeline.installation, session, "atrophic")) == 3


def test_iocm_note_rejects_an_image_that_arrives_after_it(pipeline):
    images = build_tiny_study(range(4))
    pipeline.receive_objects([build_iocm_note(images[3:])])
    pipeline.deliver_images(images)
    assert get_cited_uids(pipeline.get_report_data()) == get_uids(images[:3])


def test_iocm_note_for_the_wrong_patient_resolves_the_hold_and_keeps_the_right_one(pipeline):
    pipeline.deliver_images(images := build_tiny_study())
    pipeline.deliver_images(copy_all_with(images, PatientID="B"))
    pipeline.receive_objects([build_iocm_note(images)])
    assert pipeline.run_until_idle() == ["withdrawn", "delivered"]


@pytest.mark.parametrize("code", [codes.DCM.DataRetentionPolicyExpired, codes.DCM.OfInterest])
def test_other_key_object_documents_change_nothing(pipeline, code):
    pipeline.deliver_images(images := build_tiny_study())
    pipeline.receive_objects([build_iocm_note(images, code)])
    assert (pipeline.run_until_idle(), pipeline.get_report_data().version) == (["delivered"], 1)


@pytest.mark.parametrize("event", ["hold", "withdrawal"])
def test_batch_stops_at_the_object_after_a_hold_or_withdrawal(pipeline, event):
    def interrupt(_):
        pipeline.archive.before_store = lambda _: None
        if event == "hold":
            pipeline.receive_objects(copy_all_with(images, PatientID="B"))
        else:
            pipeline.harness.run_command("withdraw", "--study", images[0].StudyInstanceUID)

    pipeline.archive.before_store = interrupt
    pipeline.deliver_images(images := build_tiny_study())
    sent = [dataset.SeriesDescription for dataset in pipeline.archive.received]
    assert sent == (["text"] if event == "hold" else ["text", "notice"])


@pytest.mark.parametrize(
    ("correction", "states", "sent"),
    [
        ({"PatientID": "B"}, ["held", "held"], []),
        ({"PatientName": "New^"}, ["delivered"], [("A", "New^")]),
    ],
)
def test_backfill_with_send_applies_a_correction_in_the_pacs(pipeline, correction, states, sent):
    pipeline.archive.objects = build_tiny_study()
    pipeline.run_backfill(send=False)
    assert pipeline.run_until_idle() == ["reported"]
    pipeline.archive.objects = copy_all_with(pipeline.archive.objects, **correction)
    pipeline.run_backfill(send=True)
    assert pipeline.run_until_idle() == states
    assert pipeline.get_sent("PatientID", "PatientName") == sent


def test_withdrawn_study_that_is_sent_again_waits_for_a_decision(pipeline):
    pipeline.deliver_images(images := build_tiny_study())
    pipeline.harness.run_command("withdraw", "--study", images[0].StudyInstanceUID)
    pipeline.run_until_idle()
    for keep, state in (("first", "withdrawn"), ("second", "delivered")):
        pipeline.receive_objects(images)
        assert pipeline.run_until_idle() == ["held"]
        pipeline.resolve_hold(keep)
        assert pipeline.run_until_idle() == [state]
    assert pipeline.get_sent("SeriesDescription") == [("text",), ("notice",), ("text",)]


def test_withdraw_rejects_an_unknown_or_ambiguous_study(pipeline):
    pipeline.deliver_images(images := build_tiny_study())
    pipeline.deliver_images(copy_all_with(images, PatientID="B"))
    arguments = "withdraw", "--study", images[0].StudyInstanceUID
    with pytest.raises(ApplicationError, match="No study on record"):
        pipeline.harness.run_command("withdraw", "--study", "1.2.3")
    with pytest.raises(ApplicationError, match="Name one with --patient"):
        pipeline.harness.run_command(*arguments)
    pipeline.harness.run_command(*arguments, "--patient", "A")
    assert pipeline.run_until_idle() == ["withdrawn", "delivered"]


def test_corrected_copy_of_a_signed_study_waits_for_a_signature(pipeline):
    pipeline.deliver_images(images := build_tiny_study(PatientName="Old^"))
    pipeline.sign_study(1)
    pipeline.run_until_idle()
    pipeline.archive.remove_study(images[0].StudyInstanceUID)
    copies = assign_new_uids(images, PatientName="New^")
    assert (
        pipeline.deliver_images(copies)
        == pipeline.deliver_images(copies)
        == ["withdrawn", "reopened"]
    )
    pipeline.sign_study(2)
    pipeline.run_until_idle()
    assert pipeline.get_sent("PatientName") == [("Old^",), ("Old^",), ("New^",)]


def test_original_that_arrives_after_its_corrected_copy_is_held(pipeline):
    pipeline.deliver_images(images := build_tiny_study(PatientName="Old^"))
    pipeline.deliver_images(assign_new_uids(images, PatientName="New^"))
    assert pipeline.deliver_images(images) == ["held", "held"]


def test_resend_with_another_name_under_a_placeholder_id_is_held(pipeline):
    pipeline.deliver_images(images := build_tiny_study(patient="0", PatientName="Doe^Jo"))
    assert pipeline.deliver_images([copy_with(images[0], PatientName="Doe^Al")]) == ["held", "held"]


def test_copy_of_a_withdrawn_study_under_the_same_patient_is_held(pipeline):
    pipeline.deliver_images(images := build_tiny_study())
    pipeline.harness.run_command("withdraw", "--study", images[0].StudyInstanceUID)
    assert pipeline.deliver_images(assign_new_uids(images)) == ["withdrawn", "held"]
    pipeline.resolve_hold("second")
    assert pipeline.run_until_idle() == ["withdrawn", "delivered"]


def test_iocm_note_does_not_reject_another_person_with_the_same_placeholder_id(pipeline):
    pipeline.deliver_images(images := build_tiny_study(patient="0", PatientName="Doe^"))
    pipeline.receive_objects([build_iocm_note(images)])
    assert pipeline.deliver_images(copy_all_with(images, PatientName="Roe^")) == [
        "withdrawn",
        "delivered",
    ]
