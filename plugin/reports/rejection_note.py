"""IOCM rejection notes, which ask a PACS to hide objects that it was sent."""

from datetime import datetime

import highdicom as hd
from pydicom.sr.coding import Code
from pydicom.uid import generate_uid

from monai_bundle.core.constants import MANUFACTURER
from plugin.core.result_types import REJECTION_NOTE_SERIES_NUMBER
from plugin.reports.document import encode_result
from plugin.reports.evidence import build_evidence
from plugin.reports.report_data import EncodedObject, InstanceReference


def build_rejection_note(
    study_uid: str,
    attributes: dict[str, str],
    rejected: list[InstanceReference],
    reason: Code,
    series_uid: str,
    instance_number: int,
) -> EncodedObject:
    """Return a Key Object Selection with the title `reason` that references `rejected`."""
    evidence = build_evidence(study_uid, attributes, rejected)
    note = hd.ko.KeyObjectSelectionDocument(
        evidence,
        hd.ko.KeyObjectSelection(reason, evidence),
        series_instance_uid=series_uid,
        series_number=REJECTION_NOTE_SERIES_NUMBER,
        series_description="Antrum rejection notes",
        sop_instance_uid=generate_uid(None),
        instance_number=instance_number,
        manufacturer=MANUFACTURER,
    )
    return encode_result(note, attributes, datetime.now().astimezone())
