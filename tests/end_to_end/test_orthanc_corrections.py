"""Patient corrections through Orthanc's API, and what Orthanc stores afterwards."""

from contextlib import contextmanager

import pytest

from plugin.delivery import tasks
from testkit import dicom
from testkit.console import ConsoleClient
from testkit.dicom import build_study, filter_results, get_conclusion_code, get_report_text
from testkit.harness import ServiceHarness
from testkit.processes import wait_until

CORRECT_PATIENT = {"PatientID": "RIGHT", "PatientName": "Right^"}
UID_KEYWORDS = ["StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID"]


@pytest.fixture
def run_delivered_study(tmp_path, bundle, orthanc):
    """Start both sides, and have Orthanc route a study whose results come back."""

    @contextmanager
    def run_servers(protocol="dimse", **options):
        peer = {"url": f"{orthanc.url}/dicom-web"} if protocol == "web" else orthanc.destination
        harness = ServiceHarness(tmp_path, bundle, [peer | options], {"port": orthanc.antrum_port})
        with orthanc.run(tmp_path, routing=True, OverwriteInstances=True), harness.run():
            orthanc.upload(images := build_study(3, patient="WRONG"))
            harness.wait_for_states("delivered")
            yield harness, images

    return run_servers


def modify_patient(orthanc, **request):
    (resource,) = orthanc.send_request("GET", "/patients").json()
    orthanc.send_request("POST", f"/patients/{resource}/modify", json={"Force": True, **request})
    return f"/patients/{resource}"


def get_patient_ids(orthanc):
    patients = orthanc.send_request("GET", "/patients?expand").json()
    return sorted(patient["MainDicomTags"]["PatientID"] for patient in patients)


def get_reports(orthanc, patient_id):
    return [
        result
        for result in orthanc.get_results()
        if result.PatientID == patient_id and result.Modality == "SR"
    ]


def wait_until_tasks_close(harness):
    def count_open_tasks():
        with harness.database.begin_read() as session:
            return len(tasks.get_open_tasks(session))

    wait_until(lambda: harness.get_events("task_closed") and count_open_tasks() == 0)


@pytest.mark.parametrize(
    ("keep", "protocol"),
    [([], "dimse"), ([], "web"), (UID_KEYWORDS, "dimse")],
)
def test_modify_holds_once_and_never_re_creates_the_patient(
    orthanc, run_delivered_study, keep, protocol
):
    with run_delivered_study(protocol, rejection_notes=True) as (harness, _):
        user = ConsoleClient(harness)
        user.open_study(1).save("accept")
        orthanc.send_request("DELETE", modify_patient(orthanc, Replace=CORRECT_PATIENT, Keep=keep))
        harness.wait_for_states("held", "held")
        assert user.open_study(1).sign().status_code == 400
        harness.run_command("holds", "resolve", 1, "--keep", "second")
        harness.wait_for_states("withdrawn", "delivered")
        wait_until_tasks_close(harness)
        assert len(harness.get_events("study_held")) == 2
        assert get_patient_ids(orthanc) == ["RIGHT"]
        latest = filter_results(get_reports(orthanc, "RIGHT"), "report")[-1]
        assert "It replaces version 1" in get_report_text(latest)


def test_modify_that_keeps_source_sends_notice_under_wrong_patient(
    orthanc, run_delivered_study, tmp_path
):
    with run_delivered_study() as (harness, images):
        modify_patient(orthanc, Replace=CORRECT_PATIENT)
        harness.wait_for_states("held", "held")
        harness.run_command("holds", "resolve", 1, "--keep", "second")
        wait_until_tasks_close(harness)
        notices = filter_results(
            orthanc.get_results(images[0].StudyInstanceUID), "results withdrawn"
        )
        assert sorted(notice.Modality for notice in notices) == ["OT", "SR"]
        assert "WITHDRAWN" in map(get_conclusion_code, get_reports(orthanc, "WRONG"))
        assert [dicom.run_dciodvfy(notice, tmp_path) for notice in notices] == [[], []]


def test_modify_of_name_only_needs_no_administrator(orthanc, run_delivered_study):
    with run_delivered_study() as (harness, _):
        replace = {"PatientID": "WRONG", "PatientName": "Corrected^"}
        (old_study,) = orthanc.send_request("GET", "/studies").json()
        modify_patient(orthanc, Replace=replace)
        orthanc.send_request("DELETE", f"/studies/{old_study}")
        harness.wait_for_states("withdrawn", "delivered")
        wait_until_tasks_close(harness)
        assert {str(report.PatientName) for report in get_reports(orthanc, "WRONG")} == {
            "Corrected^"
        }


def test_signing_does_not_re_create_a_deleted_patient(orthanc, run_delivered_study):
    with run_delivered_study() as (harness, _):
        (patient,) = orthanc.send_request("GET", "/patients").json()
        orthanc.send_request("DELETE", f"/patients/{patient}")
        admin = ConsoleClient(harness, "admin", "--role", "admin")
        admin.open_study(1).save("accept")
        admin.open_study(1).sign()
        wait_until(lambda: "no longer has this study" in admin.get("/status").text)
        assert get_patient_ids(orthanc) == []
        assert "open task" not in admin.post("/status/tasks/1").text


def test_backfill_after_correction_holds_study(tmp_path, bundle, orthanc):
    harness = ServiceHarness(tmp_path, bundle, [orthanc.destination], {"port": orthanc.antrum_port})
    with orthanc.run(tmp_path), harness.run():
        orthanc.upload(build_study(3, patient="WRONG", AccessionNumber="A1"))
        harness.run_command("backfill", "--accession", "A1")
        harness.wait_for_states("reported")
        orthanc.send_request(
            "DELETE", modify_patient(orthanc, Replace=CORRECT_PATIENT, Keep=UID_KEYWORDS)
        )
        harness.run_command("backfill", "--accession", "A1", "--send")
        harness.wait_for_states("held", "held")
        assert orthanc.get_results() == []


def test_asynchronous_c_move_sends_no_results(tmp_path, bundle, orthanc):
    listener = {"port": orthanc.antrum_port, "quiet_seconds": 300}
    harness = ServiceHarness(tmp_path, bundle, [orthanc.destination], listener)
    with orthanc.run(tmp_path, SynchronousCMove=False), harness.run():
        orthanc.upload(build_study(AccessionNumber="A1"))
        harness.run_command("backfill", "--accession", "A1", "--move")
        assert harness.wait_for_states("reported")[0].note == "not sent"


def test_failed_storage_commitment_sends_the_object_again(tmp_path, bundle, orthanc):
    """Orthanc returns Success for an instance that its filter drops, and fails its commitment."""
    script = tmp_path / "filter.lua"
    script.write_text(
        "function ReceivedInstanceFilter(dicom)\n"
        "  if dicom.Modality ~= 'OT' then return true end\n"
        "  attempts = (attempts or 0) + 1\n"
        "  return attempts > 1\n"
        "end\n"
    )
    peer = orthanc.destination | {"storage_commitment": True}
    harness = ServiceHarness(tmp_path, bundle, [peer], {"port": orthanc.antrum_port})
    with orthanc.run(tmp_path, LuaScripts=[str(script)]), harness.run():
        orthanc.send_to_antrum(images := build_study())
        harness.wait_for_states("delivered")
        assert len(orthanc.get_results(images[0].StudyInstanceUID)) == 3
    (failure,) = harness.get_events("delivery_failed")
    assert (failure["object"], failure["answer"]) == ("sheet", "storage commitment failed: 0x0112")
