"""Classification metrics, with confidence intervals whose unit is the patient."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, Self

import numpy as np
from pydantic import BaseModel

from monai_bundle.core.results import Outcome
from monai_bundle.training.evaluation.intervals import (
    MIN_PATIENTS_FOR_INTERVAL,
    Interval,
    compute_auc_score_interval,
    compute_minimal_interval,
    compute_wilson_interval,
    merge_intervals,
)

RESAMPLE_COUNT = 500
CALIBRATION_BIN_COUNT = 5

_OUTCOME_ORDER = Outcome.POSITIVE, Outcome.INDETERMINATE, Outcome.NEGATIVE, Outcome.NOT_ASSESSABLE
_NON_PROPORTIONS = {"auc", "balanced_accuracy", "f1", "brier", "calibration_error"}
_TWO_CLASS_METRICS = {"auc", "balanced_accuracy", "f1", "precision", "npv"}


@dataclass(frozen=True)
class Predictions:
    """Labels and predictions for regions, images or exams. All have shape (n_cases,)."""

    is_positive: np.ndarray
    probabilities: np.ndarray
    """NaN for a case that was not assessed."""
    is_indeterminate: np.ndarray
    group_ids: np.ndarray
    scores: np.ndarray | None = None
    """Log-odds before calibration."""
    thresholds: np.ndarray | float = 0.5
    """Each case's `CalibratedThresholds.binary_threshold`."""

    @property
    def is_assessed(self) -> np.ndarray:
        return np.asarray(~np.isnan(self.probabilities))

    @property
    def is_predicted_positive(self) -> np.ndarray:
        """The binary decision, which indeterminate cases have too."""
        return self.probabilities > self.thresholds

    @property
    def outcomes(self) -> np.ndarray:
        """The value of each case's Outcome."""
        return np.select(
            [~self.is_assessed, self.is_indeterminate, self.is_predicted_positive],
            [Outcome.NOT_ASSESSABLE.value, Outcome.INDETERMINATE.value, Outcome.POSITIVE.value],
            Outcome.NEGATIVE.value,
        )

    @property
    def ranking_scores(self) -> np.ndarray:
        """The values that the AUC is computed from: `scores` if given, or else `probabilities`.

        A bundle's single calibration preserves the order of scores. The folds' separate
        calibrations would reorder cases across folds.
        """
        return self.probabilities if self.scores is None else self.scores

    def select_cases(self, selection: np.ndarray | list[int]) -> Self:
        """Return the cases that a mask or a list of indices selects."""
        columns = vars(self).items()
        return replace(self, **{name: each[selection] for name, each in columns if np.ndim(each)})

    def count_outcomes(self) -> dict[Outcome, tuple[int, int]]:
        """Return the numbers of positive and of negative cases with each outcome."""
        outcomes = self.outcomes
        positives, negatives = outcomes[self.is_positive], outcomes[~self.is_positive]
        return {
            outcome: (int((positives == outcome).sum()), int((negatives == outcome).sum()))
            for outcome in _OUTCOME_ORDER
        }

    def count_patients(self, mask: np.ndarray) -> int:
        """Return the number of independent patients among the cases in `mask`."""
        return len(np.unique(self.group_ids[mask]))


class ClassificationMetrics(BaseModel):
    """Metrics over the assessed cases, or None where undefined. The names are JSON keys.

    Those from `accuracy` to `f1` use `Predictions.is_predicted_positive`.
    """

    cases: int = 0
    positive_cases: int = 0
    assessed_patients: int = 0
    auc: float | None = None
    accuracy: float | None = None
    balanced_accuracy: float | None = None
    sensitivity: float | None = None
    specificity: float | None = None
    precision: float | None = None
    """The positive predictive value."""
    npv: float | None = None
    f1: float | None = None
    brier: float | None = None
    calibration_error: float | None = None
    assessed: float | None = None
    """A fraction of all cases."""
    indeterminate: float | None = None
    """A fraction of the assessed cases."""
    accuracy_when_decided: float | None = None
    intervals: dict[str, tuple[float, float] | None] = {}
    """The 95% confidence interval of each metric, by name. None with too few patients."""

    def to_table(self) -> list[dict[str, Any]]:
        """Return one row for each metric, with its interval and the numbers of cases."""
        return [
            {
                "metric": name,
                "value": getattr(self, name),
                "low": interval and interval[0],
                "high": interval and interval[1],
                "cases": self.cases,
                "positive_cases": self.positive_cases,
            }
            for name, interval in self.intervals.items()
        ]


def compute_metrics(repeats: Sequence[Predictions], seed: int = 0) -> ClassificationMetrics:
    """Return the mean metrics of `repeats`, which have the same cases and share each resample."""
    first = repeats[0]
    if not len(first.group_ids):
        return ClassificationMetrics()
    groups = np.unique(first.group_ids)
    resamples = np.random.default_rng(seed).multinomial(
        len(groups), np.full(len(groups), 1 / len(groups)), RESAMPLE_COUNT
    )
    weights = np.vstack([np.ones(len(groups)), resamples])  # row 0 gives the point estimate
    values: dict[str, float | None] = {}
    intervals: dict[str, Interval | None] = {}
    denominators = [_get_denominators(repeat) for repeat in repeats]
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # 0 / 0 is undefined
        metrics_by_repeat = [
            _compute_weighted_metrics(repeat, np.searchsorted(groups, repeat.group_ids), weights)
            for repeat in repeats
        ]
        patient_counts = {
            name: fmean(first.count_patients(masks[name]) for masks in denominators)
            for name in denominators[0]
        }
        is_clustered = len(groups) < len(first.group_ids)
        for name in metrics_by_repeat[0]:
            means = np.nanmean([metrics[name] for metrics in metrics_by_repeat], axis=0)
            values[name] = intervals[name] = None
            if not np.isnan(means[0]):
                values[name] = round(means[0], 4)
                interval = _compute_interval(name, means, patient_counts, is_clustered=is_clustered)
                intervals[name] = interval and (round(interval[0], 4), round(interval[1], 4))
    counts = {
        "cases": len(first.is_positive),
        "positive_cases": int(first.is_positive.sum()),
        "assessed_patients": round(patient_counts["accuracy"]),
    }
    return ClassificationMetrics.model_validate({**counts, **values, "intervals": intervals})


