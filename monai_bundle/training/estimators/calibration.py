"""Fitting probabilities and thresholds to the scores of held-out patients."""

import numpy as np
from sklearn.linear_model import LogisticRegression

from monai_bundle.core.constants import REGION_COUNT
from monai_bundle.inference.decisions import (
    CalibratedThresholds,
    DecisionConfig,
    compute_image_score,
)
from monai_bundle.training.config import OperatingTarget
from monai_bundle.training.data.feature_dataset import FeatureDataset
from monai_bundle.training.estimators.exams import ExamGrouping
from monai_bundle.training.estimators.operating_point import choose_threshold

MIN_PATIENTS_TO_CALIBRATE = 12

_MAX_ERROR_RATE = 0.1
_MAX_NEGATIVE_THRESHOLD = 0.4
_MIN_POSITIVE_THRESHOLD = 0.6
_MIN_SLOPE = 0.01  # a model without skill becomes indeterminate, rather than inverted


class Calibrator:
    """Fits decision configs.

    The levels to calibrate are chosen once for `dataset`, so that each fold matches the bundle.
    `target` sets the threshold for studies, if they are calibrated.
    """

    def __init__(
        self,
        dataset: FeatureDataset,
        *,
        is_atrophy: bool = False,
        target: OperatingTarget | None = None,
    ) -> None:
        self.target = target
        self._dataset = dataset
        # A model that assesses only some views rejects most frames of an examination.
        has_other_views = (dataset.is_other & dataset.in_scope).any()
        config = DecisionConfig(min_assessed_fraction=0.1) if has_other_views else DecisionConfig()
        self.default_config = config.apply_scope(dataset.scope, is_atrophy=is_atrophy)
        is_labelled = dataset.is_usable & ~dataset.is_other
        self.calibrates_images = _has_enough_patients(
            dataset.group_ids[is_labelled], dataset.is_positive[is_labelled]
        )
        studies = ExamGrouping(dataset, np.arange(len(dataset)))
        scores = studies.compute_scores(self.default_config, np.where(is_labelled, 0.5, np.nan))
        is_assessable = ~np.isnan(scores)
        self.calibrates_studies = self.calibrates_images and _has_enough_patients(
            studies.group_ids[is_assessable], studies.is_positive[is_assessable]
        )

    def fit(self, indices: np.ndarray, scores: np.ndarray) -> DecisionConfig:
        """Return the config for log-odds of shape (n_repeats, n_indices, REGION_COUNT)."""
        if not self.calibrates_images:
            return self.default_config
        is_labelled = ~self._dataset.is_other[indices]
        repeat_count, labelled_scores = len(scores), scores[:, is_labelled]
        labels = np.tile(self._dataset.is_positive[indices][is_labelled], repeat_count)
        config = self.default_config.model_copy(
            update={
                "region": fit_thresholds(labelled_scores.ravel(), labels.repeat(REGION_COUNT)),
                "image": fit_thresholds(compute_image_score(labelled_scores).ravel(), labels),
            }
        )
        if not self.calibrates_studies:
            return config
        studies = ExamGrouping(self._dataset, indices)
        study_scores = [
            studies.compute_scores(config, config.compute_image_probability(repeat_scores))
            for repeat_scores in scores
        ]
        pooled_scores = np.concatenate(study_scores)
        is_positive = np.tile(studies.is_positive, repeat_count)
        study_thresholds = fit_thresholds(pooled_scores, is_positive)
        if self.target:
            probabilities = study_thresholds.compute_probability(pooled_scores)
            if (threshold := choose_threshold(probabilities, is_positive, self.target)) is not None:
                study_thresholds = study_thresholds.apply_operating_point(threshold)
        return config.model_copy(update={"study": study_thresholds})


def fit_thresholds(scores: np.ndarray, is_positive: np.ndarray) -> CalibratedThresholds:
    """Return Platt scaling, and the closest thresholds that misclassify at most 10% of a class.

    Both arrays have shape (n_samples,), and NaN scores are ignored. With only one class, this
    returns the uncalibrated defaults.
    """
    is_assessed = ~np.isnan(scores)
    scores, is_positive = scores[is_assessed], is_positive[is_assessed]
    if is_positive.all() or not is_positive.any():
        return CalibratedThresholds()
    std = scores.std() + 1e-9
    regression = LogisticRegression(alpha=0.1).fit(scores[:, None] / std, is_positive)
    slope, offset = regression.coef_[0, 0] / std, regression.intercept_[0]
    if slope < _MIN_SLOPE:
        slope, offset = _MIN_SLOPE, np.log(is_positive.sum() / (~is_positive).sum())
    probabilities = CalibratedThresholds(slope=slope, offset=offset).compute_probability(scores)
    negative_below = np.quantile(probabilities[is_positive], _MAX_ERROR_RATE)
    positive_above = np.quantile(probabilities[~is_positive], 1 - _MAX_ERROR_RATE)
    return CalibratedThresholds(
        calibrated=True,
        slope=slope,
        offset=offset,
        negative_below=min(negative_below, _MAX_NEGATIVE_THRESHOLD),
        positive_above=max(positive_above, _MIN_POSITIVE_THRESHOLD),
    )


def _has_enough_patients(group_ids: np.ndarray, is_positive: np.ndarray) -> bool:
    group_counts = len(set(group_ids[is_positive])), len(set(group_ids[~is_positive]))
    return min(group_counts) >= MIN_PATIENTS_TO_CALIBRATE
