"""Converting one repeat's scores to predictions for regions, images and exams."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from monai_bundle.core.anatomy import Site
from monai_bundle.core.constants import REGION_COUNT
from monai_bundle.core.results import Outcome, SiteResult, StudyResult
from monai_bundle.inference.decisions import compute_image_score
from monai_bundle.training.data.feature_dataset import FeatureDataset
from monai_bundle.training.estimators.exams import ExamGrouping
from monai_bundle.training.evaluation.cross_validation import CrossValidationRepeat
from monai_bundle.training.evaluation.metrics import Predictions


class LevelPredictions(NamedTuple):
    """The predictions of one repeat at each level."""

    region: Predictions
    image: Predictions
    patient: Predictions
    """One case for each of `exams`."""
    sites: dict[Site, Predictions]
    """Each exam's result for one site, against the exam's label."""
    exams: ExamGrouping
    image_indices: np.ndarray
    """The index in the dataset of each case of `image`."""
    fold_assignment: np.ndarray
    """The fold of each frame in the dataset."""


def predict_levels(dataset: FeatureDataset, repeat: CrossValidationRepeat) -> LevelPredictions:
    """Return the predictions under each fold's decision config.

    Frames labelled `other` count towards their studies. Neither they nor frames that are out of
    scope are region or image cases.
    """
    region_probabilities = np.empty(repeat.scores.shape)
    is_region_indeterminate = np.empty(repeat.scores.shape, bool)
    image_probabilities = np.empty(len(dataset))
    is_image_indeterminate = np.empty(len(dataset), bool)
    for fold, config in repeat.decision_configs.items():
        mask = repeat.fold_assignment == fold
        region_probabilities[mask] = config.region.compute_probability(repeat.scores[mask])
        is_region_indeterminate[mask] = config.region.is_indeterminate(region_probabilities[mask])
        image_probabilities[mask] = config.compute_image_probability(repeat.scores[mask])
        is_image_indeterminate[mask] = config.image.is_indeterminate(image_probabilities[mask])

    is_case = ~dataset.is_other & dataset.in_scope
    exams = ExamGrouping(dataset, np.arange(len(dataset)))
    patient, sites = _predict_exams(exams, repeat, image_probabilities)
    group_ids, scores = dataset.group_ids[is_case], repeat.scores[is_case]
    return LevelPredictions(
        region=Predictions(
            dataset.region_labels[is_case].ravel(),
            region_probabilities[is_case].ravel(),
            is_region_indeterminate[is_case].ravel(),
            group_ids.repeat(REGION_COUNT),
            scores.ravel(),
        ),
        image=Predictions(
            dataset.is_positive[is_case],
            image_probabilities[is_case],
            is_image_indeterminate[is_case],
            group_ids,
            compute_image_score(scores),
        ),
        patient=patient,
        sites=sites,
        exams=exams,
        image_indices=np.flatnonzero(is_case),
        fold_assignment=repeat.fold_assignment,
    )


def _predict_exams(
    exams: ExamGrouping, repeat: CrossValidationRepeat, image_probabilities: np.ndarray
) -> tuple[Predictions, dict[Site, Predictions]]:
    folds = repeat.fold_assignment[exams.first_indices]
    thresholds = [repeat.decision_configs[fold].study.binary_threshold for fold in folds]
    study_results = [
        repeat.decision_configs[fold].classify_study(frames)
        for fold, frames in zip(folds, exams.split_frames(image_probabilities), strict=True)
    ]

    def to_predictions(results: Sequence[StudyResult | SiteResult]) -> Predictions:
        return Predictions(
            exams.is_positive,
            np.array([result.probability for result in results], float),
            np.array([result.outcome is Outcome.INDETERMINATE for result in results], bool),
            exams.group_ids,
            thresholds=np.array(thresholds),
        )

    return to_predictions(study_results), {
        site: to_predictions([result.sites[site] for result in study_results])
        for site in repeat.decision_configs[0].result_sites
    }