def assign_calibration_bins(probabilities: np.ndarray) -> np.ndarray:
    """Return the index of each probability's bin, of CALIBRATION_BIN_COUNT of equal width."""
    bins = np.minimum(probabilities * CALIBRATION_BIN_COUNT, CALIBRATION_BIN_COUNT - 1)
    return np.asarray(bins, int)


def _compute_interval(
    name: str, samples: np.ndarray, patient_counts: dict[str, float], *, is_clustered: bool
) -> Interval | None:
    """Return the interval of the metric `name`, given its value followed by its resamples."""
    value = float(samples[0])
    class_counts = patient_counts["sensitivity"], patient_counts["specificity"]
    count = patient_counts.get(name, patient_counts["accuracy"])
    smallest_count = min(count, *class_counts) if name in _TWO_CLASS_METRICS else count
    if smallest_count < MIN_PATIENTS_FOR_INTERVAL:
        return None
    if name not in _NON_PROPORTIONS and not is_clustered:
        return compute_wilson_interval(value, count)
    low, high = np.nanpercentile(samples[1:], [2.5, 97.5]).tolist()
    if name != "auc":
        minimal = compute_minimal_interval(value, compute_wilson_interval(1, count)[0])
    elif is_clustered:
        minimal = compute_minimal_interval(value, compute_auc_score_interval(1, *class_counts)[0])
    else:
        minimal = compute_auc_score_interval(value, *class_counts)
    return merge_intervals((low, high), minimal)


def _get_denominators(predictions: Predictions) -> dict[str, np.ndarray]:
    """Return the mask of the cases that each proportion is a fraction of."""
    is_assessed, predicted = predictions.is_assessed, predictions.is_predicted_positive
    return {
        "accuracy": is_assessed,
        "sensitivity": is_assessed & predictions.is_positive,
        "specificity": is_assessed & ~predictions.is_positive,
        "precision": predicted,
        "npv": is_assessed & ~predicted,
        "assessed": np.ones_like(is_assessed),
        "indeterminate": is_assessed,
        "accuracy_when_decided": is_assessed & ~predictions.is_indeterminate,
    }


def _compute_weighted_metrics(
    predictions: Predictions, group_indices: np.ndarray, weights: np.ndarray
) -> dict[str, np.ndarray]:
    """Return each metric, of shape (n_resamples,), for `weights` of (n_resamples, n_groups)."""

    def sum_weighted(values: np.ndarray) -> np.ndarray:
        return np.asarray(weights @ np.bincount(group_indices, values, minlength=weights.shape[1]))

    labels, is_assessed = predictions.is_positive, predictions.is_assessed
    predicted = predictions.is_predicted_positive
    is_correct = predicted == labels
    numerators = {"assessed": is_assessed, "indeterminate": predictions.is_indeterminate}
    proportions = {
        name: sum_weighted(mask & numerators.get(name, is_correct)) / sum_weighted(mask)
        for name, mask in _get_denominators(predictions).items()
    }
    probabilities = np.nan_to_num(predictions.probabilities)
    errors = np.where(is_assessed, probabilities - labels, 0)
    bins = assign_calibration_bins(probabilities)
    bin_errors = (sum_weighted(errors * (bins == index)) for index in range(CALIBRATION_BIN_COUNT))
    assessed_count = sum_weighted(is_assessed)
    true_positives = sum_weighted(labels & predicted)
    scores = predictions.ranking_scores[is_assessed]
    return {
        "auc": _compute_weighted_auc(
            labels[is_assessed], scores, group_indices[is_assessed], weights
        ),
        **proportions,
        "balanced_accuracy": (proportions["sensitivity"] + proportions["specificity"]) / 2,
        "f1": 2 * true_positives / (sum_weighted(predicted) + sum_weighted(labels & is_assessed)),
        "brier": sum_weighted(errors**2) / assessed_count,
        "calibration_error": sum(np.abs(error) for error in bin_errors) / assessed_count,
    }


def _compute_weighted_auc(
    is_positive: np.ndarray, scores: np.ndarray, group_indices: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return the AUC of each resample. It sorts once, where scikit-learn would sort for each."""
    distinct_scores, ranks = np.unique(scores, return_inverse=True)
    aucs = []
    for group_weights in weights:
        case_weights = group_weights[group_indices]
        positives = np.bincount(ranks, case_weights * is_positive, minlength=len(distinct_scores))
        negatives = np.bincount(ranks, case_weights * ~is_positive, minlength=len(distinct_scores))
        concordant_pairs = positives @ (negatives.cumsum() - negatives / 2)
        aucs.append(np.divide(concordant_pairs, positives.sum() * negatives.sum()))
    return np.array(aucs)
