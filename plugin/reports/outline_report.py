"""The outline report: TID 1500, with a measurement group for each positive area."""

from typing import Any

import highdicom as hd
from pydicom.charset import convert_encodings, default_encoding
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from monai_bundle.inference.manifest import PRIVATE_SCHEME
from plugin.core.result_types import ResultType
from plugin.reports import coded_items, document, wording
from plugin.reports.document import build_container, build_text_item
from plugin.reports.measurement_groups import build_measurement_groups
from plugin.reports.report_data import ReportData
from plugin.reports.site_wording import format_site_line

_EVALUATIONS = Code("C0034375", "UMLS", "Qualitative Evaluations")
# OHIF fails on an "Imaging Measurement Report" without outlines, and shows any other as text.
_TITLE_WITHOUT_OUTLINES = Code("NO-OUTLINES", PRIVATE_SCHEME, "Measurement Report without outlines")


def build_outline_report(report_data: ReportData) -> hd.sr.Comprehensive3DSR:
    """Return the SR whose outlines a viewer draws on the images.

    The tree is built item by item, because highdicom's MeasurementReport requires a group. A
    negative study must have none: one group without coordinates turns OHIF's viewport black.
    """
    groups = build_measurement_groups(report_data)
    measurements = build_container(
        codes.DCM.ImagingMeasurements, [*document.build_algorithm_identification(report_data)]
    )
    # Not by assignment, for which highdicom takes only items of its own classes.
    measurements.add_new("ContentSequence", "SQ", [*measurements.ContentSequence, *groups])
    title = codes.DCM.ImagingMeasurementReport if groups else _TITLE_WITHOUT_OUTLINES
    root = hd.sr.ContainerContentItem(title, is_content_continuous=False, template_id="1500")
    root.ContentSequence = [
        *document.build_report_context(report_data),
        hd.sr.CodeContentItem(
            codes.DCM.ProcedureReported, codes.SCT.ImagingProcedure, document.MODIFIER
        ),
        measurements,
        build_container(_EVALUATIONS, _build_evaluations(report_data)),
    ]
    report = document.build_structured_report(
        hd.sr.Comprehensive3DSR, root, report_data, ResultType.OUTLINES
    )
    # Unless these appear to have been read from a file, pydicom decodes every element of the groups
    # to write them, which takes 0.2 s for 80 groups.
    report.set_original_encoding(False, True, convert_encodings(report.SpecificCharacterSet))
    measurements.set_original_encoding(False, True, default_encoding)
    return report


def _build_evaluations(report_data: ReportData) -> list[Any]:
    """Return the conclusion, each site's result and the limitations, as codes and as text."""

    def build_impression(*sentences: str | None) -> hd.sr.TextContentItem:
        return build_text_item(codes.DCM.Impression, " ".join(filter(None, sentences)))

    items = [
        coded_items.build_conclusion_item(report_data),
        *coded_items.build_grade_items(report_data),
        build_impression(wording.format_headline(report_data), wording.format_review(report_data)),
    ]
    for site in report_data.conclusion.sites:
        items.append(build_impression(format_site_line(report_data, site)))
        items += coded_items.build_site_items(report_data, site, document.CONTAINS)
    items.append(
        build_impression(
            wording.format_warning(report_data.manifest),
            wording.format_limitations(report_data),
            wording.format_version(report_data),
        )
    )
    return items
