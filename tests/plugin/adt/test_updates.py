"""The effect of ADT messages on studies, holds and deliveries."""

import pytest
from sqlalchemy import select

from plugin.core.errors import ApplicationError
from plugin.core.events import SERVICE
from plugin.database.tables import Base, Patient
from plugin.operations import erasure
from plugin.operations.erasure_selection import PatientSelector
from testkit import dicom
from testkit.adt import build_adt, receive_adt
from testkit.console import ConsoleClient
from testkit.pipeline import build_tiny_study, open_pipeline
from tests.plugin.web.pipeline_console import get_page_text, serve_console

ORIGINAL = {"PatientName": "Doe^Jane", "PatientBirthDate": "19500101"}
LATER = "20200102120000+0000"


@pytest.fixture
def images(pipeline):
    images = build_tiny_study((0, 1), **ORIGINAL)
    pipeline.deliver_images(images)
    return images


def send_adt(pipeline, *arguments, **fields):
    assert receive_adt(pipeline, build_adt(*arguments, **fields))[1] == "AA"


def merge_patient(pipeline, trigger="A40"):
    send_adt(pipeline, trigger, "B^^^HOSP", prior="A^^^HOSP")


def correct_archive(pipeline, **attributes):
    """Change the archive's patient details as its own ADT interface would, with no resend."""
    pipeline.archive.objects = dicom.copy_all_with(pipeline.archive.objects, **attributes)
    pipeline.retry_deliveries()
    return pipeline.run_until_idle()


def get_name(pipeline, study_id=1):
    return pipeline.get_study(study_id).patient_study_attributes["PatientName"]


def dump_database(pipeline):
    with pipeline.harness.database.begin_read() as session:
        return str([session.execute(table.select()).all() for table in Base.metadata.sorted_tables])


@pytest.mark.parametrize("listed_name", ["Roe^Jane", "ROE^JANE"])
def test_corrected_result_waits_until_archive_lists_new_name(pipeline, images, listed_name):
    send_adt(pipeline, "A31")
    pipeline.run_until_idle()
    assert pipeline.get_sent("PatientName") == [("Doe^Jane",)]
    assert "waiting until it shows the patient details" in pipeline.harness.get_studies()[0].note
    assert correct_archive(pipeline, PatientName=listed_name) == ["delivered"]
    assert pipeline.get_sent("PatientName") == [("Doe^Jane",), ("Roe^Jane",)]
    (event,) = pipeline.harness.get_events("identity_corrected")
    assert (event["actor"], event["address"]) == ("HL7 ADT", "127.0.0.1")


def test_result_for_archive_without_queries_waits_for_resend(pipeline):
    pipeline.archive.supports_queries = False
    pipeline.deliver_images(images := build_tiny_study((0, 1), **ORIGINAL))
    send_adt(pipeline)
    pipeline.run_until_idle()
    assert len(pipeline.get_sent()) == 1
    pipeline.receive_objects(dicom.copy_all_with(images, PatientName="Roe^Jane"))
    pipeline.retry_deliveries()
    assert pipeline.run_until_idle() == ["delivered"]
    assert pipeline.get_sent("PatientName")[1:] == [("Roe^Jane",)]


def test_older_dicom_objects_do_not_undo_correction(pipeline, images):
    send_adt(pipeline)
    late_image = build_tiny_study((7,), StudyInstanceUID=images[0].StudyInstanceUID, **ORIGINAL)
    for objects in (
        images,
        dicom.copy_all_with(images, PatientName="Roe^Jane"),
        images,
        late_image,
    ):
        pipeline.deliver_images(objects)
        assert get_name(pipeline) == "Roe^Jane"
    pipeline.deliver_images(dicom.assign_new_uids(images))
    assert get_name(pipeline, 2) == "Roe^Jane"
    assert ("Doe^Jane",) not in pipeline.get_sent("PatientName")[1:]


def test_older_resend_does_not_undo_correction_that_pacs_sent_first(pipeline):
    pipeline.archive.supports_queries = False
    pipeline.deliver_images(images := build_tiny_study((0, 1), **ORIGINAL))
    pipeline.receive_objects(dicom.copy_all_with(images, PatientName="Roe^Jane"))
    pipeline.run_until_idle("comparing")
    send_adt(pipeline)
    assert pipeline.deliver_images(images) == ["delivered"]
    assert pipeline.get_sent("PatientName") == [("Doe^Jane",), ("Roe^Jane",)]


def test_pacs_can_correct_again_after_update(pipeline, images):
    send_adt(pipeline)
    for objects in (dicom.copy_all_with(images, PatientName="Poe^Jane"), images):
        pipeline.deliver_images(objects)
        assert get_name(pipeline) == "Poe^Jane"


def test_repeated_or_older_message_does_not_undo_correction(pipeline, images):
    first = build_adt(name="Poe^Jane", time=LATER)
    receive_adt(pipeline, first)
    send_adt(pipeline, time=LATER)
    event_count = pipeline.count_events()
    assert receive_adt(pipeline, first)[1] == "AA"
    assert pipeline.count_events() == event_count
    send_adt(pipeline, name="Doe^Jane")
    assert get_name(pipeline) == "Roe^Jane"
    send_adt(pipeline, name="Doe^Jane", time="20200103")
    assert get_name(pipeline) == "Doe^Jane"


def test_delayed_message_does_not_undo_correction_from_pacs(pipeline, images):
    pipeline.deliver_images(dicom.copy_all_with(images, PatientName="Roe^Jane"))
    send_adt(pipeline, name="Doe^Jane")
    assert get_name(pipeline) == "Roe^Jane"


