"""Normalisation of the patient and study attributes of results."""

import pytest

from plugin.reports.evidence import build_evidence
from plugin.reports.report_data import (
    InstanceReference,
)


@pytest.mark.parametrize(
    ("received", "expected"),
    [
        ("19500304", "19500304"),
        ("1950.03.04", "19500304"),
        ("1950-03-04", "19500304"),
        ("04.03.1950", "19500304"),
        ("25/03/1950", "19500325"),
        ("04/03/1950", ""),
        ("19500230", ""),
    ],
)
def test_build_evidence_normalises_only_unambiguous_date(received, expected):
    (dataset,) = build_evidence(
        "1.2", {"PatientBirthDate": received}, [InstanceReference("1.2", "1.3", "1.4")]
    )
    assert dataset.PatientBirthDate == expected


@pytest.mark.parametrize(
    ("keyword", "received", "expected"),
    [
        ("StudyID", "胃" * 17, "胃" * 16),
        ("StudyDescription", "ż" * 64, "ż" * 64),
        ("ReferringPhysicianName", f"{'a' * 65}={'山' * 30}", f"{'a' * 64}={'山' * 30}"),
    ],
)
def test_build_evidence_limits_length_in_characters(keyword, received, expected):
    (dataset,) = build_evidence(
        "1.2", {keyword: received}, [InstanceReference("1.2", "1.3", "1.4")]
    )
    assert dataset.get(keyword) == expected
