import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from monai_bundle.training.estimators.cca import RidgeCCA
from monai_bundle.training.estimators.fusion import FrameFusion

CHANNEL_COUNT, CELL_COUNT, FRAME_FEATURE_COUNT = 16, 9, 40


@pytest.mark.parametrize("informative_view", ["regions", "frame"])
def test_fusion_keeps_a_finding_that_only_one_view_shows(informative_view):
    rng = np.random.default_rng(0)
    shared, finding = rng.normal(size=(600, 3)), rng.normal(size=(600, 1))

    def build_view(name, feature_count):
        factors = np.hstack([shared, finding * (name == informative_view)])
        return factors @ rng.normal(size=(4, feature_count))

    maps = build_view("regions", CHANNEL_COUNT).repeat(CELL_COUNT, axis=1)
    features = np.hstack([maps, build_view("frame", FRAME_FEATURE_COUNT)])
    features = (features + rng.normal(0, 0.3, features.shape)).astype(np.float32)
    region_cca = RidgeCCA(8, channel_count=CHANNEL_COUNT).fit(features[:400, : maps.shape[1]])
    fused = FrameFusion(region_cca).fit(features[:400]).transform(features)

    is_positive = finding[:, 0] > 0
    classifier = LogisticRegression().fit(fused[:400] / fused.std(), is_positive[:400])
    scores = classifier.decision_function(fused[400:] / fused.std())
    assert roc_auc_score(is_positive[400:], scores) > 0.95
    np.testing.assert_allclose(fused[:400].mean(0), 0, atol=1e-3 * fused.std())