def test_signed_study_is_reopened_only_by_real_change(pipeline, images):
    pipeline.sign_study(1)
    send_adt(pipeline, name="DOE^JANE", born="19500101")
    assert pipeline.run_until_idle() == ["reviewed"]
    send_adt(pipeline)
    assert pipeline.run_until_idle() == ["reopened"]


def test_other_patients_leave_no_trace(pipeline, capfd):
    pipeline.deliver_images(build_tiny_study((0,), "A", IssuerOfPatientID="OTHER"))
    pipeline.deliver_images(build_tiny_study((1,), "0"))
    before = dump_database(pipeline)
    for ids in ("A^^^HOSP", "A^^^OTHER", "0^^^HOSP", "Z^^^HOSP"):
        send_adt(pipeline, "A08", ids)
        send_adt(pipeline, "A40", "B^^^HOSP", prior=ids)
    assert dump_database(pipeline) == before
    assert receive_adt(pipeline, build_adt(ids="Z^^^HOSP", born="Roe"))[1] == "AE"
    assert "Roe" not in dump_database(pipeline) + "".join(capfd.readouterr())


def test_other_name_and_birth_date_is_held_and_can_be_declined(pipeline, images):
    message = build_adt(name="Poe^John", born="19700707")
    receive_adt(pipeline, message)
    assert pipeline.run_until_idle() == ["held"]
    with pytest.raises(ApplicationError, match="two identities"):
        pipeline.resolve_hold("both")
    pipeline.resolve_hold("first")
    receive_adt(pipeline, message)
    assert (pipeline.run_until_idle(), get_name(pipeline)) == (["delivered"], "Doe^Jane")


@pytest.mark.parametrize("trigger", ["A40", "A47"])
def test_new_id_is_held_then_sent_once_archive_lists_it(pipeline, images, trigger):
    merge_patient(pipeline, trigger)
    assert (pipeline.run_until_idle(), pipeline.get_study(1).patient_id) == (["held"], "A")
    pipeline.resolve_hold("second")
    pipeline.receive_objects(images)
    pipeline.run_until_idle()
    assert pipeline.get_sent("PatientID") == [("A",)]
    assert correct_archive(pipeline, PatientID="B", PatientName="Roe^Jane") == ["delivered"]
    assert pipeline.get_sent("PatientID", "PatientName")[1:] == [("B", "Roe^Jane")]
    assert not pipeline.get_tasks()
    assert pipeline.deliver_images(build_tiny_study((5,), **ORIGINAL)) == ["delivered", "held"]


def test_hold_shows_both_identities(pipeline, images):
    merge_patient(pipeline)
    listing = " ".join(pipeline.harness.run_command("holds", "list").split())
    assert "first: patient A (Doe^Jane" in listing
    assert "second: patient B (Roe^Jane" in listing
    with serve_console(pipeline) as harness:
        text = get_page_text(ConsoleClient(harness, "admin", "--role", "admin").get("/status"))
    assert "If kept, the ADT message is applied" in text
    assert pipeline.get_study(1).patient_id == "A"  # the preview was rolled back


def test_later_messages_for_new_id_replace_open_hold(pipeline, images):
    merge_patient(pipeline)
    send_adt(pipeline, "A47", "C^^^HOSP", prior="B^^^HOSP")
    send_adt(pipeline, "A08", "C^^^HOSP", "Poe^Jane")
    assert len(pipeline.get_holds()) == 1
    pipeline.resolve_hold("second")
    assert (pipeline.get_study(1).patient_id, get_name(pipeline)) == ("C", "Poe^Jane")


def test_rejected_image_stays_out_under_both_ids(pipeline, images):
    pipeline.receive_objects([dicom.build_iocm_note(images[:1])])
    merge_patient(pipeline)
    pipeline.resolve_hold("second")
    pipeline.receive_objects([images[0], dicom.copy_with(images[0], PatientID="B")])
    assert len(pipeline.harness.get_events("object_ignored")) == 2


def test_failed_commit_is_not_acknowledged(pipeline, images, monkeypatch):
    def fail_flush(transaction):
        raise TimeoutError

    message = build_adt()
    with monkeypatch.context() as patch:
        patch.setattr("plugin.database.audit_chain.AuditTransaction.flush", fail_flush)
        assert receive_adt(pipeline, message)[1] == "AR"
    assert get_name(pipeline) == "Doe^Jane"
    assert (receive_adt(pipeline, message)[1], get_name(pipeline)) == ("AA", "Roe^Jane")


def test_merge_keeps_split_and_erasure_removes_both_ids(tmp_path, bundle, database_settings):
    with open_pipeline(tmp_path, bundle, **database_settings) as pipeline:
        pipeline.deliver_images(build_tiny_study((0,), "OLD-ID", **ORIGINAL))
        pipeline.save_review(1)
        with pipeline.harness.database.begin_write() as session:
            session.scalar(select(Patient)).held_out = True
        send_adt(pipeline, "A40", "NEW-ID^^^HOSP", prior="OLD-ID^^^HOSP")
        pipeline.resolve_hold("second")
        with pipeline.harness.database.begin_read() as session:
            assert session.scalars(select(Patient.held_out)).all() == [True, True]
        selector = PatientSelector("NEW-ID")
        plan = erasure.plan_erasure(pipeline.installation, selector)
        erasure.erase_patient(pipeline.installation, selector, SERVICE, plan)
        content = dump_database(pipeline).lower()
        assert [word for word in ("old-id", "new-id", "jane") if word in content] == []
