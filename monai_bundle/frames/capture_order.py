"""The study that an image file belongs to, and its position in that study."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from monai_bundle.core.constants import MANUFACTURER
from monai_bundle.frames.dicom_file import open_dicom_file

_KEYWORDS = [
    "StudyInstanceUID",
    "SeriesInstanceUID",
    "SeriesNumber",
    "InstanceNumber",
    "Modality",
    "Manufacturer",
]
_NON_IMAGE_MODALITIES = {"SR", "KO", "PR", "DOC"}


class CapturePosition(NamedTuple):
    """The attributes that order an image. A missing one is zero or empty."""

    study: str
    """The Study Instance UID, or else the file's directory."""
    series_uid: str = ""
    series_number: int = 0
    instance_number: int = 0
    is_capture: bool = True
    """False for a DICOM document, and for one of Antrum's own results."""


def sort_by_capture[Key](positions: Mapping[Key, CapturePosition]) -> list[Key]:
    """Return the keys grouped by study and series, in order of capture. Ties keep their order.

    Series with equal numbers are not interleaved. Their lowest instance numbers order them,
    because some endoscopes start a series for each image.
    """
    ordered = sorted(positions, key=lambda key: positions[key].instance_number)
    series_ranks: dict[tuple[str, str], int] = {}
    for key in ordered:
        series_ranks.setdefault(
            (positions[key].study, positions[key].series_uid), len(series_ranks)
        )

    def get_series_order(key: Key) -> tuple[str, int, int]:
        position = positions[key]
        rank = series_ranks[position.study, position.series_uid]
        return position.study, position.series_number, rank

    return sorted(ordered, key=get_series_order)


def read_capture_positions(paths: Iterable[Path]) -> dict[Path, CapturePosition]:
    """Return each distinct file's position, in order of capture or else in natural order."""
    positions = {path: _read_position(path) for path in sorted(set(paths), key=_get_natural_order)}
    return {path: positions[path] for path in sort_by_capture(positions)}


def _get_natural_order(path: Path) -> tuple[list[tuple[int, str]], Path]:
    """Return a sort key in which 2 precedes 10."""
    parts = re.findall(r"([0-9]*)([^0-9]*)", str(path))
    return [(int(number or 0), text) for number, text in parts], path


def _read_position(path: Path) -> CapturePosition:
    position = CapturePosition(str(path.parent))
    # Decoding reports a damaged file, with its cause.
    with suppress(Exception), open_dicom_file(path, _KEYWORDS) as file:
        header = file.header
        position = CapturePosition(
            study=str(header.get("StudyInstanceUID") or position.study),
            series_uid=str(header.get("SeriesInstanceUID") or ""),
            is_capture=header.get("Modality") not in _NON_IMAGE_MODALITIES
            and header.get("Manufacturer") != MANUFACTURER,
        )
        position = position._replace(
            series_number=int(header.get("SeriesNumber") or 0),
            instance_number=int(header.get("InstanceNumber") or 0),
        )
    return position
