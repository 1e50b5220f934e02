"""Selects the builder for each result type."""

from plugin.core.result_types import ResultType
from plugin.reports.document import encode_result
from plugin.reports.encapsulated_pdf import build_encapsulated_pdf
from plugin.reports.outline_report import build_outline_report
from plugin.reports.report_data import EncodedObject, ReportData
from plugin.reports.summary_image import build_summary_image
from plugin.reports.text_report import build_text_report

_BUILDERS = {
    ResultType.TEXT: build_text_report,
    ResultType.OUTLINES: build_outline_report,
    ResultType.SUMMARY_IMAGE: build_summary_image,
    ResultType.PDF: build_encapsulated_pdf,
}


def build_object(report_data: ReportData, result_type: ResultType) -> EncodedObject:
    """Return the encoded DICOM object of `result_type` for `report_data`."""
    dataset = _BUILDERS[result_type](report_data)
    return encode_result(dataset, report_data.patient_study_attributes, report_data.created_at)
