"""Scoring labelled images with a trained bundle."""

from collections.abc import Sized

import numpy as np

from monai_bundle.core.errors import DataError
from monai_bundle.core.progress import ProgressCallback
from monai_bundle.inference.loading import load_components
from monai_bundle.inference.manifest import (
    TRAINING_FRAMES_PATH,
    Bundle,
    Manifest,
)
from monai_bundle.training.data.feature_dataset import FeatureDataset
from monai_bundle.training.data.labelled_image import (
    NORMAL_LABEL,
    OTHER_LABEL,
    LabelledImage,
    format_truncated_list,
)
from monai_bundle.training.data.provenance import find_known_frames
from monai_bundle.training.dataset_builder import format_out_of_scope
from monai_bundle.training.estimators.model import FittedModel
from monai_bundle.training.evaluation.cross_validation import (
    CrossValidationRepeat,
)


def check_labels(images: list[LabelledImage], manifest: Manifest) -> None:
    """Raise DataError if `images` have a label that the bundle does not know."""
    known_labels = {NORMAL_LABEL, OTHER_LABEL, manifest.finding.label}
    if unknown_labels := sorted({image.label for image in images} - known_labels):
        raise DataError(
            f"This bundle finds '{manifest.finding.label}', but the data has: "
            f"{format_truncated_list(unknown_labels)}."
        )


def score_with_bundle(
    images: list[LabelledImage], bundle: Bundle, progress: ProgressCallback
) -> tuple[FeatureDataset, CrossValidationRepeat, dict[str, str]]:
    """Return the frames, their scores as one fold, and those that `bundle` was trained on."""
    manifest = bundle.manifest
    network, frame_classifier, frame_encoder, distribution_filter = load_components(
        bundle, "torch_network", "frame_classifier", "frame_encoder", "distribution_filter"
    )
    network.requires_grad_(False)
    dataset = FeatureDataset(
        images,
        network.features,
        manifest.scope,
        frame_classifier=frame_classifier,
        frame_encoder=frame_encoder,
        progress=progress,
    )
    if not dataset.in_scope.any():
        raise DataError(
            f"This bundle assesses {manifest.scope.format_description()}, and no frame shows "
            f"that: {format_out_of_scope(dataset)}."
        )
    indices = np.arange(len(dataset))
    scores = FittedModel(dataset, network.head, distribution_filter).compute_scores(indices)
    training_keys = (bundle.root / TRAINING_FRAMES_PATH).read_text().split()
    repeat = CrossValidationRepeat(np.zeros_like(indices), scores, {0: manifest.decision_config})
    return dataset, repeat, find_known_frames(dataset.records, training_keys)


def list_overlap_warnings(known_frames: Sized) -> list[str]:
    """Return a warning if there are any. It names no frame, because cards and reports quote it."""
    warning = (
        f"the bundle was trained on {len(known_frames)} of these frames or on their patients, "
        "so the metrics are optimistic"
    )
    return [warning] if known_frames else []
