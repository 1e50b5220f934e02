import numpy as np
import pytest
import torch

from monai_bundle.training.estimators.cca import RidgeCCA
from monai_bundle.training.estimators.head import fit_head


@pytest.mark.parametrize("frame_count", [4, 40])
def test_fit_head_learns_synthetic_signal_at_any_rank(frame_count):
    rng = np.random.default_rng(0)
    frame_ids = np.tile(np.arange(frame_count), 8)
    is_positive = frame_ids % 2 == 1
    signal = rng.normal(size=544).repeat(2)

    def sample_feature_maps():
        noise = rng.normal(size=(len(frame_ids), 1088))
        return (noise + np.outer(is_positive, signal)).astype(np.float32)

    training_maps = sample_feature_maps()
    head = fit_head(RidgeCCA().fit(training_maps), training_maps, is_positive, frame_ids)
    predicted = head(torch.tensor(sample_feature_maps()))[:, 0].numpy() > 0
    assert (predicted == is_positive).mean() > 0.95
