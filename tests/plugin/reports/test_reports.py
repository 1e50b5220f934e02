"""The content and DICOM validity of result objects and withdrawal notices."""

import io
import re
from dataclasses import replace

import pydicom
import pytest
from highdicom.sr import CodedConcept
from pydicom.sr.codedict import codes

from monai_bundle.core.results import Outcome
from monai_bundle.inference.evidence import AttachedTests
from monai_bundle.inference.manifest import Finding
from monai_bundle.inference.scope import STOMACH_IN_WHITE_LIGHT, Scope
from plugin.core.annotations import FrameLabel
from plugin.reports.build import build_object
from plugin.reports.notices import build_notices
from plugin.reports.report_data import WithdrawalData
from testkit import dicom, requirements
from testkit.dicom import build_study, get_report_text
from testkit.processes import run_process
from tests.plugin.reports.report_builders import (
    DEFAULT_TYPES,
    build_dataset,
    build_datasets,
    build_results,
    build_study_data,
    build_test,
    sign_report,
)

PROBABILITIES_BY_CONCLUSION_CODE = {
    dicom.ATROPHY: [0.9, 0.95, 0.8, 0.5, None],
    dicom.ABSENT: [0.1, 0.05, 0.2, None],
    dicom.INDETERMINATE: [0.5, 0.9, 0.1],
    dicom.NOT_ASSESSABLE: [None, None, 0.1],
}


@pytest.fixture
def build_report_data(tmp_path):
    def build_report_data(
        probabilities, image=None, scope=STOMACH_IN_WHITE_LIGHT, **manifest_updates
    ):
        results = build_results("antrum", *probabilities)
        return build_study_data(tmp_path, results, image, scope, **manifest_updates)

    return build_report_data


def build_objects(report_data):
    return {result_type: build_object(report_data, result_type) for result_type in DEFAULT_TYPES}


def run_dsrdump(report, directory):
    """Return the error lines of dsrdump for `report`."""
    path = dicom.save_dataset(report, directory / "dumped.dcm")
    process = run_process(requirements.require_tool("dsrdump"), path)
    assert "Conclusion" in process.stdout
    return [line for line in process.stderr.splitlines() if line.startswith(("E:", "F:"))]


def build_second_version(report_data):
    return replace(
        report_data,
        version=2,
        predecessors={
            result_type: encoded.reference
            for result_type, encoded in build_objects(report_data).items()
        },
    )


@pytest.mark.parametrize("code", PROBABILITIES_BY_CONCLUSION_CODE)
def test_results_encode_outcome_and_pass_dciodvfy(build_report_data, tmp_path, code):
    report_data = build_second_version(build_report_data(PROBABILITIES_BY_CONCLUSION_CODE[code]))
    report, outlines, _ = results = build_datasets(report_data)
    assert [result.SOPClassUID for result in results] == [
        result_type.sop_class_uid for result_type in DEFAULT_TYPES
    ]
    for document in (report, outlines):
        assert dicom.get_conclusion_code(document) == code
        assert (document.VerificationFlag, document.PreliminaryFlag) == (
            "UNVERIFIED",
            "PRELIMINARY",
        )
        assert dicom.get_evidence_uids(document) == {
            source.reference.uid for source in report_data.sources
        }
        assert report_data.model_hash in get_report_text(document)
        assert "does not assess H. pylori status or cancer" in get_report_text(document)
        assert run_dsrdump(document, tmp_path) == []
    assert [dicom.run_dciodvfy(result, tmp_path) for result in results] == [[], [], []]


@pytest.mark.parametrize("checks_site", [False, True])
def test_limitations_state_unchecked_site_if_scope_is_any(build_report_data, checks_site):
    report = build_dataset(build_report_data([0.9] * 3, scope=Scope(), checks_site=checks_site))
    assert ("does not check the site" in get_report_text(report)) != checks_site


