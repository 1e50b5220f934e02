import numpy as np
import pytest

from monai_bundle.inference.decisions import CalibratedThresholds
from monai_bundle.training.estimators.calibration import fit_thresholds


def test_fit_thresholds_corrects_overconfident_scores():
    rng = np.random.default_rng(0)
    log_odds = rng.normal(0, 2, 20000)
    is_positive = rng.random(20000) < 1 / (1 + np.exp(-log_odds))
    thresholds = fit_thresholds(3 * log_odds + 3, is_positive)
    assert (thresholds.slope, thresholds.offset) == pytest.approx((1 / 3, -1), abs=0.05)
    probabilities = thresholds.compute_probability(3 * log_odds + 3)
    assert (probabilities[is_positive] < thresholds.negative_below).mean() <= 0.1
    assert (probabilities[~is_positive] > thresholds.positive_above).mean() <= 0.1


def test_fit_thresholds_makes_random_scores_indeterminate():
    scores = np.random.default_rng(0).normal(size=400)
    thresholds = fit_thresholds(scores, np.arange(400) % 2 == 0)
    assert thresholds.is_indeterminate(thresholds.compute_probability(scores)).mean() > 0.95


def test_fit_thresholds_returns_defaults_for_single_class():
    scores = np.random.default_rng(0).normal(size=400)
    assert fit_thresholds(scores, np.ones(400, bool)) == CalibratedThresholds()
