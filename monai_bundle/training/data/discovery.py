"""Listing the labelled images of a label file or sheet, a directory tree or a public dataset."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from monai_bundle.core.constants import ATROPHY_LABEL
from monai_bundle.core.errors import DataError
from monai_bundle.frames.discovery import find_images, list_entries
from monai_bundle.training.data.label_file import read_label_file
from monai_bundle.training.data.label_sheet import LabelSheetConfig
from monai_bundle.training.data.labelled_data import LabelledData
from monai_bundle.training.data.labelled_image import (
    NORMAL_LABEL,
    OTHER_LABEL,
    LabelledImage,
    format_truncated_list,
    normalise_text,
)
from monai_bundle.training.data.public_datasets import read_public_dataset
from monai_bundle.training.data.sheet_join import join_label_sheet
from monai_bundle.training.data.tables import ARCHIVE_SUFFIXES

_LABEL_FILE_NAME = "labels.csv"


def read_labelled_data(
    data_path: Path, sheet: LabelSheetConfig | None = None, finding_label: str = ATROPHY_LABEL
) -> LabelledData:
    """Return the distinct images of the label file or directory `data_path`, with a report.

    With `sheet`, `data_path` holds exams, and the positive ones get `finding_label`. Images are
    sorted by path, so that row order does not affect the model. Raises DataError if there are none,
    or if an image is missing or has two labels.
    """
    if not data_path.exists():
        raise DataError(f"{data_path} does not exist.")
    if sheet:
        data = join_label_sheet(data_path, sheet, finding_label)
    elif data_path.is_file():
        data = read_label_file(data_path)
    elif public_images := read_public_dataset(data_path):
        data = LabelledData(public_images)
    elif _has_own_label_file(data_path):
        data = read_label_file(data_path / _LABEL_FILE_NAME)
    else:
        data = LabelledData(list(_read_directory_tree(data_path)))
    distinct = {(each.path, each.label, each.patient, each.device): each for each in data.images}
    images = [distinct[key] for key in sorted(distinct)]
    _check_images(data_path, images)
    return replace(data, images=images)


def read_labelled_images(data_path: Path) -> list[LabelledImage]:
    """Return the images of `read_labelled_data`, for data that needs no label sheet."""
    return read_labelled_data(data_path).images


def _has_own_label_file(directory: Path) -> bool:
    """Return whether `directory` has a label file at its top, and no directory of a label."""
    return (directory / _LABEL_FILE_NAME).is_file() and not any(
        normalise_text(path.name) == NORMAL_LABEL for path in list_entries(directory)
    )


def _check_images(data_path: Path, images: Sequence[LabelledImage]) -> None:
    if not images:
        raise DataError(f"{data_path} contains no labelled images.")

    labels_by_path = defaultdict(set)
    for image in images:
        labels_by_path[image.path].add(image.label)
    if missing := [path for path in labels_by_path if not path.is_file()]:
        raise DataError(
            f"{len(missing)} of {len(labels_by_path)} images do not exist: "
            f"{format_truncated_list(missing)}"
        )
    if conflicting := [path for path, labels in labels_by_path.items() if len(labels) > 1]:
        raise DataError(f"Images with more than one label: {format_truncated_list(conflicting)}")


def get_finding_label(images: Sequence[LabelledImage]) -> str:
    """Return the only non-reserved label. Raises DataError unless NORMAL_LABEL occurs too."""
    labels = {image.label for image in images}
    finding_labels = sorted(labels - {NORMAL_LABEL, OTHER_LABEL})
    if NORMAL_LABEL not in labels or len(finding_labels) != 1:
        raise DataError(
            f"The labels must be '{NORMAL_LABEL}', one finding, and optionally '{OTHER_LABEL}'. "
            f"Found: {format_truncated_list(sorted(labels))}."
        )
    return finding_labels[0]


def check_patients_per_label(images: list[LabelledImage]) -> None:
    """Raise DataError if a label occurs in fewer than two patients."""
    for label in sorted({image.label for image in images}):
        patients = {image.patient for image in images if image.label == label}
        if len(patients) < 2:
            raise DataError(
                f"The label '{label}' occurs in only one patient; each needs at least two."
            )


def _read_directory_tree(directory: Path) -> Iterator[LabelledImage]:
    paths = find_images(directory)
    used_directories = {path.relative_to(directory).parts[:2] for path in paths}
    used_labels = {
        NORMAL_LABEL,
        OTHER_LABEL,
        *(normalise_text(parts[0]) for parts in used_directories),
    }
    patient_paths = (
        path
        for label_path in list_entries(directory)
        if normalise_text(label_path.name) in used_labels and label_path.is_dir()
        for path in list_entries(label_path)
        if (
            list_entries(path)
            if path.is_dir()
            else path.suffix.lower() in (*ARCHIVE_SUFFIXES, ".lnk")
        )
    )
    if empty := [
        each for each in patient_paths if each.relative_to(directory).parts not in used_directories
    ]:
        raise DataError(
            f"These patients have no image or DICOM file: {format_truncated_list(empty)}. "
            "Add their images, replace an archive or a shortcut with its directory, or remove them."
        )
    for path in paths:
        parts = path.relative_to(directory).parts
        if len(parts) < 3:
            raise DataError(
                f"{path} is not in a patient's directory. The layout must be "
                "<label>/<patient>/<image>, so that no patient is on both sides of a split. "
                "To use a label file, give the path of the file itself. "
                "For exam directories and a sheet of diagnoses, give --labels."
            )
        yield LabelledImage.from_user_input(path, label=parts[0], patient=parts[1])
