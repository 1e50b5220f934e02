"""Training a candidate on the reviewed studies."""

from collections.abc import Sequence
from dataclasses import replace

from monai_bundle.core.progress import ProgressCallback, ignore_progress
from monai_bundle.inference.manifest import Bundle, Finding
from monai_bundle.training import train as training
from monai_bundle.training.config import DEFAULT_EVALUATION_CONFIG, EvaluationConfig, TrainingConfig
from monai_bundle.training.data.labelled_image import (
    NORMAL_LABEL,
    OTHER_LABEL,
    LabelledImage,
    format_truncated_list,
)
from monai_bundle.training.evaluation.validation import Evaluation
from plugin import registry
from plugin.core.errors import ApplicationError
from plugin.core.events import Principal
from plugin.database.tables import StoredModel
from plugin.learning.training_set import MIN_PATIENTS_PER_LABEL, list_labelled_images
from plugin.review.patients import get_held_out_patients
from plugin.storage.installation import Installation


def train_candidate(
    installation: Installation,
    principal: Principal,
    config: TrainingConfig,
    other_images: Sequence[LabelledImage] = (),
    *,
    evaluate: bool = True,
    evaluation_config: EvaluationConfig = DEFAULT_EVALUATION_CONFIG,
    progress: ProgressCallback = ignore_progress,
) -> tuple[StoredModel, Evaluation]:
    """Train a model and store it without activating it. Return it with its evaluation.

    It is trained on the reviewed studies and on `other_images`, except for held-out patients.
    Its scope is the active model's, unless `config` gives another.
    """
    with installation.database.begin_read() as session:
        active_bundle = registry.get_active_bundle(installation, session)
        finding = registry.get_current_finding(installation, session)
        reviewed_images = list_labelled_images(installation, session, finding.label)
        held_out = get_held_out_patients(session)
    if active_bundle and config.default_scope is None:
        config = replace(config, default_scope=active_bundle.manifest.scope)
    if not reviewed_images:
        raise ApplicationError("No study has a label yet. Review some in the console first.")
    images = [image for image in (*reviewed_images, *other_images) if image.patient not in held_out]
    _validate_labels(images, finding)
    patient_count = len({image.patient for image in reviewed_images} - held_out)
    origin = f"{patient_count} reviewed patients"
    if other_images:
        origin += f", {len(other_images)} other images"
    with installation.lock_exclusively(
        "training", "Another candidate is being trained."
    ) as temporary_directory:
        output_directory = temporary_directory / "bundle"
        evaluation = training.train_bundle(
            images,
            output_directory,
            config,
            finding,
            evaluate=evaluate,
            evaluation_config=evaluation_config,
            demonstration=bool(active_bundle and active_bundle.manifest.demonstration),
            progress=progress,
        )
        model = registry.add_model(installation, Bundle.open(output_directory), origin, principal)
    return model, evaluation


def _validate_labels(images: list[LabelledImage], finding: Finding) -> None:
    """Raise ApplicationError on an unknown label, or on a class with fewer than two patients."""
    known_labels = {NORMAL_LABEL, OTHER_LABEL, finding.label}
    if unknown_labels := {image.label for image in images} - known_labels:
        raise ApplicationError(
            f"The reviews are of '{finding.label}', but the other data has: "
            f"{format_truncated_list(sorted(unknown_labels))}."
        )
    for label in (finding.label, NORMAL_LABEL):
        patient_count = len({image.patient for image in images if image.label == label})
        if patient_count < MIN_PATIENTS_PER_LABEL:
            raise ApplicationError(
                f"Training needs two patients labelled '{label}', and has {patient_count}, not "
                "counting those held out. Review more."
            )
