"""The result as a PDF of one A4 page: the patient, the conclusion, the sites and the key frames."""

import io
import math
import unicodedata
from functools import cache
from itertools import islice
from pathlib import Path

from PIL import Image, ImageDraw
from reportlab.lib.colors import HexColor
from reportlab.lib.pagesizes import A4
from reportlab.lib.utils import ImageReader
from reportlab.pdfbase import pdfmetrics
from reportlab.pdfbase.ttfonts import TTFont
from reportlab.pdfgen.canvas import Canvas

from plugin.reports import frame_wording, wording
from plugin.reports.key_frames import MAX_KEY_FRAMES, sort_by_site
from plugin.reports.report_data import ReportData
from plugin.reports.site_wording import format_basis_and_site_lines
from plugin.reports.summary_image import BANNER_COLOURS, iter_thumbnails
from plugin.reports.typesetting import Paragraph, layout_paragraph

_SCALE = 4
"""Layout units in a point. Paragraphs are measured in whole units."""
_WIDTH, _HEIGHT = (int(side * _SCALE) for side in A4)
_MARGIN, _GAP, _CAPTION_HEIGHT = 160, 24, 110
_TEXT_WIDTH = _WIDTH - 2 * _MARGIN
_COLUMN_COUNT = 3
_MIN_FRAME_HEIGHT = 380
_TEXT_COLOUR, _MUTED_COLOUR, _WARNING_COLOUR = "#000000", "#444444", "#8a4b00"


def build_pdf(report_data: ReportData) -> bytes:
    """Return the PDF. The same `report_data` gives the same bytes."""
    canvas = Canvas(buffer := io.BytesIO(), A4, invariant=True, lang="en")
    canvas.setTitle("Gastroscopy analysis")  # no patient: viewers keep titles in their history
    canvas.setAuthor("Antrum")
    canvas.scale(1 / _SCALE, 1 / _SCALE)
    top, bottom = _draw_header(canvas, report_data), _draw_footer(canvas, report_data)
    _draw_key_frames(canvas, report_data, top + _GAP, bottom - _GAP)
    canvas.save()
    return buffer.getvalue()


def _draw_header(canvas: Canvas, report_data: ReportData) -> int:
    """Draw the patient, the conclusion and the sites, and return the y coordinate below them."""
    y = _MARGIN - 2 * _GAP

    def draw_text(
        text: str | None, size: int, max_lines: int, colour: str = _TEXT_COLOUR, bold: bool = False
    ) -> None:
        nonlocal y
        if text:
            paragraph = layout_paragraph(text, size, _TEXT_WIDTH, bold=bold, max_lines=max_lines)
            y = _draw_paragraph(canvas, paragraph, _MARGIN, y, colour) + _GAP // 3

    state = "signed" if report_data.signature else "preliminary, not reviewed by a clinician"
    draw_text(f"Gastroscopy analysis: {state}", 44, 1, _MUTED_COLOUR)
    draw_text(wording.format_patient(report_data), 52, 3, bold=True)
    accession_number = report_data.patient_study_attributes.get("AccessionNumber") or "none"
    draw_text(f"{wording.format_exam(report_data)} | Accession: {accession_number}", 38, 3)
    headline = layout_paragraph(
        wording.format_headline(report_data), 54, _TEXT_WIDTH - 2 * _GAP, bold=True, max_lines=4
    )
    y += _GAP
    banner_height = headline.height + 2 * _GAP
    canvas.setFillColor(HexColor(BANNER_COLOURS[report_data.outcome]))
    canvas.rect(_MARGIN, _HEIGHT - y - banner_height, _TEXT_WIDTH, banner_height, stroke=0, fill=1)
    y = _draw_paragraph(canvas, headline, _MARGIN + _GAP, y + _GAP, "#ffffff") + 2 * _GAP
    draw_text(wording.format_warning(report_data.manifest), 40, 2, _WARNING_COLOUR, bold=True)
    draw_text(wording.format_review(report_data), 38, 16)
    for line in format_basis_and_site_lines(report_data):
        draw_text(line, 38, 3)
    return y


