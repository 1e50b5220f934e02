"""The training frames of the frame classifier, from downloads of GastroVision and Zhang et al."""

import csv
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from monai_bundle.core.errors import DataError
from monai_bundle.inference.frame_classifier import CLASSIFIED_SITES
from monai_bundle.inference.manifest import compute_file_digest

LIGHT_LABELS = ("white", "narrow-band", "dye")

_LABELS_PATH = Path(__file__).with_name("labels.csv")
"""Model-labelled sites and light modes, by the first 16 digits of each file's SHA-256."""

# By GastroVision's class. Its other classes do not say which organ a frame shows.
_SITES = {
    **dict.fromkeys(
        (
            "Barrett's esophagus",
            "Esophageal varices",
            "Esophagitis",
            "Gastroesophageal_junction_normal z-line",
            "Normal esophagus",
        ),
        "oesophagus",
    ),
    "Pylorus": "antrum",
    "Gastric polyps": "stomach",
    "Normal stomach": "stomach",
    "Duodenal bulb": "duodenum",
    "Small bowel_terminal ileum": "duodenum",  # mostly the descending duodenum
    **dict.fromkeys(
        (
            "Cecum",
            "Colon diverticula",
            "Colon polyps",
            "Colorectal cancer",
            "Dyed-lifted-polyps",
            "Dyed-resection-margins",
            "Ileocecal valve",
            "Mucosal inflammation large bowel",
            "Normal mucosa and vascular pattern in the large bowel",
            "Resected polyps",
            "Resection margins",
            "Retroflex rectum",
        ),
        "colon",
    ),
}
_SITE_FRACTIONS = {
    "oesophagus": 0.19,
    "antrum": 0.16,
    "corpus": 0.18,
    "stomach": 0.05,
    "duodenum": 0.15,
    "colon": 0.27,
}
_SECOND_CENTRE_WEIGHT = 1.5


@dataclass(frozen=True)
class TrainingFrame:
    """An image file with its labels."""

    path: Path
    site: str
    """One of CLASSIFIED_SITES, or `stomach`."""
    light: str
    """One of LIGHT_LABELS, or an empty string if it is unknown."""
    is_gastrovision: bool


def list_training_frames(
    gastrovision_directory: Path, test_split_path: Path | None, gastric_directory: Path | None
) -> list[TrainingFrame]:
    """Return the frames to train on: all but those named in the CSV file `test_split_path`.

    Raises DataError if a directory or the file is not the expected download.
    """
    test_names = _read_file_names(test_split_path) if test_split_path else set()
    frames = []
    for path in sorted(gastrovision_directory.rglob("[!.]*.jpg")):
        if (class_name := path.parent.name) in _SITES and path.name not in test_names:
            row = get_labels(path)
            light = "dye" if "Dyed" in class_name else "" if "Resect" in class_name else "white"
            site = row.get("site") or _SITES[class_name]
            frames.append(TrainingFrame(path, site, row.get("light") or light, True))
    found = {name for frame in frames for name in (frame.site, frame.light)}
    if missing := [name for name in (*CLASSIFIED_SITES, *LIGHT_LABELS) if name not in found]:
        raise DataError(
            f"{gastrovision_directory} has no frames of: {', '.join(missing)}. It must hold "
            "GastroVision's original files in their class directories, such as 'Normal stomach'."
        )
    if gastric_directory:
        if not (paths := sorted(gastric_directory.rglob("[!.]*.jpg"))):
            raise DataError(f"{gastric_directory} contains no JPEG files.")
        for path in paths:
            site = get_labels(path).get("site") or "stomach"
            frames.append(TrainingFrame(path, site, "white", False))
    return frames


def build_site_targets(frames: Sequence[TrainingFrame]) -> tuple[Tensor, Tensor]:
    """Return each frame's allowed classes, of shape (n_frames, n_classes), and sampling weight."""
    allowed_classes = [
        [
            frame.site == name or (frame.site == "stomach" and name in ("antrum", "corpus"))
            for name in CLASSIFIED_SITES
        ]
        for frame in frames
    ]
    counts = Counter(frame.site for frame in frames)
    weights = [
        _SITE_FRACTIONS[frame.site]
        / counts[frame.site]
        * (1 if frame.is_gastrovision else _SECOND_CENTRE_WEIGHT)
        for frame in frames
    ]
    return torch.tensor(allowed_classes), torch.tensor(weights)


def get_labels(path: Path) -> dict[str, str]:
    """Return the file's row of labels.csv, or an empty dictionary if it has none."""
    return _read_labels().get(compute_file_digest(path)[:16], {})


@cache
def _read_labels() -> dict[str, dict[str, str]]:
    with _LABELS_PATH.open(newline="") as file:
        return {row["sha256"]: row for row in csv.DictReader(file)}


def _read_file_names(path: Path) -> set[str]:
    try:
        with path.open(newline="", encoding="utf-8-sig") as file:
            return {row["Filename"] for row in csv.DictReader(file)}
    except (OSError, KeyError, UnicodeError) as error:
        raise DataError(
            f"{path} is not GastroVision's Split/test.csv, with a column Filename: {error}"
        ) from error
