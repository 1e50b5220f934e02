"""What all result objects share: identity, equipment, and the structure of an SR."""

import io
from datetime import datetime
from typing import Any

import highdicom as hd
from pydicom import Dataset
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code
from pydicom.uid import generate_uid

from monai_bundle.core.constants import MANUFACTURER
from plugin import __version__
from plugin.core.result_types import ResultType, compute_series_number
from plugin.reports import wording
from plugin.reports.evidence import build_evidence
from plugin.reports.report_data import EncodedObject, InstanceReference, ReportData
from plugin.reports.timezones import apply_timezone
from plugin.reports.undecoded_attributes import restore_undecoded_attributes

CONTAINS = hd.sr.RelationshipTypeValues.CONTAINS
MODIFIER = hd.sr.RelationshipTypeValues.HAS_CONCEPT_MOD


def build_algorithm_identification(report_data: ReportData) -> hd.sr.AlgorithmIdentification:
    """Return the items that state Antrum's version and the model's hash."""
    return hd.sr.AlgorithmIdentification(
        MANUFACTURER, __version__, [f"model {report_data.model_hash}"]
    )


def build_report_context(report_data: ReportData) -> list[hd.sr.ContentItem]:
    """Return the items that state the language, the signing reviewer if any, and the model."""
    person_names = (
        [_encode_person_name(report_data.signature.name)] if report_data.signature else []
    )
    return build_observer_context(f"2.25.{int(report_data.model_hash[:32], 16)}", person_names)


def build_observer_context(device_uid: str, person_names: list[str]) -> list[hd.sr.ContentItem]:
    """Return the items that state the language, the person observers and the device observer."""
    device = hd.sr.DeviceObserverIdentifyingAttributes(uid=device_uid, name=MANUFACTURER)
    return [
        *hd.sr.LanguageOfContentItemAndDescendants(Code("en", "RFC5646", "English")),
        *(
            item
            for name in person_names
            for item in hd.sr.ObserverContext(
                codes.DCM.Person, hd.sr.PersonObserverIdentifyingAttributes(name)
            )
        ),
        *hd.sr.ObserverContext(codes.DCM.Device, device),
    ]


def build_container(name: Code, items: list[Any]) -> hd.sr.ContainerContentItem:
    """Return a CONTAINER content item that holds `items`."""
    # OHIF concatenates the items of a continuous container.
    item = hd.sr.ContainerContentItem(name, is_content_continuous=False, relationship_type=CONTAINS)
    item.ContentSequence = items
    return item


def build_text_item(name: Code, value: str) -> hd.sr.TextContentItem:
    """Return a TEXT content item."""
    return hd.sr.TextContentItem(name, value, CONTAINS)


def get_series_arguments(report_data: ReportData, result_type: ResultType) -> dict[str, Any]:
    """Return the series, instance and equipment keyword arguments of a highdicom SOP class."""
    series = report_data.series
    versions = [__version__, report_data.model_hash]
    return {
        "series_instance_uid": series.uids[result_type],
        "series_number": compute_series_number(result_type.series_number, series.first_version),
        "series_date": series.created_at.date(),
        "series_time": series.created_at.time(),
        "series_description": wording.format_series_description(
            report_data, result_type.series_name
        ),
        "sop_instance_uid": generate_uid(None),
        "instance_number": report_data.version,
        "content_date": report_data.created_at.date(),
        "content_time": report_data.created_at.time(),
        "manufacturer": MANUFACTURER,
        "manufacturer_model_name": MANUFACTURER,
        "software_versions": versions,
        "contributing_equipment": [
            hd.ContributingEquipment(
                MANUFACTURER,
                codes.DCM.ProcessingEquipment,
                manufacturer_model_name=MANUFACTURER,
                software_versions=versions,
            )
        ],
    }


def build_structured_report(
    sr_class: Any, root: Any, report_data: ReportData, result_type: ResultType
) -> Any:
    """Return an instance of highdicom's `sr_class` with the content tree `root`.

    `root` is modified. The report is final and verified if `report_data` is signed.
    """
    signature = report_data.signature
    predecessor = report_data.predecessors.get(result_type)
    previous_versions = (
        build_evidence(report_data.study_uid, {}, [predecessor]) if predecessor else None
    )
    references = (source.reference for source in report_data.sources)
    # highdicom copies and parses its content, which takes 1.2 s for 80 outlines. So it gets only
    # the first item, and the rest are assigned afterwards.
    items = root.ContentSequence
    root.ContentSequence = items[:1]
    report = sr_class(
        content=root,
        evidence=build_evidence(
            report_data.study_uid, report_data.patient_study_attributes, references
        ),
        previous_versions=previous_versions,
        is_complete=True,
        is_final=bool(signature),
        is_verified=bool(signature),
        verifying_observer_name=signature and _encode_person_name(signature.name),
        verifying_organization=signature and signature.institution,
        **get_series_arguments(report_data, result_type),
    )
    report.ContentSequence = items
    return report


def _encode_person_name(name: str) -> str:
    """Return `name` as a PN value.

    A name without ^ becomes the family name, because word order differs between cultures.
    """
    return name if "^" in name else f"{name}^"


def encode_result(
    dataset: Dataset, attributes: dict[str, str], created_at: datetime
) -> EncodedObject:
    """Return a result object in the time zone and character set of its study's `attributes`."""
    apply_timezone(dataset, attributes, created_at)
    return encode_dataset(restore_undecoded_attributes(dataset, attributes))


def encode_dataset(dataset: Dataset) -> EncodedObject:
    """Return the UIDs of `dataset`, and its bytes in the DICOM file format."""
    buffer = io.BytesIO()
    dataset.save_as(buffer, enforce_file_format=True)
    uids = dataset.SOPClassUID, dataset.SeriesInstanceUID, dataset.SOPInstanceUID
    return EncodedObject(InstanceReference(*map(str, uids)), buffer.getvalue())
