import numpy as np
import pytest
from scipy.stats import binomtest, norm

from monai_bundle.training.evaluation.intervals import compute_auc_score_interval, format_estimate
from monai_bundle.training.evaluation.metrics import Predictions, compute_metrics


def compute_perfect_metrics(positive_count, negative_count, cases_per_patient=1):
    group_ids = np.arange(positive_count + negative_count).repeat(cases_per_patient)
    is_positive = group_ids < positive_count
    probabilities = np.where(is_positive, 0.9, 0.1)
    return compute_metrics(
        [Predictions(is_positive, probabilities, np.zeros_like(is_positive), group_ids)]
    )


def test_patient_proportion_has_wilson_interval():
    is_positive = np.arange(30) < 20
    probabilities = np.where(np.arange(30) < 17, 0.9, 0.1)
    metrics = compute_metrics(
        [Predictions(is_positive, probabilities, np.zeros(30, bool), np.arange(30))]
    )
    for name, counts in {"sensitivity": (17, 20), "npv": (10, 13), "precision": (17, 17)}.items():
        expected = binomtest(*counts).proportion_ci(method="wilson")
        assert metrics.intervals[name] == pytest.approx(tuple(expected), abs=1e-4)


@pytest.mark.parametrize("cases_per_patient", [1, 400])
def test_intervals_of_perfect_classifier_do_not_collapse(cases_per_patient):
    intervals = compute_perfect_metrics(6, 6, cases_per_patient).intervals
    assert format_estimate(1, intervals["sensitivity"]) == "1.000 (0.61-1.00)"
    assert all(high - low > 0.2 for low, high in intervals.values())


def test_metrics_of_small_class_have_no_interval():
    metrics = compute_perfect_metrics(40, 1)
    assert metrics.auc == 1
    assert [metrics.intervals[name] for name in ("auc", "specificity", "precision")] == [None] * 3
    assert metrics.intervals["sensitivity"]


def test_auc_score_interval_covers_true_auc():
    rng = np.random.default_rng(0)
    positives, negatives = rng.normal(2.3, 1, (300, 12, 1)), rng.normal(0, 1, (300, 1, 12))
    aucs = (positives > negatives).mean((1, 2))
    lows, highs = np.array([compute_auc_score_interval(auc, 12, 12) for auc in aucs]).T
    true_auc = norm.cdf(2.3 / 2**0.5)
    assert ((lows <= true_auc) & (true_auc <= highs)).mean() >= 0.94


def test_format_estimate_adds_digit_where_rounding_would_mislead():
    assert format_estimate(1, (0.9962, 1)) == "1.000 (0.996-1.000)"
    assert format_estimate(0.991, (0.91, 0.994)) == "0.991 (0.910-0.994)"
