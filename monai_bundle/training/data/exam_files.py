"""Grouping the images of an export by directory and by the IDs in their DICOM headers."""

import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from monai_bundle.frames.capture_order import read_capture_positions
from monai_bundle.frames.dicom_file import open_dicom_file
from monai_bundle.frames.discovery import find_images
from monai_bundle.training.data.labelled_image import normalise_text

_KEYWORDS = (
    "StudyInstanceUID",
    "AccessionNumber",
    "PatientID",
    "IssuerOfPatientID",
    "PatientBirthDate",
)
_ANONYMOUS_ID = re.compile(r"0+|unknown|none|anon|anonymous|anonymi[sz]ed")


class FileGroup(NamedTuple):
    """What the files of one exam in one directory share. A missing attribute is empty."""

    directory: Path
    """Relative to the export."""
    study_uid: str = ""
    accession_number: str = ""
    patient_id: str = ""
    issuer: str = ""
    birth_date: str = ""

    @property
    def real_patient_id(self) -> str:
        """The Patient ID, or "" if it is one that anonymisers give to everybody."""
        return "" if _ANONYMOUS_ID.fullmatch(self.patient_id) else self.patient_id


def group_files(directory: Path) -> tuple[dict[FileGroup, list[Path]], int]:
    """Return the captured images by group, and the number of documents and Antrum's results."""
    groups = defaultdict(list)
    result_count = 0
    for path, position in read_capture_positions(find_images(directory)).items():
        if position.is_capture:
            group = FileGroup(path.parent.relative_to(directory), *_read_identifiers(path))
            groups[group].append(path)
        else:
            result_count += 1
    return dict(groups), result_count


def _read_identifiers(path: Path) -> list[str]:
    # Other formats have no header, and decoding reports a damaged file with its cause.
    with suppress(Exception), open_dicom_file(path, _KEYWORDS) as file:
        return [normalise_text(str(file.header.get(keyword) or "")) for keyword in _KEYWORDS]
    return []
