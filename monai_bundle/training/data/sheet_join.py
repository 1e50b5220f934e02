"""Joining a label sheet to the exams of an export."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from monai_bundle.core.errors import DataError
from monai_bundle.training.data.exam_files import FileGroup, group_files
from monai_bundle.training.data.exam_matching import ExamMatch, match_exams
from monai_bundle.training.data.identifiers import strip_leading_zeros
from monai_bundle.training.data.label_sheet import (
    LabelSheetConfig,
    SheetEntry,
    format_listing,
    read_label_sheet,
)
from monai_bundle.training.data.label_values import ValueClass
from monai_bundle.training.data.labelled_data import LabelledData
from monai_bundle.training.data.labelled_image import (
    NORMAL_LABEL,
    OTHER_LABEL,
    LabelledImage,
    normalise_text,
)

_REASONS_BY_CLASS = {
    ValueClass.BLANK: "rows with a blank label",
    ValueClass.UNLISTED: "rows that are neither positive nor negative",
}


def join_label_sheet(directory: Path, config: LabelSheetConfig, finding_label: str) -> LabelledData:
    """Return the images under `directory` that a labelled row refers to, and to no other's."""
    if not directory.is_dir():
        raise DataError(f"With --labels, the data must be a directory; {directory} is a file.")
    if normalise_text(finding_label) in ("", NORMAL_LABEL, OTHER_LABEL):
        raise DataError(f"{finding_label!r} cannot be the label of a finding.")
    sheet = read_label_sheet(config)
    entries_by_id = defaultdict(list)
    for entry in sheet.entries:
        entries_by_id[entry.key].append(entry)
    files, result_count = group_files(directory)
    matches = match_exams(files, set(entries_by_id))

    images: list[LabelledImage] = []
    excluded: dict[str, list[object]] = defaultdict(list)
    for sheet_id, entries in entries_by_id.items():
        entry = _select_entry(entries, config)
        match = matches.get(sheet_id)
        if repeats := [other for other in entries if other is not entry]:
            excluded["rows that repeat an ID"] += repeats
        if not entry.is_labelled:
            excluded[_REASONS_BY_CLASS[entry.value_class]].append(entry)
        elif match is None:
            excluded["rows that match no images"].append(entry)
        elif ambiguity := _find_ambiguity(entries, match):
            excluded["rows with an ambiguous match"].append(f"{entry} [{ambiguity}]")
        else:
            label = finding_label if entry.value_class is ValueClass.POSITIVE else NORMAL_LABEL
            images += _build_images(
                entry, config, label, {each: files[each] for each in match.groups}
            )
    if unmatched := set(files).difference(*(match.groups for match in matches.values())):
        excluded["exams that match no row"] += _describe_exams(unmatched)

    report = sheet.describe_values()
    report += (format_listing(f"Left out, {reason}", items) for reason, items in excluded.items())
    if result_count:
        report.append(f"Ignored DICOM documents and results of Antrum: {result_count}.")
    if not images:
        summary = f"No labelled row of {config.path} matches images in {directory}."
        raise DataError("\n".join([summary, *report]))
    images = _unify_patient_ids(images) if config.patient_column else images
    report += _describe_images(images, config)
    exclusions = {reason: len(items) for reason, items in excluded.items()}
    if sheet.rows_without_id:
        exclusions["rows without an ID"] = len(sheet.rows_without_id)
    return LabelledData(images, report, exclusions)


def _select_entry(entries: Sequence[SheetEntry], config: LabelSheetConfig) -> SheetEntry:
    """Return the first labelled row of one ID. Raises DataError if another contradicts it."""
    first, *others = [entry for entry in entries if entry.is_labelled] or entries[:1]
    for other in others:
        if other.value_class is not first.value_class:
            column = config.label_column
        elif _read_patient(other, config) != _read_patient(first, config):
            column = config.patient_column or ""
        else:
            continue
        raise other.row.build_error(
            column,
            f"but {first.row[column]!r} for the same ID {first.identifier!r} in "
            f"{first.row.location} (cell {first.row.get_cell_name(column)}). Keep one row, or "
            "name a column of exam IDs with --id-column.",
        )
    return first


def _find_ambiguity(entries: Sequence[SheetEntry], match: ExamMatch) -> str:
    exams = {group.study_uid or group.directory for group in match.groups}
    if len(exams) > 1 and not all(entry.is_labelled for entry in entries):
        return "it has several exams, and one of its rows has no label"
    return match.ambiguity


def _read_patient(entry: SheetEntry, config: LabelSheetConfig) -> str:
    if config.patient_column is None:
        return ""
    if patient := entry.row.get_identifier(config.patient_column):
        return normalise_text(patient)
    raise entry.row.build_error(
        config.patient_column, "so one patient could be on both sides of a split. Fill it in."
    )


def _build_images(
    entry: SheetEntry, config: LabelSheetConfig, label: str, files: Mapping[FileGroup, list[Path]]
) -> Iterable[LabelledImage]:
    patient = _read_patient(entry, config)
    dicom_patient = max(group.real_patient_id for group in files)
    if patient in ("", strip_leading_zeros(dicom_patient)):
        patient = dicom_patient or entry.key
    attributes = entry.row.get_attributes(config.columns)
    for paths in files.values():
        for path in paths:
            image = LabelledImage.from_user_input(path, label, patient)
            yield replace(image, exam=entry.key, attributes=attributes)


def _unify_patient_ids(images: Sequence[LabelledImage]) -> list[LabelledImage]:
    """Return `images` with one spelling for a patient ID that has lost its zeros in some rows."""
    patients = sorted({image.patient for image in images}, key=len)
    longest = {strip_leading_zeros(patient): patient for patient in patients}
    return [replace(image, patient=longest[strip_leading_zeros(image.patient)]) for image in images]


def _describe_exams(groups: Collection[FileGroup]) -> list[str]:
    """Return one description for each study, and for each directory of other files."""
    descriptions: dict[object, str] = {}
    for group in sorted(groups):
        identifiers = {"accession": group.accession_number, "patient": group.patient_id}
        details = ", ".join(f"{name} {value}" for name, value in identifiers.items() if value)
        description = f"{group.directory} [{details}]" if details else str(group.directory)
        descriptions.setdefault(group.study_uid or group.directory, description)
    return list(descriptions.values())


def _describe_images(images: Sequence[LabelledImage], config: LabelSheetConfig) -> list[str]:
    row_count = len({image.exam for image in images})
    patients = {image.patient for image in images}
    lines = [f"Matched rows: {row_count}. Patients: {len(patients)}. Images: {len(images)}."]
    if not config.patient_column and any(image.patient == image.exam for image in images):
        lines.append(
            "Each ID counts as one patient. If a patient can have several, give --patient-column."
        )
    return lines