def _draw_footer(canvas: Canvas, report_data: ReportData) -> int:
    """Draw the counts, limitations, evidence and version, and return the y coordinate above."""
    notes = (
        frame_wording.format_unassessed_summary(report_data),
        wording.format_limitations(report_data),
        wording.format_performance(report_data),
        wording.format_version(report_data),
        wording.format_model(report_data),
    )
    y = _HEIGHT - _MARGIN + 2 * _GAP
    for text in filter(None, reversed(notes)):
        paragraph = layout_paragraph(text, 30, _TEXT_WIDTH, max_lines=12)
        y -= paragraph.height + _GAP // 3
        _draw_paragraph(canvas, paragraph, _MARGIN, y, _MUTED_COLOUR)
    return y


def _draw_key_frames(canvas: Canvas, report_data: ReportData, top: int, bottom: int) -> None:
    """Draw as many rows of key frames as fit between the y coordinates `top` and `bottom`."""
    finding = wording.format_finding_name(report_data)
    legend = layout_paragraph(
        f"Yellow-green outlines: areas that suggest {finding}.", 30, _TEXT_WIDTH
    )
    available_height = bottom - top - legend.height
    row_count = min(
        MAX_KEY_FRAMES // _COLUMN_COUNT, available_height // (_MIN_FRAME_HEIGHT + _CAPTION_HEIGHT)
    )
    if row_count < 1:
        return
    width = (_TEXT_WIDTH + _GAP) // _COLUMN_COUNT
    height = min(available_height // row_count, width + _CAPTION_HEIGHT)
    max_size = width - _GAP, height - _CAPTION_HEIGHT
    available = list(islice(iter_thumbnails(report_data, max_size), row_count * _COLUMN_COUNT))
    thumbnails = {frame.name: Image.fromarray(pixels) for frame, pixels in available}
    frames = sort_by_site(frame for frame, _ in available)
    for index, frame in enumerate(frames):
        x, y = _MARGIN + index % _COLUMN_COUNT * width, top + index // _COLUMN_COUNT * height
        thumbnail = thumbnails[frame.name]
        thumbnail.save(jpeg := io.BytesIO(), "JPEG", quality=88)
        canvas.drawImage(ImageReader(jpeg), x, _HEIGHT - y - thumbnail.height, *thumbnail.size)
        caption = frame_wording.format_caption(report_data, frame)
        paragraph = layout_paragraph(caption, 28, max_size[0], max_lines=2)
        _draw_paragraph(canvas, paragraph, x, y + thumbnail.height + 6, _TEXT_COLOUR)
    if any(map(report_data.get_outlined_regions, frames)):
        y = top + math.ceil(len(frames) / _COLUMN_COUNT) * height
        _draw_paragraph(canvas, legend, _MARGIN, y, _MUTED_COLOUR)


def _draw_paragraph(canvas: Canvas, paragraph: Paragraph, x: int, y: int, colour: str) -> int:
    """Draw downwards from (x, y), where y counts from the top. Return the y coordinate below."""
    if any(unicodedata.bidirectional(each) in ("R", "AL") for each in "".join(paragraph.lines)):
        # ReportLab alone would reverse Arabic and Hebrew names, so Pillow lays them out.
        image = Image.new("RGBA", (_WIDTH - x, paragraph.height))
        paragraph.draw(ImageDraw.Draw(image), 0, 0, colour)
        canvas.drawImage(
            ImageReader(image), x, _HEIGHT - y - image.height, *image.size, mask="auto"
        )
    else:
        canvas.setFont(_register_font(str(paragraph.font.path)), paragraph.font.size)
        canvas.setFillColor(HexColor(colour))
        for index, line in enumerate(paragraph.lines):
            baseline = y + index * paragraph.line_height + paragraph.font.size
            canvas.drawString(x, _HEIGHT - baseline, line)
    return y + paragraph.height


@cache
def _register_font(path: str) -> str:
    """Return the name under which ReportLab embeds the font file `path`."""
    pdfmetrics.registerFont(TTFont(name := Path(path).stem, path))
    return name
