"""The selection and citation of key images."""

import re

import pytest

from plugin.core.annotations import FrameLabel
from plugin.reports.key_frames import select_key_frames
from testkit import dicom
from tests.plugin.reports.report_builders import (
    build_dataset,
    build_excluded_results,
    build_report_text,
    build_results,
    build_study_data,
    sign_report,
)

BEST_ILLUSTRATION = "121080"
RESULTS = [
    *build_results("antrum", 0.99, 0.98, 0.97, 0.96, 0.95, 0.94),
    *build_results("corpus", 0.1, 0.3, 0.2, None),
    *build_results("stomach", 0.5),
    *build_excluded_results("antrum", 3, "narrow-band light"),
]


def select_instance_numbers(report_data):
    return [frame.source.instance_number for frame in select_key_frames(report_data)]


def get_illustration_numbers(report_data):
    numbers = {source.reference.uid: source.instance_number for source in report_data.sources}
    return [
        numbers[item.ReferencedSOPSequence[0].ReferencedSOPInstanceUID]
        for item in dicom.iter_items(build_dataset(report_data), "IMAGE")
        if item.ConceptNameCodeSequence[0].CodeValue == BEST_ILLUSTRATION
    ]


def test_select_key_frames_covers_every_assessed_site(tmp_path):
    assert select_instance_numbers(build_study_data(tmp_path, RESULTS)) == [1, 2, 3, 8, 9, 11]


def test_select_key_frames_omits_exact_copies(tmp_path):
    report_data = build_study_data(tmp_path, RESULTS[:4])
    for source, digest in zip(report_data.sources, "aaab", strict=True):
        source.frame_digests[1] = digest
    assert select_instance_numbers(report_data) == [1, 4]


def test_select_key_frames_follows_labels_within_scope(tmp_path):
    labels = {
        1: FrameLabel(mark="unusable"),
        2: FrameLabel(site="duodenum"),
        7: FrameLabel(mark="positive", site="antrum"),
        12: FrameLabel(mark="positive"),
    }
    report_data = sign_report(build_study_data(tmp_path, RESULTS), labels, outcome="positive")
    assert select_instance_numbers(report_data) == [7, 3, 4, 8, 9, 11]
    assert "Image 7, antrum: atrophic gastritis, by the reviewer." in build_report_text(report_data)


def test_select_key_frames_includes_frame_corrected_into_scope(tmp_path):
    results = [
        *build_results("antrum", 0.9, 0.9, 0.9),
        *build_excluded_results("duodenum", 1),
        *build_excluded_results("antrum", 1, "narrow-band light"),
    ]
    labels = dict.fromkeys((4, 5), FrameLabel(mark="positive", site="antrum"))
    report_data = sign_report(build_study_data(tmp_path, results), labels, outcome="positive")
    assert select_instance_numbers(report_data) == [4, 1, 2, 3]


def test_text_report_names_six_images_of_long_study(tmp_path):
    text = build_report_text(build_study_data(tmp_path, RESULTS * 5))
    assert len(re.findall(r"(?i)image \d", text)) == 6


def test_positive_result_cites_only_positive_frames_as_illustration(tmp_path):
    assert get_illustration_numbers(build_study_data(tmp_path, RESULTS)) == [1, 2, 3]


@pytest.mark.parametrize("outcome", ["negative", "not_assessable", "indeterminate"])
def test_signed_result_without_finding_cites_no_illustration(tmp_path, outcome):
    report_data = sign_report(build_study_data(tmp_path, RESULTS), outcome=outcome)
    assert get_illustration_numbers(report_data) == []


def test_signed_positive_result_cites_no_overruled_frame_as_illustration(tmp_path):
    labels = {1: FrameLabel(mark="negative"), 3: FrameLabel(mark="positive")}
    report_data = build_study_data(tmp_path, build_results("antrum", 0.9, 0.8, 0.1))
    assert get_illustration_numbers(sign_report(report_data, labels, outcome="positive")) == [3, 2]
