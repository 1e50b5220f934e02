"""Returning text whose character set is unknown to the PACS as the bytes that were received."""

import unicodedata
from io import BytesIO

from pydicom import DataElement, Dataset, dcmread
from pydicom.datadict import dictionary_VR
from pydicom.valuerep import ALLOW_BACKSLASH, CUSTOMIZABLE_CHARSET_VR

from dicom_listener.undecoded_text import is_undecoded, restore_bytes
from plugin.reports.evidence import CHARACTER_SET

_IDENTIFIER_KEYWORDS = ("PatientName", "PatientID", "IssuerOfPatientID", "AccessionNumber")
_TEXT_KEYWORDS = (*_IDENTIFIER_KEYWORDS, "StudyID", "StudyDescription", "ReferringPhysicianName")


def restore_undecoded_attributes(dataset: Dataset, attributes: dict[str, str]) -> Dataset:
    """Return `dataset`, or a copy with the bytes of the undecoded `attributes`.

    Like the images, the copy declares no character set, so a PACS reads the same name from both.
    Its other text becomes ASCII, except in Verifying Observer Sequence. A decoded identifier that
    is not ASCII needs the declaration, so `dataset` is then returned unchanged.
    """
    keywords = [keyword for keyword in _TEXT_KEYWORDS if is_undecoded(attributes.get(keyword, ""))]
    if not keywords or not all(attributes.get(each, "").isascii() for each in _IDENTIFIER_KEYWORDS):
        return dataset
    buffer = BytesIO()
    dataset.save_as(buffer, enforce_file_format=True)
    buffer.seek(0)
    restored = dcmread(buffer)
    restored.decode()
    restored.pop("SpecificCharacterSet", None)
    for element in restored:
        if element.keyword == "VerifyingObserverSequence":
            for item in element.value:
                if any(map(_has_non_ascii_text, item)):
                    item.SpecificCharacterSet = CHARACTER_SET
        else:  # DCMTK ignores a nested declaration, and refuses an SR with non-ASCII content
            _convert_to_ascii(element)
    for keyword in keywords:
        restored.add_new(keyword, dictionary_VR(keyword), restore_bytes(attributes[keyword]))
    return restored


def _has_non_ascii_text(element: DataElement) -> bool:
    return element.VR in CUSTOMIZABLE_CHARSET_VR and not str(element.value).isascii()


def _convert_to_ascii(element: DataElement) -> None:
    """Remove accents from the element's text, and escape or replace other non-ASCII characters."""
    if element.VR == "SQ":
        for item in element.value:
            for child in item:
                _convert_to_ascii(child)
    elif _has_non_ascii_text(element):
        letters = unicodedata.normalize("NFD", str(element.value))
        unaccented = "".join(letter for letter in letters if not unicodedata.combining(letter))
        error_handler = "backslashreplace" if element.VR in ALLOW_BACKSLASH else "replace"
        element.value = unaccented.encode("ascii", error_handler).decode()