@pytest.mark.parametrize(
    ("code", "template", "title", "is_signed"),
    [
        (dicom.ATROPHY, "TID_2000", None, False),
        (dicom.ATROPHY, "TID_1500", None, False),
        (dicom.NOT_ASSESSABLE, "TID_2000", None, True),
        (dicom.ABSENT, "TID_1500", None, False),
        # PixelMed checks a template's rows only under a title that it knows.
        (dicom.ABSENT, "TID_1500", codes.DCM.ImagingMeasurementReport, False),
    ],
)
def test_structured_reports_pass_pixelmed_validation(
    build_report_data, tmp_path, code, template, title, is_signed
):
    report_data = build_second_version(build_report_data(PROBABILITIES_BY_CONCLUSION_CODE[code]))
    if is_signed:
        labels = {1: FrameLabel(mark="positive", site="corpus")}
        report_data = sign_report(report_data, labels, outcome="positive", grade="C-2")
    report = build_datasets(report_data)[template == "TID_1500"]
    if title:
        report.ConceptNameCodeSequence = [CodedConcept.from_code(title)]
    path = dicom.save_dataset(report, tmp_path / "sr.dcm")
    limits = [f"-Djdk.xml.xpath{name}Limit=0" for name in ("ExprOp", "ExprGrp", "TotalOp")]
    jar = requirements.require_file("/usr/share/java/pixelmed.jar")
    output = run_process(
        requirements.require_tool("java"),
        *limits,
        # In a run this short, the optimising compiler and parallel collection double the CPU time.
        "-XX:TieredStopAtLevel=1",
        "-XX:+UseSerialGC",
        "-cp",
        jar,
        "com.pixelmed.validate.DicomSRValidator",
        path,
    ).stdout
    assert f"Found Root Template {template}" in output
    assert "IOD validation complete" in output
    assert [line for line in output.splitlines() if line.startswith("Error")] == []


def test_negative_result_names_absent_finding_and_has_no_outlines(build_report_data):
    report, outlines, _ = build_datasets(
        build_report_data(PROBABILITIES_BY_CONCLUSION_CODE[dicom.ABSENT])
    )
    assert "no atrophic gastritis seen in 3 assessed images" in get_report_text(report)
    assert "normal" not in get_report_text(report).lower()
    assert list(dicom.iter_items(outlines, "SCOORD")) == []


def test_negative_result_mentions_positive_image(build_report_data):
    report = build_datasets(build_report_data([0.05] * 9 + [0.9]))[0]
    assert dicom.get_conclusion_code(report) == dicom.ABSENT
    assert "seen in 9 assessed images" in get_report_text(report)
    assert "1 image suggested atrophic gastritis (see image 10)" in get_report_text(report)


def test_negative_headline_counts_only_negative_images_as_clear(build_report_data):
    report_data = build_report_data([0.01] * 7 + [0.4] * 12 + [0.7] * 3)
    headline = "seen in 7 assessed images; 12 were indeterminate and 3 were positive."
    assert headline in get_report_text(build_datasets(report_data)[0])


def test_withdrawal_notices_are_valid_and_reference_withdrawn_reports(build_report_data, tmp_path):
    report_data = build_report_data(PROBABILITIES_BY_CONCLUSION_CODE[dicom.ATROPHY])
    results = [
        (result_type, encoded.reference)
        for result_type, encoded in build_objects(report_data).items()
    ]
    withdrawal = WithdrawalData(
        report_data.study_uid,
        report_data.patient_study_attributes,
        results,
        1,
        "of a test",
        report_data.created_at,
    )
    report, image = (
        pydicom.dcmread(io.BytesIO(notice.content)) for notice in build_notices(withdrawal)
    )
    assert dicom.get_conclusion_code(report) == "WITHDRAWN"
    assert dicom.get_referenced_uids(report.PredecessorDocumentsSequence) == {
        reference.uid for _, reference in results[:2]
    }
    assert image.ImageComments == get_report_text(report).splitlines()[-1]
    assert [dicom.run_dciodvfy(notice, tmp_path) for notice in (report, image)] == [[], []]


