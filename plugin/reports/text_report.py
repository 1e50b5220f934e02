"""The text report: TID 2000, the only SR template whose text OHIF displays."""

from typing import Any

import highdicom as hd
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from monai_bundle.core.anatomy import Site
from plugin.core.result_types import ResultType
from plugin.reports import coded_items, document, frame_wording, wording
from plugin.reports.document import build_container, build_text_item
from plugin.reports.key_frames import is_illustration, select_key_frames
from plugin.reports.report_data import NamedFrame, ReportData
from plugin.reports.site_wording import format_site_line

TITLE = Code("18748-4", "LN", "Diagnostic Imaging Report")
_KEY_IMAGES = Code("55113-5", "LN", "Key Images")
_PROCEDURE = Code("55111-9", "LN", "Current Procedure Descriptions")
_SUMMARY = Code("55112-7", "LN", "Summary")  # OHIF does not wrap the lines of a "Finding"
_INFERRED_FROM = hd.sr.RelationshipTypeValues.INFERRED_FROM


def build_text_report(report_data: ReportData) -> hd.sr.ComprehensiveSR:
    """Return the SR with the conclusion, the sites, the key images, counts and the model."""
    procedure_lines = [
        wording.format_limitations(report_data),
        wording.format_version(report_data),
        wording.format_performance(report_data),
    ]
    finding_lines = [
        *frame_wording.format_label_lines(report_data),
        *frame_wording.format_unassessed_lines(report_data),
    ]
    sections = [
        (codes.DCM.Conclusions, _build_conclusion_items(report_data)),
        (
            _KEY_IMAGES,
            [_build_key_image(report_data, frame) for frame in select_key_frames(report_data)],
        ),
        (codes.DCM.Findings, _build_text_items(_SUMMARY, *finding_lines)),
        (
            _PROCEDURE,
            [
                *_build_text_items(codes.DCM.ProcedureDescription, *procedure_lines),
                *document.build_algorithm_identification(report_data),
            ],
        ),
    ]
    root = hd.sr.ContainerContentItem(TITLE, is_content_continuous=False, template_id="2000")
    root.ContentSequence = [
        *document.build_report_context(report_data),
        *(build_container(heading, items) for heading, items in sections if items),
    ]
    return document.build_structured_report(
        hd.sr.ComprehensiveSR, root, report_data, ResultType.TEXT
    )


def _build_conclusion_items(report_data: ReportData) -> list[Any]:
    impression = codes.DCM.Impression
    site_items = [_build_site_line(report_data, site) for site in report_data.conclusion.sites]
    basis = build_text_item(impression, wording.format_basis(report_data))
    return [
        coded_items.build_conclusion_item(report_data),
        *coded_items.build_grade_items(report_data),
        *_build_text_items(
            impression, wording.format_headline(report_data), wording.format_review(report_data)
        ),
        # In a signed result, the basis is the model's conclusion, which its sites follow.
        *([basis, *site_items] if report_data.signature else [*site_items, basis]),
        *_build_text_items(impression, wording.format_warning(report_data.manifest)),
    ]


def _build_text_items(name: Code, *lines: str | None) -> list[hd.sr.TextContentItem]:
    return [build_text_item(name, line) for line in lines if line]


def _build_site_line(report_data: ReportData, site: Site) -> hd.sr.TextContentItem:
    """Return the site's line, with its codes as children.

    OHIF shows no children, so a CODE item beside the line would read as a result without a site.
    """
    item = build_text_item(codes.DCM.Impression, format_site_line(report_data, site))
    if children := coded_items.build_site_items(report_data, site, _INFERRED_FROM):
        item.ContentSequence = children
    return item


def _build_key_image(report_data: ReportData, frame: NamedFrame) -> hd.sr.TextContentItem:
    purpose = (
        codes.DCM.BestIllustrationOfFinding
        if is_illustration(report_data, frame)
        else codes.DCM.SourceOfMeasurement
    )
    item = build_text_item(_SUMMARY, f"{frame_wording.format_caption(report_data, frame)}.")
    reference = frame.source.reference
    item.ContentSequence = [
        *([coded_items.build_site_modifier(frame.site)] if frame.site else []),
        hd.sr.ImageContentItem(
            purpose,
            reference.class_uid,
            reference.uid,
            frame.frame_numbers,
            relationship_type=_INFERRED_FROM,
        ),
    ]
    return item
