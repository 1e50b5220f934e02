"""Nested cross-validation by patient: nothing that scores a frame was fitted on its patient."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np

from monai_bundle.core.constants import REGION_COUNT
from monai_bundle.core.progress import ProgressCallback, ignore_progress
from monai_bundle.inference.decisions import DecisionConfig
from monai_bundle.training.config import TrainingConfig
from monai_bundle.training.data.feature_dataset import FeatureDataset
from monai_bundle.training.estimators.calibration import Calibrator
from monai_bundle.training.estimators.model import fit_model

FOLD_COUNT = 5
REPEAT_COUNT = 3
_CANDIDATE_ASSIGNMENT_COUNT = 30


@dataclass(frozen=True)
class CrossValidationRepeat:
    """The held-out scores of every frame under one assignment of folds."""

    fold_assignment: np.ndarray
    """Each frame's fold, of shape (n_frames,)."""
    scores: np.ndarray
    """Log-odds of shape (n_frames, REGION_COUNT), with NaN for rejected frames."""
    decision_configs: dict[int, DecisionConfig]
    """By fold, each calibrated without that fold."""


def can_split_dataset(dataset: FeatureDataset) -> bool:
    """Return whether each class has usable frames in at least two patient groups."""
    is_labelled = dataset.is_usable & ~dataset.is_other
    class_masks = (is_labelled & dataset.is_positive, is_labelled & ~dataset.is_positive)
    return all(len(set(dataset.group_ids[mask])) >= 2 for mask in class_masks)


def assign_folds(dataset: FeatureDataset, rng: np.random.Generator) -> np.ndarray:
    """Return each frame's fold, of shape (n_frames,): the best balanced of several random draws.

    Patient groups are assigned round-robin in the order negative, mixed, positive. The groups with
    a given label are consecutive in that order, so no fold gets all of them.
    """
    is_labelled = dataset.is_usable & ~dataset.is_other
    group_count = dataset.group_ids.max() + 1
    positive_counts, negative_counts = (
        np.bincount(dataset.group_ids[is_labelled & class_mask], minlength=group_count)
        for class_mask in (dataset.is_positive, ~dataset.is_positive)
    )
    has_positive, has_negative = positive_counts > 0, negative_counts > 0
    strata = np.select([has_negative & ~has_positive, has_negative, has_positive], [0, 1, 2], 3)

    def draw_assignment() -> np.ndarray:
        assignment = np.empty(group_count, int)
        order = np.lexsort((rng.random(group_count), strata))
        assignment[order] = np.arange(group_count) % FOLD_COUNT
        return assignment

    def measure_imbalance(assignment: np.ndarray) -> float:
        fractions = (counts / counts.sum() for counts in (positive_counts, negative_counts))
        return float(sum(np.bincount(assignment, weights).std() for weights in fractions))

    candidates = (draw_assignment() for _ in range(_CANDIDATE_ASSIGNMENT_COUNT))
    return np.asarray(min(candidates, key=measure_imbalance)[dataset.group_ids])


def cross_validate(
    dataset: FeatureDataset,
    config: TrainingConfig,
    calibrator: Calibrator,
    progress: ProgressCallback = ignore_progress,
) -> list[CrossValidationRepeat]:
    """Return REPEAT_COUNT repeats of FOLD_COUNT-fold cross-validation."""
    rng = np.random.default_rng(config.seed)
    assignments = [assign_folds(dataset, rng) for _ in range(REPEAT_COUNT)]
    folds = np.unique(assignments[0]).tolist()
    # Fold k is calibrated on each other fold j, as scored by a model fitted on neither.
    # That one model serves both k and j, which halves the number of inner fits.
    fold_pairs = combinations(folds, 2) if calibrator.calibrates_images else ()
    held_out_sets = [*combinations(folds, 1), *fold_pairs]
    outer_scores = np.full((REPEAT_COUNT, len(dataset), REGION_COUNT), np.nan)
    inner_scores = np.full((REPEAT_COUNT, FOLD_COUNT, *outer_scores.shape[1:]), np.nan)
    jobs = [(repeat, held_out) for repeat in range(REPEAT_COUNT) for held_out in held_out_sets]
    for repeat, held_out in progress(jobs, "Cross-validating"):
        assignment = assignments[repeat]
        model = fit_model(dataset, np.flatnonzero(~np.isin(assignment, held_out)), config)
        for fold, outer_fold in zip(held_out, reversed(held_out), strict=True):
            target = (
                outer_scores[repeat] if fold == outer_fold else inner_scores[repeat, outer_fold]
            )
            target[assignment == fold] = model.compute_scores(np.flatnonzero(assignment == fold))

    def calibrate_fold(repeat: int, fold: int) -> DecisionConfig:
        is_inner = assignments[repeat] != fold
        return calibrator.fit(np.flatnonzero(is_inner), inner_scores[repeat, fold][None, is_inner])

    return [
        CrossValidationRepeat(
            assignment, outer_scores[repeat], {fold: calibrate_fold(repeat, fold) for fold in folds}
        )
        for repeat, assignment in enumerate(assignments)
    ]
