"""Withdrawal notices, for results at a PACS that does not accept rejection notes."""

from typing import Any

import highdicom as hd
from pydicom import Dataset
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code
from pydicom.uid import generate_uid

from monai_bundle.core.constants import MANUFACTURER
from monai_bundle.inference.manifest import PRIVATE_SCHEME
from plugin import __version__
from plugin.core.result_types import (
    WITHDRAWAL_IMAGE_SERIES_NUMBER,
    WITHDRAWAL_REPORT_SERIES_NUMBER,
    ResultType,
    compute_series_number,
)
from plugin.reports import document, summary_image
from plugin.reports.evidence import build_evidence
from plugin.reports.report_data import EncodedObject, WithdrawalData
from plugin.reports.text_report import TITLE

WITHDRAWN = Code("WITHDRAWN", PRIVATE_SCHEME, "Result withdrawn")

_DEVICE_UID = "2.25.119398104219213441207640383290465311751"


def build_notices(withdrawal: WithdrawalData) -> list[EncodedObject]:
    """Return a text SR if any of the results is an SR or a PDF, and an image if any is an image."""
    result_types = {result_type for result_type, _ in withdrawal.results}
    notices = [_build_report(withdrawal)] if result_types - {ResultType.SUMMARY_IMAGE} else []
    if ResultType.SUMMARY_IMAGE in result_types:
        notices.append(_build_image(withdrawal))
    attributes, created_at = withdrawal.patient_study_attributes, withdrawal.created_at
    return [document.encode_result(notice, attributes, created_at) for notice in notices]


def _describe_withdrawal(withdrawal: WithdrawalData) -> str:
    versions = (
        "version 1" if withdrawal.last_version == 1 else f"up to version {withdrawal.last_version}"
    )
    return (
        f"Withdrawn: do not use Antrum's results in this study ({versions}), because "
        f"{withdrawal.reason}. This is not a negative result. "
        f"{withdrawal.created_at:%Y-%m-%d %H:%M:%S %z}."
    )


def _build_report(withdrawal: WithdrawalData) -> Dataset:
    conclusion = [
        hd.sr.CodeContentItem(codes.DCM.Conclusion, WITHDRAWN, document.CONTAINS),
        document.build_text_item(codes.DCM.Impression, _describe_withdrawal(withdrawal)),
    ]
    root = hd.sr.ContainerContentItem(TITLE, is_content_continuous=False, template_id="2000")
    root.ContentSequence = [
        *document.build_observer_context(_DEVICE_UID, []),
        document.build_container(codes.DCM.Conclusions, conclusion),
    ]
    study_uid = withdrawal.study_uid
    results = withdrawal.results
    sr_references = [
        reference
        for result_type, reference in results
        if result_type in (ResultType.TEXT, ResultType.OUTLINES)
    ]
    report: Dataset = hd.sr.ComprehensiveSR(
        content=root,
        evidence=build_evidence(
            study_uid, withdrawal.patient_study_attributes, [reference for _, reference in results]
        ),
        previous_versions=build_evidence(study_uid, {}, sr_references) if sr_references else None,
        is_complete=True,
        **_get_series_arguments(withdrawal, WITHDRAWAL_REPORT_SERIES_NUMBER),
    )
    return report


def _build_image(withdrawal: WithdrawalData) -> Dataset:
    text = _describe_withdrawal(withdrawal)
    attributes = build_evidence(
        withdrawal.study_uid, withdrawal.patient_study_attributes, [withdrawal.results[0][1]]
    )[0]
    arguments = _get_series_arguments(withdrawal, WITHDRAWAL_IMAGE_SERIES_NUMBER)
    image: Dataset = summary_image.build_capture(
        summary_image.draw_notice(text), attributes, arguments
    )
    image.ImageComments = text
    return image


def _get_series_arguments(withdrawal: WithdrawalData, base_number: int) -> dict[str, Any]:
    date, time = withdrawal.created_at.date(), withdrawal.created_at.time()
    return {
        "series_instance_uid": generate_uid(None),
        "series_number": compute_series_number(base_number, withdrawal.last_version),
        "series_date": date,
        "series_time": time,
        "series_description": "Results withdrawn, Antrum AI",
        "sop_instance_uid": generate_uid(None),
        "instance_number": withdrawal.last_version + 1,
        "content_date": date,
        "content_time": time,
        "manufacturer": MANUFACTURER,
        "manufacturer_model_name": MANUFACTURER,
        "software_versions": __version__,
    }
