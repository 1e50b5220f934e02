"""The time zone and character set of every result object."""

import io
import subprocess
import time
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
from pydicom import dcmread
from pydicom.sr.codedict import codes
from pydicom.valuerep import DT

from plugin.core.result_types import ResultType
from plugin.reports.notices import build_notices
from plugin.reports.rejection_note import build_rejection_note
from plugin.reports.report_data import WithdrawalData
from testkit import dicom, requirements
from tests.plugin.reports.report_builders import (
    build_datasets,
    build_results,
    build_study_data,
    sign_report,
)


def build_all_results(directory, **attributes):
    """Return the signed text, outlines and summary image, two notices and a rejection note."""
    (image,) = dicom.build_study(1, **attributes)
    report_data = build_study_data(directory, build_results("antrum", 0.9, 0.9, 0.9), image)
    report_data = sign_report(report_data, outcome="positive")
    report_data = replace(report_data, signature=replace(report_data.signature, name="Prüfer^李"))
    study = report_data.study_uid, report_data.patient_study_attributes
    reference = report_data.sources[0].reference
    results = [(result_type, reference) for result_type in ResultType]
    encoded_objects = [
        *build_notices(WithdrawalData(*study, results, 1, "of a test", report_data.created_at)),
        build_rejection_note(*study, [reference], codes.DCM.RejectedForQualityReasons, "1.2", 1),
    ]
    return [
        *build_datasets(report_data),
        *(dcmread(io.BytesIO(encoded.content)) for encoded in encoded_objects),
    ]


@pytest.fixture
def central_european_time(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.usefixtures("central_european_time")
@pytest.mark.parametrize(("offset", "expected_offset"), [("-0930", "-0930"), ("invalid", "+0200")])
def test_results_state_times_in_timezone_of_study(tmp_path, offset, expected_offset):
    results = build_all_results(
        tmp_path, TimezoneOffsetFromUTC=offset, StudyDate="20250701", StudyTime="080000"
    )
    timestamps = [DT(results[0].VerifyingObserverSequence[0].VerificationDateTime)]
    for result in results:
        assert (result.TimezoneOffsetFromUTC, result.StudyTime) == (expected_offset, "080000")
        timestamps.append(
            DT(result.InstanceCreationDate + result.InstanceCreationTime + expected_offset)
        )
        if "ContentDate" in result:
            timestamps.append(DT(result.ContentDate + result.ContentTime + expected_offset))
    assert max(abs(datetime.now(UTC) - each) for each in timestamps) < timedelta(minutes=10)


def test_results_keep_bytes_of_undeclared_name(tmp_path):
    encoded_name = "张三^乗x".encode("gb18030")
    results = build_all_results(tmp_path, SpecificCharacterSet=None, PatientName=encoded_name)
    for result in results:
        assert "SpecificCharacterSet" not in result
        assert result.get_item("PatientName").value == encoded_name
    assert results[0].VerifyingObserverSequence[0].VerifyingObserverName == "Prüfer^李"
    assert "Prufer" in dicom.get_report_text(results[0])
    assert list(dicom.iter_items(results[1], "SCOORD"))
    path = dicom.save_dataset(results[0], tmp_path / "report.dcm")
    dump = subprocess.run([requirements.require_tool("dsrdump"), path], capture_output=True)
    assert dump.returncode == 0, dump.stderr
