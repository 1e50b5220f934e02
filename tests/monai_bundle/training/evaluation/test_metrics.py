import numpy as np
import pytest
from sklearn import metrics as sklearn_metrics

from monai_bundle.training.evaluation.metrics import Predictions, compute_metrics


def create_predictions(count=200, copy_count=1):
    rng = np.random.default_rng(0)
    is_positive = rng.random(count) < 0.4
    probabilities = np.clip(rng.normal(0.35 + 0.3 * is_positive, 0.2), 0, 1).round(1)
    probabilities[::10] = np.nan
    columns = is_positive, probabilities, np.abs(probabilities - 0.5) < 0.15, np.arange(count) // 4
    return Predictions(*(np.tile(column, copy_count) for column in columns))


def test_compute_metrics_matches_scikit_learn():
    predictions = create_predictions()
    metrics = compute_metrics([predictions])
    is_assessed = ~np.isnan(predictions.probabilities)
    labels, probabilities = (
        predictions.is_positive[is_assessed],
        predictions.probabilities[is_assessed],
    )
    predicted = probabilities > 0.5
    expected = {
        "auc": sklearn_metrics.roc_auc_score(labels, probabilities),
        "accuracy": sklearn_metrics.accuracy_score(labels, predicted),
        "sensitivity": sklearn_metrics.recall_score(labels, predicted),
        "specificity": sklearn_metrics.recall_score(~labels, ~predicted),
        "precision": sklearn_metrics.precision_score(labels, predicted),
        "npv": sklearn_metrics.precision_score(~labels, ~predicted),
        "f1": sklearn_metrics.f1_score(labels, predicted),
        "brier": sklearn_metrics.brier_score_loss(labels, probabilities),
        "assessed": 0.9,
    }
    assert metrics.model_dump(include=set(expected)) == pytest.approx(expected, abs=1e-4)
    assert all(
        metrics.intervals[name][0] <= value <= metrics.intervals[name][1]
        for name, value in expected.items()
    )


def test_calibration_error_matches_worked_example():
    """Five equal-width bins; the unassessed case does not count.

    bin         probabilities  positives  |sum of probabilities - positives|
    [0, 0.2)    0.05, 0.15     1          0.8
    [0.2, 0.4)  0.3            0          0.3
    [0.6, 0.8)  0.7, 0.7       2          0.6
    [0.8, 1]    0.9, 1.0       1          0.9
    """
    probabilities = np.array([0.05, 0.15, 0.3, 0.7, 0.7, 0.9, 1.0, np.nan])
    is_positive = np.array([0, 1, 0, 1, 1, 1, 0, 1], bool)
    metrics = compute_metrics(
        [Predictions(is_positive, probabilities, np.zeros(8, bool), np.arange(8))]
    )
    assert metrics.calibration_error == pytest.approx((0.8 + 0.3 + 0.6 + 0.9) / 7, abs=1e-4)


def test_intervals_are_invariant_to_repeating_images():
    assert (
        compute_metrics([create_predictions(copy_count=20)]).intervals
        == compute_metrics([create_predictions()]).intervals
    )


def test_compute_metrics_returns_none_for_undefined_metric():
    metrics = compute_metrics(
        [Predictions(np.ones(3, bool), np.full(3, 0.9), np.zeros(3, bool), np.arange(3))]
    )
    assert (metrics.auc, metrics.specificity, metrics.intervals["auc"], metrics.sensitivity) == (
        None,
        None,
        None,
        1,
    )
