"""HL7 and FHIR results of a patient whose identity an ADT message changes."""

import pytest

from plugin.core.events import SERVICE
from plugin.operations import erasure
from plugin.operations.erasure_selection import PatientSelector
from plugin.pipeline.hold_effects import preview_choices
from plugin.pipeline.resolution import withdraw_by_uid
from testkit.adt import build_adt, receive_adt
from testkit.dicom import copy_all_with
from testkit.pipeline import build_tiny_study, open_pipeline
from testkit.record_system import get_fields

PATIENT = {"PatientName": "Doe^Jane", "IssuerOfPatientID": "HOSP"}


@pytest.fixture
def pipeline(tmp_path, bundle, record_system):
    with open_pipeline(tmp_path, bundle, records=[record_system.hl7]) as pipeline:
        pipeline.deliver_images(build_tiny_study((0, 1), **PATIENT))
        yield pipeline


def send_merge(pipeline):
    receive_adt(pipeline, build_adt("A40", "B^^^HOSP", "Doe^Jane", prior="A^^^HOSP"))


def apply_merge(pipeline):
    send_merge(pipeline)
    pipeline.resolve_hold("second")
    pipeline.run_until_idle()


def correct_archive(pipeline, **attributes):
    pipeline.archive.objects = copy_all_with(pipeline.archive.objects, **attributes)


def sign_and_send(pipeline):
    pipeline.sign_study(1, last_review_id=pipeline.get_study(1).review_id or 0)
    pipeline.run_until_idle()


def get_history(record_system):
    """Return the patient ID and the conclusion's OBX-11 of each message."""
    return [
        (get_fields(message, "PID-3")[0].split("^")[0], get_fields(message, "OBX-11")[0])
        for message in record_system.send_request("messages")
    ]


def test_merged_result_is_sent_while_pacs_lists_former_id(pipeline, record_system):
    sign_and_send(pipeline)
    send_merge(pipeline)
    previews = preview_choices(pipeline.installation, pipeline.get_holds()[0].id)
    declined, applied = (preview.effects[0] for preview in previews)
    assert (declined.withdraw_from, applied.withdraw_from) == ([], ["hl7"])
    assert "withdraws its results at hl7. No new result is sent" in applied.description
    pipeline.resolve_hold("second")
    pipeline.run_until_idle()
    sign_and_send(pipeline)
    assert get_history(record_system) == [("A", "F"), ("A", "W"), ("B", "F")]
    assert pipeline.get_tasks() == []
    assert ("B",) not in pipeline.get_sent("PatientID")


@pytest.mark.parametrize("listed_ids", [["C"], ["B", "A"]])
def test_other_change_in_pacs_stops_merged_result(pipeline, record_system, listed_ids):
    apply_merge(pipeline)
    for patient_id in listed_ids:
        correct_archive(pipeline, PatientID=patient_id)
        pipeline.retry_deliveries()
        pipeline.run_until_idle()
    sign_and_send(pipeline)
    assert get_history(record_system) == []
    assert "hl7" in {task.destination for task in pipeline.get_tasks()}


@pytest.mark.parametrize(("listed_name", "expected"), [("ROE^JANE", [("A", "F")]), ("Zoe^Ann", [])])
def test_pacs_may_list_name_of_earlier_message(pipeline, record_system, listed_name, expected):
    for name in ("Roe^Jane", "Poe^Jane"):
        receive_adt(pipeline, build_adt(name=name))
    pipeline.run_until_idle()
    correct_archive(pipeline, PatientName=listed_name)
    sign_and_send(pipeline)
    assert get_history(record_system) == expected


def test_unconfirmed_result_is_sent_once_pacs_confirms_study(pipeline, record_system):
    correct_archive(pipeline, PatientID="B")
    sign_and_send(pipeline)
    apply_merge(pipeline)
    pipeline.archive.available = False
    sign_and_send(pipeline)
    assert get_history(record_system) == []
    pipeline.archive.available = True
    pipeline.retry_deliveries()
    assert pipeline.run_until_idle() == ["reviewed"]
    assert get_history(record_system) == [("B", "F")]
    assert pipeline.get_tasks() == []


def test_erasure_includes_withdrawn_study_under_former_id(pipeline):
    installation, images = pipeline.installation, build_tiny_study((5, 6), **PATIENT)
    pipeline.deliver_images(images)
    withdraw_by_uid(installation, images[0].StudyInstanceUID, None, SERVICE)
    apply_merge(pipeline)
    sign_and_send(pipeline)
    selector = PatientSelector("B")
    plan = erasure.plan_erasure(installation, selector)
    erasure.erase_patient(installation, selector, SERVICE, plan)
    assert [pipeline.get_study(study_id).patient_id for study_id in (1, 2)] == ["", ""]
    assert list(installation.spool.iter_names()) == []
