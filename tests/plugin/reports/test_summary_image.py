"""The summary image, its thumbnails and its text layout."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from monai_bundle.core.results import Region
from monai_bundle.frames.field_of_view import find_field_of_view
from monai_bundle.inference.heat_maps import POSITIVE_COLOUR
from plugin.reports.areas import merge_positive_regions
from plugin.reports.summary_image import draw_summary_image
from plugin.reports.thumbnails import draw_thumbnail
from plugin.reports.typesetting import layout_paragraph
from testkit import dicom
from tests.plugin.reports.report_builders import (
    build_excluded_results,
    build_results,
    build_study_data,
    sign_report,
)

RESULTS = build_results("antrum", 0.9, 0.95, 0.8)


def draw_pixels(report_data):
    return np.asarray(draw_summary_image(report_data))


def get_contour_mask(pixels):
    return (pixels == POSITIVE_COLOUR).all(-1)


@pytest.mark.parametrize("zoom", [1, 2.5])
def test_draw_thumbnail_changes_only_contour_at_area_position(zoom):
    screen = np.pad(dicom.get_frame_pixels(), ((40, 0), (200, 0), (0, 0)))
    frame = cv2.resize(screen, None, fx=zoom, fy=zoom)
    field_of_view = find_field_of_view(frame)
    areas = merge_positive_regions([Region(*field_of_view.to_frame_coordinates(300, 120, 128), 1)])
    plain, outlined = (draw_thumbnail(frame, each, (300, 300), crop=True) for each in ([], areas))

    changed = (plain != outlined).any(-1)
    assert (changed == get_contour_mask(outlined)).all()
    ys, xs = np.nonzero(changed)
    expected = np.array([300, 120, 428, 248]) * plain.shape[1] / field_of_view.pixels.shape[1]
    assert [xs.min(), ys.min(), xs.max(), ys.max()] == pytest.approx(expected, abs=3)
    assert not changed[ys.min() + 5 : ys.max() - 4, xs.min() + 5 : xs.max() - 4].any()


def test_summary_image_has_no_contours_after_negative_signature(tmp_path):
    report_data = build_study_data(tmp_path, RESULTS)
    assert get_contour_mask(draw_pixels(report_data)).any()
    assert not get_contour_mask(draw_pixels(sign_report(report_data, outcome="negative"))).any()


@pytest.mark.parametrize(
    ("results", "expected"),
    [(build_excluded_results("colon", 3), False), (build_results(None, None), True)],
)
def test_summary_image_without_key_frames_shows_only_frames_in_scope(tmp_path, results, expected):
    red, green, _ = np.moveaxis(draw_pixels(build_study_data(tmp_path, results)).astype(int), -1, 0)
    assert (red > green + 60).any() == expected


@pytest.mark.parametrize(
    ("keyword", "first", "second"),
    [
        ("PatientName", "王^小东", "李^大明"),
        ("PatientName", "やまだ", "すずき"),
        ("PatientName", "홍^길동", "김^희중"),
        ("PatientName", "שרון", "דבור"),
        ("PatientID", "P1", "P2"),
        ("PatientBirthDate", "19500304", "19500305"),
        ("StudyDate", "20260101", "20260102"),
    ],
)
def test_summary_image_shows_attribute(tmp_path, keyword, first, second):
    """The names of a pair have one length, so a font without their glyphs draws them alike."""
    report_data = build_study_data(tmp_path, RESULTS[:1])
    first_pixels, second_pixels = (
        draw_pixels(replace(report_data, patient_study_attributes={keyword: value}))
        for value in (first, second)
    )
    assert (first_pixels != second_pixels).any()


def test_summary_image_keeps_long_text_within_margins(tmp_path):
    report_data = replace(
        sign_report(build_study_data(tmp_path, RESULTS), outcome="positive", comment="萎缩" * 2000),
        patient_study_attributes={"PatientName": "W" * 200, "PatientID": "W" * 200},
    )
    pixels = draw_pixels(report_data)
    right_margin = pixels[:, -24:]
    assert (right_margin == right_margin[:, -1:]).all()
    assert get_contour_mask(pixels).sum() > 1000


@pytest.mark.parametrize("text", ["one two three " * 9, f"ID {'W' * 70} end", "萎缩性胃炎" * 20])
def test_layout_paragraph_wraps_without_losing_characters(text):
    paragraph = layout_paragraph(text, 20, 200)
    assert max(map(paragraph.font.getlength, paragraph.lines)) <= 200
    assert "".join(paragraph.lines).replace(" ", "") == text.replace(" ", "")


def test_layout_paragraph_ends_truncated_text_with_ellipsis():
    paragraph = layout_paragraph("W" * 70, 20, 200, max_lines=2)
    assert [line[-1] for line in paragraph.lines] == ["W", "…"]
    assert paragraph.font.getlength(paragraph.lines[-1]) <= 200
