"""Selecting the media type of a STOW-RS response, and encoding the response in it."""

import json
import re
from xml.etree.ElementTree import Element, SubElement, tostring

from pydicom import Dataset

DICOM_JSON, DICOM_XML = "application/dicom+json", "application/dicom+xml"
# In order of preference. Clients that predate the DICOM media types ask for the last two.
_MEDIA_TYPES = (DICOM_JSON, DICOM_XML, "application/json", "application/xml")
_QUALITY_PATTERN = re.compile(r";\s*q=([0-9]*\.?[0-9]+)")
_NATIVE_MODEL_NAMESPACE = "http://dicom.nema.org/PS3.19/models/NativeDICOM"


def select_media_type(accept: str) -> str | None:
    """Return the media type that the Accept header prefers (RFC 9110 12.5.1), or None."""
    qualities: dict[str, float] = {}
    for media_range in (accept.strip() or "*/*").lower().split(","):
        match = _QUALITY_PATTERN.search(media_range)
        qualities[media_range.partition(";")[0].strip()] = float(match[1]) if match else 1

    def get_rank(media_type: str) -> tuple[float, bool]:
        """Return the quality of the most specific matching range, and whether that is exact."""
        wildcard_quality = qualities.get("application/*", qualities.get("*/*", 0))
        return qualities.get(media_type, wildcard_quality), media_type in qualities

    preferred = max(_MEDIA_TYPES, key=get_rank)
    return preferred if get_rank(preferred)[0] > 0 else None


def encode_response(response: Dataset, media_type: str) -> bytes:
    """Return `response` as DICOM JSON (PS3.18 F.2) or as the Native DICOM Model (PS3.19 A.1)."""
    if media_type.endswith("json"):
        return json.dumps(response.to_json_dict(), sort_keys=True).encode()
    root = Element("NativeDicomModel", {"xmlns": _NATIVE_MODEL_NAMESPACE, "xml:space": "preserve"})
    _append_attributes(root, response)
    return bytes(tostring(root, "utf-8", xml_declaration=True))


def _append_attributes(parent: Element, dataset: Dataset) -> None:
    """Append the elements of `dataset`, each of which is a sequence or has at most one value."""
    for element in dataset:
        properties = {"tag": f"{element.tag:08X}", "vr": element.VR, "keyword": element.keyword}
        attribute = SubElement(parent, "DicomAttribute", properties)
        if element.VR == "SQ":
            for number, item in enumerate(element.value, 1):
                _append_attributes(SubElement(attribute, "Item", number=str(number)), item)
        elif not element.is_empty:
            SubElement(attribute, "Value", number="1").text = str(element.value)
