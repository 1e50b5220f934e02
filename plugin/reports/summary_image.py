"""The summary image, for viewers that display no SR: the conclusion above the key frames."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import highdicom as hd
import numpy as np
from PIL import Image, ImageDraw
from pydicom import Dataset

from monai_bundle.core.errors import UnreadableImageError
from monai_bundle.core.results import Outcome
from monai_bundle.frames.loader import load_frame
from monai_bundle.frames.pixels import Pixels
from monai_bundle.inference.heat_maps import POSITIVE_COLOUR
from plugin.core.errors import DamagedFileError
from plugin.core.result_types import ResultType
from plugin.reports import document, frame_wording, wording
from plugin.reports.areas import merge_positive_regions
from plugin.reports.evidence import build_evidence
from plugin.reports.key_frames import MAX_KEY_FRAMES, rank_key_frames, sort_by_site
from plugin.reports.report_data import NamedFrame, ReportData
from plugin.reports.site_wording import format_site_lines
from plugin.reports.thumbnails import draw_thumbnail
from plugin.reports.typesetting import layout_paragraph

_WIDTH, _HEIGHT, _MARGIN = 1280, 1240, 28
_TEXT_WIDTH = _WIDTH - 2 * _MARGIN
_COLUMN_COUNT, _ROW_COUNT = 3, 2
_TOP_MARGIN = 126  # left free for the labels and controls that viewers lay over an image
_GAP = 12
_CAPTION_HEIGHT = 48
_LEGEND_HEIGHT = 28
_BACKGROUND_COLOUR = "#101418"
_TEXT_COLOUR = "#ffffff"
_FOOTER_COLOUR = "#b9c2cc"
_WARNING_COLOUR = "#ffd24d"
BANNER_COLOURS = {
    Outcome.POSITIVE: "#a3261f",
    Outcome.NEGATIVE: "#1d4f82",
    Outcome.INDETERMINATE: "#85590a",
    Outcome.NOT_ASSESSABLE: "#4a515a",
}


def build_summary_image(report_data: ReportData) -> hd.sc.SCImage:
    """Return the summary image as a Secondary Capture."""
    attributes = build_evidence(
        report_data.study_uid,
        report_data.patient_study_attributes,
        [report_data.sources[0].reference],
    )[0]
    dataset = build_capture(
        draw_summary_image(report_data),
        attributes,
        document.get_series_arguments(report_data, ResultType.SUMMARY_IMAGE),
    )
    dataset.BurnedInAnnotation = "YES"
    comments = (
        wording.format_headline(report_data),
        *format_site_lines(report_data),
        wording.format_warning(report_data.manifest),
        wording.format_version(report_data),
    )
    dataset.ImageComments = " ".join(filter(None, comments))
    if predecessor := report_data.predecessors.get(ResultType.SUMMARY_IMAGE):
        item = Dataset()
        item.ReferencedSOPClassUID, _, item.ReferencedSOPInstanceUID = predecessor
        dataset.ReferencedImageSequence = [item]
    return dataset


def build_capture(
    canvas: Image.Image, attributes: Dataset, arguments: dict[str, Any]
) -> hd.sc.SCImage:
    """Return `canvas` as a Secondary Capture with the patient and study of `attributes`.

    `arguments` are further keyword arguments of SCImage.
    """
    dataset = hd.sc.SCImage(
        np.asarray(canvas),
        "RGB",
        coordinate_system="PATIENT",
        patient_orientation=("L", "F"),
        study_instance_uid=attributes.StudyInstanceUID,
        specific_character_set=attributes.SpecificCharacterSet,
        **arguments,
    )
    dataset.copy_patient_and_study_information(attributes)
    dataset.PatientOrientation = None  # highdicom requires one, but this image has none
    dataset.BodyPartExamined = "STOMACH"
    return dataset


def draw_notice(text: str) -> Image.Image:
    """Return an RGB image that shows `text` in large type."""
    paragraph = layout_paragraph(text, 32, _TEXT_WIDTH, bold=True)
    size = _WIDTH, 2 * _TOP_MARGIN + paragraph.height
    canvas = Image.new("RGB", size, BANNER_COLOURS[Outcome.NOT_ASSESSABLE])
    paragraph.draw(ImageDraw.Draw(canvas), _MARGIN, _TOP_MARGIN, _TEXT_COLOUR)
    return canvas


def draw_summary_image(report_data: ReportData) -> Image.Image:
    """Return the summary as an RGB image of _WIDTH by _HEIGHT pixels."""
    canvas = Image.new("RGB", (_WIDTH, _HEIGHT), _BACKGROUND_COLOUR)
    draw = ImageDraw.Draw(canvas)
    top = _draw_header(draw, report_data) + _GAP
    bottom = _draw_footer(draw, report_data) - _LEGEND_HEIGHT
    frames = _draw_key_frames(canvas, report_data, top, bottom)
    if any(map(report_data.get_outlined_regions, frames)):
        _draw_legend(draw, bottom, wording.format_finding_name(report_data))
    return canvas


def _draw_header(draw: ImageDraw.ImageDraw, report_data: ReportData) -> int:
    """Draw the patient, the conclusion and the sites, and return the y coordinate below them."""
    y = _TOP_MARGIN

    def draw_text(
        text: str | None, size: int, max_lines: int, colour: str = _TEXT_COLOUR, bold: bool = False
    ) -> None:
        nonlocal y
        paragraph = layout_paragraph(text or "", size, _TEXT_WIDTH, bold=bold, max_lines=max_lines)
        y = paragraph.draw(draw, _MARGIN, y, colour)

    draw_text(wording.format_patient(report_data), 22, 1, bold=True)
    draw_text(wording.format_exam(report_data), 20, 2)
    headline = layout_paragraph(
        wording.format_headline(report_data), 32, _TEXT_WIDTH, bold=True, max_lines=4
    )
    y += _GAP
    draw.rectangle(
        (0, y, _WIDTH, y + headline.height + 2 * _GAP), BANNER_COLOURS[report_data.outcome]
    )
    y = headline.draw(draw, _MARGIN, y + _GAP, _TEXT_COLOUR) + 2 * _GAP
    if report_data.signature:
        draw_text(wording.format_review(report_data), 22, 3)
        for line in (wording.format_basis(report_data), *format_site_lines(report_data)):
            draw_text(line, 18, 2, _FOOTER_COLOUR)
    else:
        for line in format_site_lines(report_data):
            draw_text(line, 22, 2)
        draw_text(wording.format_basis(report_data), 18, 3, _FOOTER_COLOUR)
    draw_text(wording.format_warning(report_data.manifest), 20, 1, _WARNING_COLOUR, bold=True)
    return y


def _draw_footer(draw: ImageDraw.ImageDraw, report_data: ReportData) -> int:
    """Draw the counts, limitations and version, and return the y coordinate above them."""
    notes = (
        (frame_wording.format_unassessed_summary(report_data) or "", 18, _TEXT_COLOUR),
        (wording.format_limitations(report_data), 16, _FOOTER_COLOUR),
        (wording.format_version(report_data), 16, _FOOTER_COLOUR),
        (wording.format_model(report_data), 16, _FOOTER_COLOUR),
    )
    y = _HEIGHT - _GAP
    for text, size, colour in reversed(notes):
        paragraph = layout_paragraph(text, size, _TEXT_WIDTH, max_lines=4)
        y -= paragraph.height
        paragraph.draw(draw, _MARGIN, y, colour)
    return y


def _draw_key_frames(
    canvas: Image.Image, report_data: ReportData, top: int, bottom: int
) -> list[NamedFrame]:
    """Draw the key frames between the y coordinates `top` and `bottom`, and return them."""
    draw = ImageDraw.Draw(canvas)
    width, height = (_TEXT_WIDTH + _GAP) // _COLUMN_COUNT, (bottom - top) // _ROW_COUNT
    max_size = width - _GAP, height - _CAPTION_HEIGHT
    available = list(islice(iter_thumbnails(report_data, max_size), MAX_KEY_FRAMES))
    thumbnails = {frame.name: Image.fromarray(pixels) for frame, pixels in available}
    frames = sort_by_site(frame for frame, _ in available)
    for index, frame in enumerate(frames):
        x, y = _MARGIN + index % _COLUMN_COUNT * width, top + index // _COLUMN_COUNT * height
        thumbnail = thumbnails[frame.name]
        canvas.paste(thumbnail, (x, y))
        caption = frame_wording.format_caption(report_data, frame)
        paragraph = layout_paragraph(caption, 17, max_size[0], max_lines=2)
        paragraph.draw(draw, x, y + thumbnail.height + 2, _TEXT_COLOUR)
    return frames


def iter_thumbnails(
    report_data: ReportData, max_size: tuple[int, int]
) -> Iterator[tuple[NamedFrame, Pixels]]:
    """Yield each key frame whose file can be loaded, scaled to fit `max_size` (width, height).

    A study without key frames shows its rejected frames, so that the reader sees the cause.
    """
    frames = rank_key_frames(report_data) or filter(
        report_data.is_in_scope, report_data.distinct_frames
    )
    for frame in frames:
        # An unreadable file may be one that crashes or hangs its decoder.
        if frame.source.file is None or not frame.result.readable:
            continue
        try:
            pixels = load_frame(frame.source.file.verify(), frame.result.frame)
        except UnreadableImageError, DamagedFileError:
            continue
        areas = merge_positive_regions(report_data.get_outlined_regions(frame))
        yield frame, draw_thumbnail(pixels, areas, max_size, crop=bool(frame.result.regions))


def _draw_legend(draw: ImageDraw.ImageDraw, y: int, finding: str) -> None:
    draw.rectangle((_MARGIN, y + 2, _MARGIN + 16, y + 18), outline=POSITIVE_COLOUR, width=2)
    paragraph = layout_paragraph(f"Area that suggests {finding}", 16, _TEXT_WIDTH - 24, max_lines=1)
    paragraph.draw(draw, _MARGIN + 24, y, _TEXT_COLOUR)
