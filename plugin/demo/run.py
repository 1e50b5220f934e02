"""Train a demonstration model, and run studies through a service and an embedded PACS."""

import logging
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from PIL import Image
from pydicom import Dataset

from monai_bundle.core.errors import UnreadableImageError
from monai_bundle.core.progress import ProgressCallback
from monai_bundle.frames.loader import load_frame
from monai_bundle.frames.pixels import Pixels
from monai_bundle.inference.heat_maps import draw_regions
from monai_bundle.inference.loading import load_scorer
from monai_bundle.inference.manifest import Bundle, Finding
from monai_bundle.training.config import TrainingConfig
from monai_bundle.training.data.discovery import get_finding_label, read_labelled_images
from monai_bundle.training.data.labelled_image import NORMAL_LABEL, LabelledImage
from monai_bundle.training.train import train_bundle
from plugin.auth.users import add_user
from plugin.core.errors import ApplicationError
from plugin.core.events import SERVICE
from plugin.core.logging import configure_logging
from plugin.core.settings import Settings
from plugin.database import audit_chain
from plugin.database.tables import Role
from plugin.demo import labelling
from plugin.demo.drawing import draw_data_set
from plugin.demo.endoscope import build_gastroscopy
from plugin.demo.pacs import EmbeddedPacs
from plugin.service import Service
from plugin.storage.installation import Installation

ENVIRONMENT_NAME = "monai-label"
"""The subdirectory of MONAI Label's environment, which the next demonstration reuses."""

_MARKER_FILE_NAME = ".antrum-demo"
_MAX_FRAMES_PER_STUDY = 6
_MIXED_FRAMES_PER_LABEL = 3

MessageCallback = Callable[[str], None]


def run_demo(
    images_path: Path | None,
    config: TrainingConfig,
    directory: Path,
    print_message: MessageCallback,
    progress: ProgressCallback,
    wait_for_stop: Callable[[], object] | None = None,
    label_environment: Path | None = None,
) -> None:
    """Run the demonstration on `images_path`, or on synthetic frames, and save it in `directory`.

    With `wait_for_stop`, the console keeps running until that function returns. So does MONAI
    Label, if `label_environment` is the directory to install it in.
    """
    configure_logging(logging.WARNING)
    _reset_output_directory(directory, images_path)
    if images_path:
        training_images = test_images = read_labelled_images(images_path)
        print_message("This is a demonstration: the studies below are made of training images.")
    else:
        training_images = read_labelled_images(
            draw_data_set(directory / "drawn" / "training", patients=4, frames=3)
        )
        test_images = read_labelled_images(
            draw_data_set(directory / "drawn" / "new", patients=1, frames=5, first_seed=1000)
        )
        print_message("This is a demonstration on drawn frames. It shows the path, not accuracy.")
    finding = Finding.from_label(get_finding_label(training_images))
    train_bundle(
        training_images,
        directory / "bundle",
        config,
        finding,
        evaluate=False,
        demonstration=True,
        progress=progress,
    )
    bundle = Bundle.open(directory / "bundle")

    with EmbeddedPacs() as pacs:
        installation = Installation.open(_build_settings(directory, pacs))
        service = Service(installation, bundle)
        with service.run(), ExitStack() as stack:
            for study_number, label in enumerate((finding.label, NORMAL_LABEL), 1):
                study = build_gastroscopy(_iter_frames(test_images, label), f"DEMO-{study_number}")
                print_message(
                    f"\nThe PACS sends {len(study)} images labelled '{label}', and gets this "
                    "report back:\n"
                )
                pacs.send_images(study, service.dicom_port)
                for result in pacs.wait_for_results(study[0].StudyInstanceUID):
                    _save_result(result, directory, study_number, print_message)
            if wait_for_stop:
                user_images = test_images if images_path else None
                spare_images = _list_spare_images(user_images, finding, directory)
                _send_console_studies(service, pacs, test_images, spare_images, finding)
            if wait_for_stop and label_environment:
                _send_labelling_studies(service, pacs, spare_images)
                url = stack.enter_context(
                    labelling.run_label_server(
                        installation,
                        service.web_port,
                        label_environment,
                        directory / "monai-label.log",
                        print_message,
                    )
                )
                print_message(f"\nMONAI Label's review page is at {url}/, with the login below.")
            if wait_for_stop:
                _print_console_login(installation, service, print_message)
                wait_for_stop()
    with installation.database.begin_read() as session:
        verification = audit_chain.verify_chain(session)
    installation.database.close()
    print_message(f"\nAudit chain: {verification.length} events, {verification.error or 'whole'}.")
    _save_regions(
        bundle,
        [image for image in test_images if image.label == finding.label],
        directory / "regions.png",
    )
    print_message(
        f"Saved in {directory}: regions.png, each study's sheet and DICOM results, and the bundle."
    )


def _list_spare_images(
    user_images: list[LabelledImage] | None, finding: Finding, directory: Path
) -> list[list[LabelledImage]]:
    """Return the positive and the normal images that are in no study yet. By default, draw them.

    The service would hold a study that repeats another patient's frames.
    """
    if user_images:
        images, used_count = user_images, _MAX_FRAMES_PER_STUDY
    else:
        counts = labelling.PATIENTS_PER_LABEL + 1, labelling.FRAMES_PER_PATIENT
        spare_directory = draw_data_set(directory / "drawn" / "spare", *counts, first_seed=2000)
        images, used_count = read_labelled_images(spare_directory), 0
    return [
        [image for image in images if image.label == label][used_count:]
        for label in (finding.label, NORMAL_LABEL)
    ]


