"""Comparing a model with the active one on the held-out patients."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from pydantic import BaseModel

from monai_bundle.core.progress import ProgressCallback
from monai_bundle.inference.manifest import Bundle
from monai_bundle.training.data.labelled_image import (
    NORMAL_LABEL,
    OTHER_LABEL,
    LabelledImage,
    format_truncated_list,
)
from plugin import registry
from plugin.core.errors import ApplicationError
from plugin.learning.training_set import list_labelled_images
from plugin.reports.wording import format_count
from plugin.review.patients import HOLD_OUT_INTERVAL, get_held_out_patients
from plugin.storage.installation import Installation

if TYPE_CHECKING:
    from monai_bundle.training.evaluation.validation import Evaluation


class ModelComparison(BaseModel):
    """A candidate's metrics on the held-out patients. The field names are those of the API."""

    summary: str
    """The size of the held-out set, or why there is no comparison."""
    columns: list[str] = []
    """The candidate, then the active model if that is another."""
    models: list[str] = []
    """The hash of the model in each of `columns`."""
    rows: list[list[str]] = []
    """A metric's title, then a cell for each of `columns`."""
    warnings: list[str] = []


def compare_with_active_model(
    installation: Installation, candidate: Bundle, progress: ProgressCallback
) -> ModelComparison:
    """Return the metrics of `candidate`, and of the active model if that is another."""
    # These import torch, which the listener's process must not.
    from monai_bundle.training.evaluation.tables import format_comparison_table
    from monai_bundle.training.train import evaluate_bundle

    with installation.database.begin_read() as session:
        active_bundle = registry.get_active_bundle(installation, session)
    bundles = {"Candidate": candidate}
    if active_bundle and active_bundle.hash != candidate.hash:
        bundles["Active model"] = active_bundle
    images = _list_held_out_images(installation, bundles.values())
    evaluations = [
        evaluate_bundle(images, bundle, _rename_stage(progress, f"Testing the {title.lower()}"))
        for title, bundle in bundles.items()
    ]
    return ModelComparison(
        summary=_format_held_out_summary(images, evaluations[0]),
        columns=list(bundles),
        models=[bundle.hash for bundle in bundles.values()],
        rows=format_comparison_table(evaluations),
        warnings=[
            f"{title}: {failure}"
            for title, evaluation in zip(bundles, evaluations, strict=True)
            for failure in evaluation.validation_failures
        ],
    )


def _list_held_out_images(
    installation: Installation, bundles: Iterable[Bundle]
) -> list[LabelledImage]:
    """Return the held-out images. Raise ApplicationError if `bundles` cannot be tested on them."""
    findings = {bundle.manifest.finding.label for bundle in bundles}
    if len(findings) > 1:
        raise ApplicationError(
            f"These models look for different findings: {format_truncated_list(sorted(findings))}."
        )
    with installation.database.begin_read() as session:
        held_out = get_held_out_patients(session)
        images = [
            image
            for image in list_labelled_images(installation, session, *findings)
            if image.patient in held_out
        ]
    if all(image.label == OTHER_LABEL for image in images):
        raise ApplicationError(
            f"No held-out patient has a label yet. One in {HOLD_OUT_INTERVAL} reviewed patients is "
            "held out, so review more."
        )
    return images


def _rename_stage(progress: ProgressCallback, stage: str) -> ProgressCallback:
    def track_progress[T](items: Sequence[T], description: str, /) -> Iterable[T]:
        return progress(items, stage)

    return track_progress


def _format_held_out_summary(images: list[LabelledImage], evaluation: Evaluation) -> str:
    from monai_bundle.training.evaluation.tables import INTERVAL_NOTE

    labelled = [image for image in images if image.label != OTHER_LABEL]
    patient_count = len({image.patient for image in labelled})
    positive_count = len({image.patient for image in labelled if image.label != NORMAL_LABEL})
    return (
        f"Held out: {format_count(patient_count, 'patient')} ({positive_count} positive) with "
        f"{format_count(evaluation.image.cases, 'image')} in "
        f"{format_count(evaluation.patient.cases, 'exam')}. {INTERVAL_NOTE}"
    )
