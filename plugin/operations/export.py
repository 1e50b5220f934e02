"""Exporting the reviewed cases as a pseudonymised data set that `antrum train` reads."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import batched
from pathlib import Path

from PIL import Image

from monai_bundle.core.csv_files import save_csv
from monai_bundle.core.errors import UnreadableImageError
from monai_bundle.core.private_files import create_private_file
from monai_bundle.core.progress import ProgressCallback, ignore_progress
from monai_bundle.core.threads import map_in_threads
from monai_bundle.frames.image_operations import limit_image_size
from monai_bundle.frames.preprocessing import RejectedFrame
from monai_bundle.inference.manifest import compute_file_digest
from monai_bundle.redaction.contact_sheet import TILE_SIZE, ContactSheetWriter
from monai_bundle.redaction.frames import RedactedFrame, redact_frames
from monai_bundle.training.data.labelled_image import LabelledImage
from monai_bundle.training.packaging.writer import create_directory_atomically
from plugin import registry
from plugin.core.errors import ApplicationError
from plugin.core.events import EventType, Principal
from plugin.database.audit_chain import record_event
from plugin.database.tables import Study
from plugin.learning.training_set import list_labelled_images
from plugin.review.patients import enrol_patient, get_held_out_patients
from plugin.storage.installation import Installation

LABELS_NAME = "labels.csv"
_COLUMNS = ("path", "label", "patient", "exam", "site", "device", "source_hash")


@dataclass
class ExportResult:
    """What an export wrote, and what it left out."""

    frame_count: int = 0
    masked_count: int = 0
    """The number of frames in whose field of view text was found."""
    patient_count: int = 0
    page_count: int = 0
    omissions: Counter[str] = field(default_factory=Counter)
    """The number of labelled frames that were left out, by reason."""


@dataclass(frozen=True)
class _SourceFile:
    """A spool file, with the label of each of its frames. The key None stands for all frames."""

    stem: str
    """The exported path without the frame number, which has no date, UID or order of arrival."""
    exam: str
    labels: dict[int | None, LabelledImage]


def export_data_set(
    installation: Installation,
    directory: Path,
    principal: Principal,
    *,
    held_out: bool | None = None,
    progress: ProgressCallback = ignore_progress,
) -> ExportResult:
    """Write the labelled frames, their label file and contact sheets to the new `directory`.

    `held_out` selects only the patients who are held out of training, or only the others.
    """
    images = _list_images(installation)
    with installation.database.begin_read() as session:
        held_out_keys = get_held_out_patients(session)
    images = [image for image in images if held_out in (None, image.patient in held_out_keys)]
    if not images:
        raise ApplicationError("There is no labelled frame to export. Review some studies first.")
    with create_directory_atomically(directory) as staging_directory:
        staging_directory.mkdir(0o700)
        # Before any frame is written, so that an interrupted export is on record too.
        _record_export(installation, principal, directory, images)
        result = _write_frames(staging_directory, list(_group_by_file(images)), progress)
        if not result.frame_count:
            reasons = "; ".join(f"{name} ({count})" for name, count in result.omissions.items())
            raise ApplicationError(f"No labelled frame can be exported: {reasons}.")
    return result


def _list_images(installation: Installation) -> list[LabelledImage]:
    """Return the training set, in which every patient has a pseudonym."""
    with installation.database.begin_read() as session:
        finding = registry.get_current_finding(installation, session).label
        images = list_labelled_images(installation, session, finding)
    # A patient without an ID is known by name, which may have been corrected since the review.
    if study_ids := {int(image.exam) for image in images if not image.pseudonym}:
        with installation.database.begin_write() as session:
            for study_id in sorted(study_ids):
                enrol_patient(session, session.get_one(Study, study_id))
        return _list_images(installation)
    return images


def _record_export(
    installation: Installation,
    principal: Principal,
    directory: Path,
    images: Iterable[LabelledImage],
) -> None:
    """Record one event in the trail of each study."""
    for batch in batched(sorted({int(image.exam) for image in images}), 200, strict=False):
        with installation.database.begin_write() as session:
            for study_id in batch:
                record_event(
                    session,
                    EventType.DATA_SET_EXPORTED,
                    session.get_one(Study, study_id),
                    principal=principal,
                    directory=str(directory.absolute()),
                )


def _group_by_file(images: Sequence[LabelledImage]) -> Iterator[_SourceFile]:
    """Yield the files by pseudonym. Each patient's exams and their files are numbered from 1."""
    tree: dict[str, dict[str, dict[Path, dict[int | None, LabelledImage]]]] = defaultdict(dict)
    for image in images:
        files = tree[image.pseudonym].setdefault(image.exam, {})
        files.setdefault(image.path, {})[image.frame] = image
    for pseudonym, exams in sorted(tree.items()):
        for exam_number, files in enumerate(exams.values(), 1):
            exam = f"exam-{exam_number}"
            for file_number, labels in enumerate(files.values(), 1):
                yield _SourceFile(f"{pseudonym}/{exam}/{file_number:04}", exam, labels)


def _write_frames(
    directory: Path, files: Sequence[_SourceFile], progress: ProgressCallback
) -> ExportResult:
    result, contact_sheets = ExportResult(), ContactSheetWriter(directory)
    rows, device_numbers, pseudonyms = [], dict[object, int](), set()
    outputs = map_in_threads(lambda file: list(_export_file(directory, file)), files)
    for file, frames in zip(progress(files, "Exporting"), outputs, strict=True):
        for frame in frames:
            if isinstance(frame, str):
                result.omissions[frame] += 1
                continue
            image = file.labels.get(frame.number) or file.labels[None]
            path = _get_frame_path(file, frame)
            # Cropping hides the frame's size, and that may be a confounder.
            device = device_numbers.setdefault(
                (frame.device, frame.source_size), len(device_numbers) + 1
            )
            rows.append(
                (
                    path,
                    image.label,
                    image.pseudonym,
                    file.exam,
                    image.site,
                    f"device-{device}",
                    frame.source_hash,
                )
            )
            contact_sheets.add_frame(frame.pixels, path)
            pseudonyms.add(image.pseudonym)
            result.masked_count += frame.has_text
    contact_sheets.flush()
    save_csv(directory / LABELS_NAME, _COLUMNS, rows)
    result.frame_count, result.patient_count = len(rows), len(pseudonyms)
    result.page_count = contact_sheets.page_count
    return result


def _export_file(directory: Path, file: _SourceFile) -> Iterator[RedactedFrame | str]:
    """Write the file's frames. Yield each one reduced to a thumbnail, or why it was left out."""
    source = next(iter(file.labels.values()))
    if not source.path.is_file() or compute_file_digest(source.path) != source.sha256:
        yield from ["its file is missing or damaged"] * len(file.labels)
        return
    try:
        for frame in redact_frames(source.path, [number for number in file.labels if number]):
            if isinstance(frame, RejectedFrame):
                yield str(frame.reason)
                continue
            with create_private_file(directory / _get_frame_path(file, frame)) as output:
                Image.fromarray(frame.pixels).save(output, "PNG", compress_level=1)
            yield replace(frame, pixels=limit_image_size(frame.pixels, TILE_SIZE))
    except UnreadableImageError:
        yield "it could not be read"


def _get_frame_path(file: _SourceFile, frame: RedactedFrame) -> str:
    return f"{file.stem}{f'-{frame.number:06}' if frame.number > 1 else ''}.png"