def test_results_omit_research_only_warning_only_for_validated_model(build_report_data):
    for result in build_datasets(
        build_report_data(PROBABILITIES_BY_CONCLUSION_CODE[dicom.ATROPHY])
    ):
        assert "research only" in result.SeriesDescription
        assert "research only" in (result.get("ImageComments") or get_report_text(result))
    attached = AttachedTests((build_test("South", ("no skill",)), build_test("North")))
    results = build_datasets(
        build_report_data(PROBABILITIES_BY_CONCLUSION_CODE[dicom.ATROPHY], attached=attached)
    )
    assert re.search('"South".*Not passed: no skill.*"North".*Passed', get_report_text(results[0]))
    assert not any(
        "research"
        in result.SeriesDescription + get_report_text(result) + result.get("ImageComments", "")
        for result in results
    )
    assert "80 patients: AUC 0.90 (95% interval 0.80 to 0.95)" in get_report_text(results[0])


def test_results_use_finding_of_bundle(build_report_data, tmp_path):
    finding = Finding.from_label("abnormal", "Métaplasie intestinale 肠化生")
    results = build_datasets(
        build_report_data(PROBABILITIES_BY_CONCLUSION_CODE[dicom.ATROPHY], finding=finding)
    )
    assert dicom.get_conclusion_code(results[0]) == finding.code
    assert "métaplasie intestinale 肠化生" in get_report_text(results[0])
    *_, group = results[1].ContentSequence[-2].ContentSequence
    assert group.ContentSequence[-1].ConceptNameCodeSequence[0].CodeMeaning == finding.name
    assert not any(
        re.search(b"(?i)atroph|84568007", dicom.encode_dataset(result)) for result in results
    )
    assert [dicom.run_dciodvfy(result, tmp_path) for result in results] == [[], [], []]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "attributes",
    [
        {
            "PatientName": None,
            "PatientID": None,
            "StudyDate": None,
            "StudyTime": None,
            "InstanceNumber": None,
        },
        {
            "PatientSex": "U",
            "PatientBirthDate": "1950.03.04",
            "StudyTime": "9:05:00",
            "StudyID": "x" * 40,
        },
        {
            "PatientSex": "female",
            "PatientBirthDate": "00000000",
            "StudyDate": "soon",
            "StudyDescription": "a\\b\n",
        },
    ],
)
def test_results_are_valid_despite_missing_or_invalid_attributes(
    build_report_data, tmp_path, attributes
):
    (image,) = build_study(1, **attributes)
    for result in build_datasets(
        build_report_data(PROBABILITIES_BY_CONCLUSION_CODE[dicom.ATROPHY], image)
    ):
        assert (result.PatientID, result.StudyInstanceUID) == (
            image.get("PatientID", ""),
            image.StudyInstanceUID,
        )
        assert dicom.run_dciodvfy(result, tmp_path) == []


@pytest.mark.parametrize(
    "name", ["Fren", "Germ", "H31", "H32", "I2", "JapMulti", "Russ", "X1", "X2"]
)
def test_results_preserve_patient_name_in_any_character_set(build_report_data, tmp_path, name):
    sample = pydicom.dcmread(requirements.require_data(f"dicom/pyd_chr{name}.dcm"))
    (image,) = build_study(
        1, SpecificCharacterSet=sample.SpecificCharacterSet, PatientName=sample.PatientName
    )
    assert not str(sample.PatientName).isascii()
    for result in build_datasets(
        build_report_data(PROBABILITIES_BY_CONCLUSION_CODE[dicom.ABSENT], image)
    ):
        assert str(result.PatientName) == str(sample.PatientName)
        assert dicom.run_dciodvfy(result, tmp_path) == []


def test_outline_report_merges_overlapping_regions(build_report_data):
    report_data = build_report_data([0.9, 0.9, 0.9])
    assert report_data.conclusion.outcome is Outcome.POSITIVE
    outlines = [
        item.GraphicData for item in dicom.iter_items(build_datasets(report_data)[1], "SCOORD")
    ]
    assert (
        sorted((min(xy[::2]), max(xy[::2])) for xy in outlines)
        == [(100.5, 277.5)] * 3 + [(400.5, 527.5)] * 3
    )
