"""Results on their way through the outbox to HL7 and FHIR destinations."""

from contextlib import ExitStack
from datetime import timedelta
from unittest.mock import patch

import pytest
from sqlalchemy import select, update

from dicom_listener.client.store import StoreResponse
from monai_bundle.core.results import FrameResult, ScoredFrame
from plugin.core.errors import ApplicationError
from plugin.core.events import SERVICE
from plugin.database.tables import Image, ResultObject, Study, get_utc_now
from plugin.delivery import destinations, tasks
from plugin.operations import backup, erasure
from plugin.operations.erasure_selection import PatientSelector
from plugin.pipeline.hold_effects import preview_choices
from plugin.pipeline.resolution import withdraw_by_uid
from plugin.pipeline.retention import RetentionStage
from plugin.records.mllp_client import MllpClient
from testkit.console import ConsoleClient
from testkit.dicom import copy_all_with
from testkit.pipeline import build_tiny_study, open_pipeline
from testkit.processes import find_free_port
from testkit.record_system import get_fields
from tests.plugin.web.pipeline_console import get_page_text, serve_console


@pytest.fixture
def create_pipeline(tmp_path, bundle, record_system):
    """A function that returns a pipeline with a PACS, and HL7 and FHIR with the given options."""
    with ExitStack() as stack:

        def create(settings=None, model=bundle, **options):
            records = [record_system.hl7 | options, record_system.fhir | options]
            return stack.enter_context(
                open_pipeline(tmp_path, model, records=records, **settings or {})
            )

        yield create


def build_images(**attributes):
    return build_tiny_study(**{"IssuerOfPatientID": "NORTH"} | attributes)


def sign_and_send(pipeline, study_id=1):
    pipeline.sign_study(study_id)
    return pipeline.run_until_idle()


def retry_hl7(pipeline):
    destinations.retry_deliveries(pipeline.installation, "hl7", SERVICE)
    return pipeline.run_until_idle()


def get_hl7_history(record_system):
    """Return PID-3, OBR-25 and the conclusion's OBX-11 of each message."""
    return [
        tuple(get_fields(message, name)[0] for name in ("PID-3", "OBR-25", "OBX-11"))
        for message in record_system.get_messages()
    ]


def get_fhir_history(record_system):
    reports = (bundle["entry"][-1]["resource"] for bundle in record_system.get_transactions())
    return [(each["subject"]["identifier"]["value"], each["status"]) for each in reports]


def describe_tasks(pipeline):
    with pipeline.harness.database.begin_read() as session:
        return [tasks.describe_task(t, ["hl7", "fhir"]) for t in tasks.get_open_tasks(session)]


def test_only_signed_results_are_sent_by_default(create_pipeline, record_system):
    pipeline = create_pipeline()
    assert pipeline.deliver_images(build_images()) == ["delivered"]
    assert get_hl7_history(record_system) == get_fhir_history(record_system) == []
    assert sign_and_send(pipeline) == ["reviewed"]
    assert get_hl7_history(record_system) == [("A^^^NORTH^MR", "F", "F")]
    assert get_fhir_history(record_system) == [("A", "final")]
    assert len(pipeline.archive.received) == 6


def test_each_change_reaches_the_record_in_order(create_pipeline, record_system):
    pipeline, images = create_pipeline(preliminary=True), build_images()
    pipeline.deliver_images(images)
    pipeline.deliver_images(images)  # a resend sends nothing
    pipeline.archive.remove_study(images[0].StudyInstanceUID)
    corrected = copy_all_with(images, PatientName="Right^Name")
    assert pipeline.deliver_images(corrected) == ["delivered"]
    sign_and_send(pipeline)
    sign_and_send(pipeline)
    pipeline.archive.remove_study(images[0].StudyInstanceUID)
    pipeline.deliver_images(copy_all_with(corrected, PatientID="B"))
    previews = preview_choices(pipeline.installation, pipeline.get_holds()[0].id)
    effects = next(each.effects for each in previews if each.keep == "second")
    assert effects[0].withdraw_from == ["PACS", "fhir", "hl7"]
    pipeline.resolve_hold("second")
    assert pipeline.run_until_idle()[0] == "withdrawn"
    first, second = "A^^^NORTH^MR", "B^^^NORTH^MR"
    assert get_hl7_history(record_system) == [
        *((first, *statuses) for statuses in ("PP", "PP", "FF", "CC", "CW")),
        (second, "P", "P"),
    ]
    statuses = ["preliminary", "preliminary", "final", "corrected", "entered-in-error"]
    expected = [*(("A", status) for status in statuses), ("B", "preliminary")]
    assert get_fhir_history(record_system) == expected
    messages = record_system.send_request("messages")
    assert get_fields(messages[1], "PID-5") == ["Right^Name"]
    assert len({get_fields(message, "OBR-3")[0] for message in messages[:5]}) == 1
    for resource_type in ("DiagnosticReport", "Observation"):
        stored = record_system.get_resources(resource_type)
        assert {(r["subject"]["identifier"]["value"], r["status"]) for r in stored} == {
            *expected[-2:]
        }
    assert {task.destination for task in pipeline.get_tasks()} <= {"PACS"}


