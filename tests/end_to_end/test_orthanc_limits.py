"""Backfill from one real Orthanc that limits its query responses and has lost a file."""

from contextlib import nullcontext

import pytest

from plugin.core.errors import ApplicationError
from testkit.dicom import copy_all_with, copy_with
from testkit.harness import ServiceHarness
from testkit.orthanc import Orthanc
from testkit.pipeline import build_tiny_study

ACCESSION_NUMBERS = ("2024/001", "A:1", "B+C", "D 1", "X,Y", "Ä#1")


def build_multi_series_study(series_lengths, **attributes):
    """Return a study with one series for each length."""
    study_uid = build_tiny_study([0])[0].StudyInstanceUID
    return [
        copy_with(image, StudyInstanceUID=study_uid, SeriesNumber=number, **attributes)
        for number, length in enumerate(series_lengths, 1)
        for image in build_tiny_study(range(length), StudyTime="080000")
    ]


@pytest.fixture(scope="module")
def limited_orthanc(tmp_path_factory):
    directory = tmp_path_factory.mktemp("limited")
    settings = {"LimitFindResults": 2, "LimitFindInstances": 2, "MaximumStorageCacheSize": 0}
    with Orthanc().run(directory, **settings) as orthanc:
        for index, modality in enumerate(["CT"] * 4 + ["ES"] * 5 + ["OT", "XC"]):
            attributes = {"StudyDate": "20240301", "StudyTime": f"{index + 8:02}0000"}
            images = build_tiny_study([index], f"{index}P", Modality=modality, **attributes)
            orthanc.upload(copy_all_with(images, StudyTime=None) if index == 8 else images)
        orthanc.upload(build_multi_series_study([5, 1, 1, 1, 1], StudyDate="20240302"))
        orthanc.upload(build_multi_series_study([5], StudyDate="20240303", InstanceNumber=1))
        for _ in range(4):
            orthanc.upload(build_tiny_study([0], StudyDate="20240304", StudyTime="080000"))
        for index, number in enumerate((*ACCESSION_NUMBERS, "X", "D-1")):
            attributes = {"StudyDate": "20240306", "StudyTime": f"{index + 8:02}0000"}
            orthanc.upload(
                build_tiny_study([index], f"N{index}", AccessionNumber=number, **attributes)
            )
        images = build_multi_series_study([3, 2], StudyDate="20240305")
        orthanc.upload(images)
        lost_image = images[1]
        for path in (directory / "orthanc/storage").glob("*/*/*"):
            if lost_image.SOPInstanceUID.encode() in path.read_bytes():
                path.unlink()
        yield orthanc


@pytest.fixture(params=["get", "move", "web"])
def run_backfill(request, tmp_path, limited_orthanc):
    """A function that backfills one day of March 2024, and returns the command's output."""
    orthanc, protocol = limited_orthanc, request.param
    source = {"url": f"{orthanc.url}/dicom-web"} if protocol == "web" else orthanc.destination
    harness = ServiceHarness(tmp_path, None, [source], {"port": orthanc.antrum_port})

    def run_backfill(day):
        options = ["--since", f"2024-03-{day:02}", "--until", f"2024-03-{day:02}"]
        options += ["--move"] * (protocol == "move")
        return harness.run_command("backfill", *options)

    run_backfill.harness = harness
    with harness.run() if protocol == "move" else nullcontext():
        yield run_backfill


@pytest.mark.parametrize("run_backfill", ["get", "web"], indirect=True)
def test_backfill_completes_truncated_study_query(run_backfill):
    assert "Studies found: 7. New images fetched: 7." in run_backfill(1)


def test_backfill_completes_truncated_series_and_image_queries(run_backfill):
    assert "New images fetched: 9." in run_backfill(2)


@pytest.mark.parametrize("run_backfill", ["get", "web"], indirect=True)
def test_backfill_retrieves_series_whose_images_cannot_be_listed(run_backfill):
    assert "New images fetched: 5." in run_backfill(3)
    assert "New images fetched: 0." in run_backfill(3)
    assert len(run_backfill.harness.get_events("backfill_started")) == 1


@pytest.mark.parametrize("run_backfill", ["web"], indirect=True)
def test_backfill_fails_for_query_that_cannot_be_split(run_backfill):
    with pytest.raises(ApplicationError, match="StudyDate 20240304: studies may be missing"):
        run_backfill(4)


def test_backfill_continues_after_unretrievable_image(run_backfill):
    with pytest.raises(ApplicationError, match="incomplete"):
        run_backfill(5)
    assert len(run_backfill.harness.get_events("image_received")) == 4


@pytest.mark.parametrize("run_backfill", ["get", "web"], indirect=True)
def test_backfill_fetches_exactly_the_requested_accession_numbers(run_backfill):
    options = [f"--accession={number}" for number in (*ACCESSION_NUMBERS, "X,Z")]
    output = run_backfill.harness.run_command("backfill", *options)
    patient_ids = {study.patient_id for study in run_backfill.harness.get_studies()}
    assert patient_ids == {f"N{index}" for index in range(len(ACCESSION_NUMBERS))}
    assert "AccessionNumber X,Z: the PACS lists no such study" in output
