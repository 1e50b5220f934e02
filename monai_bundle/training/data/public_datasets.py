"""Reading EGID and GastroHUN in the layouts of their downloads."""

import json
from collections.abc import Iterator
from pathlib import Path

from monai_bundle.core.constants import ATROPHY_LABEL
from monai_bundle.core.errors import DataError
from monai_bundle.frames.discovery import find_images
from monai_bundle.training.data.labelled_image import NORMAL_LABEL, OTHER_LABEL, LabelledImage
from monai_bundle.training.data.tables import read_table

_EGID_TASK_DIRECTORY = "2.Presence_of_atrophy"
_EGID_LABELS = {"1.atrophic": ATROPHY_LABEL, "2.non-atrophic": NORMAL_LABEL}
_GASTROHUN_TABLE_NAME = "image_classification.csv"
_GASTROHUN_METADATA_NAME = "gastrohun-videoendoscopy-metadata.json"
_ANTRUM_SITES = {"A1", "L1", "P1", "G1"}


def read_public_dataset(directory: Path) -> list[LabelledImage]:
    """Return the images of EGID or GastroHUN under `directory`, or [] if it contains neither."""
    if task_directory := _find_by_name(directory, _EGID_TASK_DIRECTORY):
        return list(_read_egid(task_directory))
    if table_path := _find_by_name(directory, _GASTROHUN_TABLE_NAME):
        return list(_read_gastrohun(directory, table_path))
    return []


def _read_egid(task_directory: Path) -> Iterator[LabelledImage]:
    """Yield the images of the atrophy task. The other three tasks repeat the same images."""
    for name, label in _EGID_LABELS.items():
        label_directory = task_directory / name
        if not label_directory.is_dir():
            raise DataError(f"{task_directory} looks like EGID, but has no directory {name}.")
        for path in find_images(label_directory):
            if path.parent == label_directory:
                raise DataError(f"{path} is not in a patient's directory.")
            patient = path.relative_to(label_directory).parts[0]
            yield LabelledImage.from_user_input(path, label, patient)


def _read_gastrohun(directory: Path, table_path: Path) -> Iterator[LabelledImage]:
    """Yield antrum images labelled by the patient's OLGA stage, and other sites as `other`."""
    stages = _read_olga_stages(directory)
    paths_by_name = {path.name: path for path in find_images(directory)}
    for row in read_table(table_path, ("num patient", "filename", "triple agreement")):
        patient, site = row["num patient"], row["triple agreement"]
        if site and patient in stages:
            antrum_label = ATROPHY_LABEL if stages[patient] else NORMAL_LABEL
            label = antrum_label if site in _ANTRUM_SITES else OTHER_LABEL
            path = paths_by_name.get(row["filename"], directory / row["filename"])
            yield LabelledImage.from_user_input(path, label, patient)


def _read_olga_stages(directory: Path) -> dict[str, float]:
    path = _find_by_name(directory, _GASTROHUN_METADATA_NAME)
    if path is None:
        raise DataError(f"{directory} looks like GastroHUN, but lacks {_GASTROHUN_METADATA_NAME}.")
    try:
        columns = json.loads(path.read_bytes())
        stages = {row: stage for row, stage in columns["OLGA"].items() if stage is not None}
        return {str(columns["num patient"][row]): stage for row, stage in stages.items()}
    except (ValueError, KeyError, TypeError) as error:
        raise DataError(f"{path} does not give each patient's OLGA stage: {error!r}") from error


def _find_by_name(directory: Path, name: str) -> Path | None:
    return directory if directory.name == name else min(directory.rglob(name), default=None)
