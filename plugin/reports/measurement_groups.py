"""A measurement group for each positive area.

They are TID 1501, which OHIF draws without the prompt that a planar ROI raises. Building and
encoding 80 groups with highdicom takes 0.35 s longer, against a target of 0.5 s for all results. So
a site's template is encoded once and parsed for each area, and its unchanged elements stay encoded.
"""

from io import BytesIO

import highdicom as hd
import numpy as np
from pydicom import Dataset
from pydicom.charset import convert_encodings
from pydicom.filebase import DicomBytesIO
from pydicom.filereader import read_dataset
from pydicom.filewriter import write_dataset
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code
from pydicom.uid import VLEndoscopicImageStorage, generate_uid

from monai_bundle.core.anatomy import Site
from plugin.reports.areas import PositiveArea, merge_positive_regions
from plugin.reports.coded_items import SITE_CODES, get_finding_code
from plugin.reports.evidence import CHARACTER_SET
from plugin.reports.report_data import NamedFrame, ReportData

_PERCENT = Code("%", "UCUM", "%")


def build_measurement_groups(report_data: ReportData) -> list[Dataset]:
    """Return one group for each positive area, in frame order and then by probability."""
    areas = [
        (frame, area_number, area)
        for frame in report_data.frames
        for area_number, area in enumerate(
            merge_positive_regions(report_data.get_outlined_regions(frame)), 1
        )
    ]
    encodings = convert_encodings(CHARACTER_SET)
    templates = {
        site: _encode_template_group(get_finding_code(report_data), site, encodings)
        for site in {frame.site for frame, _, _ in areas}
    }
    groups = []
    for frame, area_number, area in areas:
        group = read_dataset(
            BytesIO(templates[frame.site]),
            is_implicit_VR=False,
            is_little_endian=True,
            parent_encoding=encodings,
        )
        _fill_group(group, frame, area_number, area)
        groups.append(group)
    return groups


def _encode_template_group(finding: Code, site: Site | None, encodings: list[str]) -> bytes:
    image = hd.sr.SourceImageForRegion(VLEndoscopicImageStorage, "0")
    outline = hd.sr.CoordinatesForMeasurement(hd.sr.GraphicTypeValues.POLYLINE, np.eye(2), image)
    confidence = hd.sr.Measurement(
        name=finding,  # OHIF labels an outline with this name alone
        value=0,
        unit=_PERCENT,
        method=codes.DCM.CertaintyOfFinding,
        referenced_coordinates=[outline],
    )
    group: Dataset = hd.sr.MeasurementsAndQualitativeEvaluations(
        hd.sr.TrackingIdentifier("0", "blank"),
        finding_type=finding,
        finding_sites=[hd.sr.FindingSite(SITE_CODES[site])] if site else None,
        measurements=[confidence],
    )[0]
    buffer = DicomBytesIO()
    buffer.is_implicit_VR = False
    buffer.is_little_endian = True
    write_dataset(buffer, group, encodings)
    return buffer.getvalue()


def _fill_group(group: Dataset, frame: NamedFrame, area_number: int, area: PositiveArea) -> None:
    tracking_identifier, tracking_uid, *_, confidence = group.ContentSequence
    _, outline = confidence.ContentSequence
    image = outline.ContentSequence[0].ReferencedSOPSequence[0]
    group.ObservationUID = generate_uid(None)
    tracking_uid.UID = generate_uid(None)
    tracking_identifier.TextValue = f"{frame.name}, area {area_number}"
    # OHIF prints a value of 0 as nothing.
    percent = 100 if area.probability == 1 else min(max(round(100 * area.probability), 1), 99)
    confidence.MeasuredValueSequence[0].NumericValue = percent
    outline.GraphicData = area.outline.ravel().tolist()
    image.ReferencedSOPClassUID, _, image.ReferencedSOPInstanceUID = frame.source.reference
    if frame.frame_numbers:
        image.ReferencedFrameNumber = frame.frame_numbers
