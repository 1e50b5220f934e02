"""Fitting the head of Yacob et al.: fusion by CCA, selection by ReliefF, and a GAM."""

import numpy as np
import torch
from sklearn.utils.class_weight import compute_sample_weight
from skrebate import ReliefF
from threadpoolctl import threadpool_limits

from monai_bundle.inference.network import SELECTED_FEATURE_COUNT, Head
from monai_bundle.training.data.sampling import sample_round_robin
from monai_bundle.training.estimators.cca import RidgeCCA
from monai_bundle.training.estimators.fusion import FrameFusion
from monai_bundle.training.estimators.gam import convert_gam_to_tensors, fit_gam

_MAX_RELIEF_SAMPLES = 300  # skrebate is pure Python
_MAX_NEIGHBOURS = 10


def fit_head(
    cca: RidgeCCA | FrameFusion,
    feature_maps: np.ndarray,
    is_positive: np.ndarray,
    frame_ids: np.ndarray,
) -> Head:
    """Return the head for a fitted `cca` and `feature_maps` of shape (n_samples, n_features).

    `is_positive` and `frame_ids` have shape (n_samples,).
    """
    fused = cca.transform(feature_maps).astype(np.float64)
    selected = _select_features(fused, is_positive, frame_ids)
    features, count = fused[:, selected], len(selected)
    minima, ranges = features.min(0), np.ptp(features, axis=0)
    sample_weights = compute_sample_weight("balanced", is_positive)
    # After min-max scaling, low-variance components would otherwise fit noise.
    penalty_factors = (ranges.max() / ranges) ** 2
    with threadpool_limits(1):  # the matrices are too small to gain from threads
        gam = fit_gam((features - minima) / ranges, is_positive, sample_weights, penalty_factors)

    head = Head(feature_maps.shape[1]).requires_grad_(False)
    weights = cca.weights_[:, selected] / ranges
    # If the rank is below SELECTED_FEATURE_COUNT, the remaining features stay zero.
    head.select.weight.zero_()[:count] = torch.tensor(weights.T)
    head.select.bias.zero_()[:count] = torch.tensor(-cca.mean_ @ weights - minima / ranges)
    head.curves[:count], head.intercept[:] = convert_gam_to_tensors(gam, count)
    return head


def _select_features(
    fused: np.ndarray, is_positive: np.ndarray, frame_ids: np.ndarray
) -> np.ndarray:
    """Return the indices of the top features by ReliefF.

    It runs on frame means, because a sample's nearest neighbours would come from its own frame.
    """
    _, first_indices, inverse = np.unique(frame_ids, return_index=True, return_inverse=True)
    means = np.zeros((len(first_indices), fused.shape[1]))
    np.add.at(means, inverse, fused)
    means /= np.bincount(inverse)[:, None]
    frame_labels = is_positive[first_indices]
    sampled = sample_round_robin(frame_labels, np.random.default_rng(0))[:_MAX_RELIEF_SAMPLES]
    labels = frame_labels[sampled].astype(int)
    neighbour_count = min(_MAX_NEIGHBOURS, int(np.bincount(labels).min()))
    relief = ReliefF(n_neighbors=neighbour_count, categorical_features=[])
    return np.asarray(relief.fit(means[sampled], labels).top_features_[:SELECTED_FEATURE_COUNT])