def _send_console_studies(
    service: Service,
    pacs: EmbeddedPacs,
    test_images: list[LabelledImage],
    spare_images: list[list[LabelledImage]],
    finding: Finding,
) -> None:
    """Send a mixed study and a dark study to review, and wait for their results."""
    dark_positive, dark_normal = (
        [frame // 5 for frame in _iter_frames(test_images, label)]
        for label in (finding.label, NORMAL_LABEL)
    )
    mixed = [
        frame
        for images, label in zip(spare_images, (finding.label, NORMAL_LABEL), strict=True)
        for frame in _iter_frames(images[:_MIXED_FRAMES_PER_LABEL], label)
    ]
    for study_number, frames in enumerate(([*mixed, dark_positive[0]], dark_normal), 3):
        study = build_gastroscopy(frames, f"DEMO-{study_number}")
        pacs.send_images(study, service.dicom_port)
        pacs.wait_for_results(study[0].StudyInstanceUID)


def _send_labelling_studies(
    service: Service, pacs: EmbeddedPacs, spare_images: list[list[LabelledImage]]
) -> None:
    """Send enough patients to train a candidate, and to compare it on held-out ones."""
    images = [image for images in spare_images for image in images[_MIXED_FRAMES_PER_LABEL:]]
    for study_number, study_images in enumerate(labelling.group_into_studies(images), 5):
        frames = _iter_frames(study_images, study_images[0].label)
        if study := build_gastroscopy(frames, f"DEMO-{study_number}"):
            pacs.send_images(study, service.dicom_port)


def _print_console_login(
    installation: Installation, service: Service, print_message: MessageCallback
) -> None:
    """Add an admin user, and print the console's address and that user's password."""
    password = secrets.token_urlsafe(12)
    add_user(installation.database, "demo", password, SERVICE, role=Role.ADMIN)
    print_message(
        f"\nThe console is at http://127.0.0.1:{service.web_port}/ until you press Ctrl-C."
    )
    print_message(f"Log in as demo, with the password {password}")


def _reset_output_directory(directory: Path, images_path: Path | None) -> None:
    """Create `directory`, or delete an earlier demonstration's output, and nothing else."""
    if images_path and images_path.resolve().is_relative_to(directory.resolve()):
        raise ApplicationError(
            f"{images_path} is inside {directory}, which the demonstration replaces. "
            "Choose another --out."
        )
    if (directory / _MARKER_FILE_NAME).exists():
        for path in directory.iterdir():
            if path.is_symlink() or not path.is_dir():
                path.unlink()
            elif path.name != ENVIRONMENT_NAME:
                shutil.rmtree(path)
    elif directory.exists() and any(directory.iterdir()):
        raise ApplicationError(f"{directory} holds other files. Choose another --out.")
    directory.mkdir(parents=True, exist_ok=True)
    if images_path:  # the results then contain patients' frames
        directory.chmod(0o700)
    (directory / _MARKER_FILE_NAME).touch()


def _build_settings(directory: Path, pacs: EmbeddedPacs) -> Settings:
    return Settings.model_validate(
        {
            "data_dir": directory / "data",
            "keep_free_megabytes": 0,
            "listener": {"port": 0, "allowed_callers": [pacs.ae_title], "quiet_seconds": 2},
            "destinations": [{"ae_title": pacs.ae_title, "host": "127.0.0.1", "port": pacs.port}],
            "scoring": {"workers": 1},
            "web": {"port": 0},
        }
    )


def _iter_frames(images: list[LabelledImage], label: str) -> Iterator[Pixels]:
    for image in [image for image in images if image.label == label][:_MAX_FRAMES_PER_STUDY]:
        with suppress(UnreadableImageError):
            yield load_frame(image.path)


def _save_result(
    result: Dataset, directory: Path, study_number: int, print_message: MessageCallback
) -> None:
    series_name = result.SeriesDescription.split(",")[0].lower()
    result.save_as(directory / f"study-{study_number}-{series_name}.dcm", enforce_file_format=True)
    if "PixelData" in result:
        Image.fromarray(result.pixel_array).save(
            directory / f"study-{study_number}-{series_name}.png"
        )
    elif series_name == "report":
        for section in (item for item in result.ContentSequence if item.ValueType == "CONTAINER"):
            print_message(f"  {section.ConceptNameCodeSequence[0].CodeMeaning}")
            for item in section.ContentSequence:
                if item.ValueType == "TEXT":
                    name = item.ConceptNameCodeSequence[0].CodeMeaning
                    print_message(
                        f"    {name + ': ' if 'Algorithm' in name else ''}{item.TextValue}"
                    )


def _save_regions(bundle: Bundle, images: list[LabelledImage], path: Path) -> None:
    scorer = load_scorer(bundle)
    for image in images:
        for result in scorer.score_file(image.path):
            if result.regions:
                Image.fromarray(
                    draw_regions(load_frame(image.path, result.frame), result.regions)
                ).save(path)
                return