def test_removed_grade_is_retracted(create_pipeline, record_system):
    pipeline = create_pipeline()
    pipeline.deliver_images(build_images())
    pipeline.sign_study(1, outcome="positive", grade="C-2")
    pipeline.run_until_idle()
    pipeline.sign_study(1, last_review_id=1)
    pipeline.run_until_idle()
    message = record_system.get_messages()[-1]
    statuses = dict(zip(get_fields(message, "OBX-3"), get_fields(message, "OBX-11"), strict=True))
    assert statuses["KIMURA-TAKEMOTO^Kimura-Takemoto grade^99ANTRUM"] == "D"
    observations = record_system.get_resources("Observation")
    assert sorted(each["status"] for each in observations) == ["corrected", "entered-in-error"]


def test_corrected_issuer_withdraws_the_signed_result(create_pipeline, record_system):
    pipeline, images = create_pipeline(assigning_authority="MAIN"), build_tiny_study()
    pipeline.deliver_images(images)
    sign_and_send(pipeline)
    pipeline.archive.remove_study(images[0].StudyInstanceUID)
    pipeline.deliver_images(copy_all_with(images, IssuerOfPatientID="NORTH"))
    withdrawn = [("A^^^MAIN^MR", "F", "F"), ("A^^^MAIN^MR", "C", "W")]
    assert get_hl7_history(record_system) == withdrawn
    sign_and_send(pipeline)
    assert get_hl7_history(record_system) == [*withdrawn, ("A^^^NORTH^MR", "F", "F")]


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [({"PatientID": "UNKNOWN"}, "placeholder"), ({"IssuerOfPatientID": ""}, "assigning_authority")],
)
def test_unidentified_patient_raises_a_task(create_pipeline, record_system, attributes, expected):
    pipeline = create_pipeline(preliminary=True)
    pipeline.deliver_images(build_images(**attributes))
    assert [expected in text for text in describe_tasks(pipeline)] == [True, True]
    assert get_hl7_history(record_system) == get_fhir_history(record_system) == []
    assert len(pipeline.archive.received) == 3


def test_new_assigning_authority_sends_the_waiting_result(create_pipeline, record_system):
    images = build_tiny_study()
    create_pipeline(preliminary=True).deliver_images(images)
    restarted = create_pipeline(model=None, preliminary=True, assigning_authority="MAIN")
    restarted.archive.objects += images
    assert restarted.run_until_idle() == ["delivered"]
    assert get_hl7_history(record_system) == [("A^^^MAIN^MR", "P", "P")]
    assert restarted.get_tasks() == []


def test_study_that_the_pacs_has_removed_is_not_sent(create_pipeline, record_system):
    pipeline, images = create_pipeline(), build_images()
    pipeline.deliver_images(images)
    pipeline.archive.remove_study(images[0].StudyInstanceUID)
    sign_and_send(pipeline)
    assert get_hl7_history(record_system) == get_fhir_history(record_system) == []
    assert any("not sent to hl7, because PACS no longer" in t for t in describe_tasks(pipeline))


def test_pacs_outage_does_not_stop_the_record(create_pipeline, record_system):
    pipeline = create_pipeline()
    pipeline.deliver_images(build_images())
    pipeline.archive.available = False
    sign_and_send(pipeline)
    assert get_fhir_history(record_system) == [("A", "final")]


def test_lost_acknowledgement_resends_the_same_message(create_pipeline, record_system):
    pipeline = create_pipeline()
    pipeline.deliver_images(build_images())
    with patch("plugin.records.mllp_client.parse_acknowledgement") as parse:
        parse.return_value = StoreResponse(False, "lost", conclusive=False)
        assert sign_and_send(pipeline) == ["failed"]
    assert retry_hl7(pipeline) == ["reviewed"]
    messages = record_system.get_messages()
    assert len(messages) >= 2
    assert len(set(messages)) == 1


