import numpy as np
import pytest
import torch

from monai_bundle.inference.network import Head
from monai_bundle.training.estimators.gam import convert_gam_to_tensors, fit_gam


def test_gam_tensors_match_pygam_inside_and_outside_training_range():
    rng = np.random.default_rng(0)
    features = np.vstack([rng.random((2000, 50)), np.zeros(50), np.ones(50)])
    noise = rng.normal(0, 0.3, len(features))
    is_positive = np.sin(7 * features[:, 0]) + features[:, 1] ** 3 + noise > 0.3
    gam = fit_gam(features, is_positive, np.ones(len(features)), np.ones(50))
    head = Head(50).requires_grad_(False)
    head.select.weight[:], head.select.bias[:] = torch.eye(50), 0
    head.curves[:], head.intercept[:] = convert_gam_to_tensors(gam, 50)

    test_features = np.vstack([features[:200], rng.uniform(-1, 2, (200, 50))])
    expected = gam.predict_proba(test_features)
    assert np.ptp(expected) > 0.8
    actual = head(torch.tensor(test_features).float()).sigmoid()[:, 0]
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_fit_gam_handles_fewer_samples_than_coefficients():
    features = np.vstack([np.random.default_rng(0).random((98, 50)), np.zeros(50), np.ones(50)])
    is_positive = features[:, 49] > 0.5
    gam = fit_gam(features, is_positive, np.ones(100), np.ones(50))
    assert gam.accuracy(features, is_positive) > 0.95


def test_fit_gam_shrinks_feature_by_its_penalty_factor():
    feature = np.linspace(0, 1, 200)
    gam = fit_gam(np.c_[feature, feature], feature > 0.5, np.ones(200), np.array([1, 10]))
    reference_range, penalised_range = (np.ptp(gam.partial_dependence(term)) for term in range(2))
    assert reference_range == pytest.approx(10 * penalised_range, rel=0.05)