def test_new_result_waits_for_a_refused_withdrawal(create_pipeline, record_system):
    pipeline, images = create_pipeline(preliminary=True), build_images()
    pipeline.deliver_images(images)
    pipeline.archive.remove_study(images[0].StudyInstanceUID)
    pipeline.deliver_images(copy_all_with(images, PatientID="B"))
    pipeline.resolve_hold("second")
    with patch.object(MllpClient, "send_message", return_value=StoreResponse(False, "AR")) as send:
        pipeline.run_until_idle()
    assert {call.args[0].envelope.status for call in send.call_args_list} == {"withdrawn"}
    assert any("newer results wait" in text for text in describe_tasks(pipeline))
    retry_hl7(pipeline)
    assert [status for *_, status in get_hl7_history(record_system)] == ["P", "W", "P"]


def test_outage_leaves_only_the_latest_version_to_send(tmp_path, bundle, record_system):
    table = record_system.hl7 | {"preliminary": True}
    with open_pipeline(tmp_path, bundle, records=[table | {"port": find_free_port()}]) as pipeline:
        images = build_tiny_study(range(4), IssuerOfPatientID="NORTH")
        pipeline.deliver_images(images[:3])
        assert pipeline.deliver_images(images[3:]) == ["failed"]
    with open_pipeline(tmp_path, None, records=[table]) as pipeline:
        pipeline.archive.objects += images
        assert retry_hl7(pipeline) == ["delivered"]
    (message,) = record_system.get_messages()
    assert "Version 2" in message


def test_signing_dialog_says_what_goes_where(create_pipeline):
    pipeline = create_pipeline(attach_pdf=True)
    pipeline.deliver_images(build_tiny_study())
    with serve_console(pipeline) as harness:
        client = ConsoleClient(harness)
        client.open_study(1).save(outcome="negative")
        text = get_page_text(client.get("/studies/1"))
    assert "the outlines and the summary image, to PACS. It replaces" in text
    assert "with the PDF, to the patient record at hl7 by HL7. This will not be sent" in text


def test_record_destination_works_alone(tmp_path, bundle, record_system):
    with open_pipeline(tmp_path, bundle, record_system.fhir) as pipeline:
        images = build_images()
        assert pipeline.deliver_images(images) == ["reported"]
        assert sign_and_send(pipeline) == ["reviewed"]
        withdraw_by_uid(pipeline.installation, images[0].StudyInstanceUID, None, SERVICE)
        assert pipeline.run_until_idle() == ["withdrawn"]
        assert pipeline.get_tasks() == []
    assert get_fhir_history(record_system) == [("A", "final"), ("A", "entered-in-error")]


def test_outbox_does_not_move_to_another_protocol(tmp_path, bundle, record_system):
    with open_pipeline(tmp_path, bundle) as pipeline:
        pipeline.deliver_images(build_images())
    with (
        pytest.raises(ApplicationError, match="another protocol"),
        open_pipeline(tmp_path, None, record_system.hl7 | {"name": "PACS"}),
    ):
        pass
    with (
        open_pipeline(tmp_path, None, record_system.hl7) as pipeline,
        pytest.raises(ApplicationError, match="none is configured for its protocol"),
    ):
        destinations.retry_deliveries(pipeline.installation, "PACS", SERVICE)


def test_retention_backup_and_erasure_cover_records(create_pipeline, record_system, tmp_path):
    pipeline = create_pipeline({"results": {"pdf": True}}, preliminary=True, attach_pdf=True)
    installation, images = pipeline.installation, build_images()
    negative = ScoredFrame(FrameResult(outcome="negative", probability=0.1))
    pipeline.workers.scored_frames_by_uid = {image.SOPInstanceUID: negative for image in images}
    assert pipeline.deliver_images(images) == ["delivered"]
    assert get_fields(record_system.get_messages()[0], "OBX-2")[-1] == "ED"
    with installation.database.begin_write() as session:
        session.execute(update(Study).values(created_at=get_utc_now() - timedelta(days=2)))
        session.execute(update(Image).values(received_at=get_utc_now() - timedelta(days=2)))
    RetentionStage(installation, 1)._run_step()
    with installation.database.begin_read() as session:
        removed = session.scalars(select(ResultObject.object_type).filter_by(file_removed=True))
        assert set(removed) == {"sheet", "pdf", "record with PDF"}
    backup.create_backup(installation, tmp_path / "backup", SERVICE)
    selector = PatientSelector("A")
    plan = erasure.plan_erasure(installation, selector)
    erasure.erase_patient(installation, selector, SERVICE, plan)
    assert list(installation.spool.iter_names()) == []
