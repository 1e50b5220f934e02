"""Fitting the out-of-distribution filter."""

import numpy as np
from sklearn.linear_model import LogisticRegression

from monai_bundle.inference.out_of_distribution import (
    OutOfDistributionFilter,
    compute_neighbour_distance,
    get_region_embedding,
)
from monai_bundle.training.data.feature_dataset import FeatureDataset
from monai_bundle.training.data.sampling import sample_round_robin

_MAX_REFERENCES = 400
_MAX_SAMPLES = 3000
_MIN_COLOUR_LIMIT = 0.07  # the variation of white light, which a small dataset underestimates
_MAX_SHARPNESS_LIMIT = 0.225  # separates all measured sharp and blurred white-light frames


def fit_filter(
    dataset: FeatureDataset, indices: np.ndarray, rng: np.random.Generator
) -> OutOfDistributionFilter:
    """Return the filter fitted on `indices`: usable frames, including those labelled `other`."""
    strata = 2 * dataset.patient_ids[indices] + dataset.is_other[indices]
    indices = indices[sample_round_robin(strata, rng)][:_MAX_SAMPLES]
    descriptors = [summary.descriptor for summary in dataset.get_summaries(indices)]
    is_other = dataset.is_other[indices]
    references = np.flatnonzero(~is_other)[:_MAX_REFERENCES]
    group_ids = dataset.group_ids[indices][references]

    colours = np.array([descriptors[index].colour for index in references])
    embeddings = np.array([descriptor.embedding for descriptor in descriptors])
    mean, std = embeddings[references].mean(0), embeddings[references].std(0)
    std += std.mean()  # or a channel with little variance in a small dataset would dominate
    embeddings = (embeddings - mean) / std
    reference_embeddings = get_region_embedding(embeddings[references])

    weights, intercept = np.zeros_like(mean), np.zeros(())
    if is_other.any():
        classifier = LogisticRegression(alpha=20, class_weight="balanced", max_iter=500)
        classifier.fit(embeddings, is_other)
        weights, intercept = classifier.coef_[0], classifier.intercept_[0]
    low_sharpness = np.quantile([descriptors[index].sharpness for index in references], 0.03)
    return OutOfDistributionFilter(
        min_sharpness=np.minimum(0.85 * low_sharpness, _MAX_SHARPNESS_LIMIT),
        reference_colours=colours,
        max_colour_distance=np.maximum(_fit_distance_limit(colours, group_ids), _MIN_COLOUR_LIMIT),
        embedding_mean=mean,
        embedding_std=std,
        reference_embeddings=reference_embeddings,
        max_embedding_distance=_fit_distance_limit(reference_embeddings, group_ids),
        other_view_weights=weights,
        other_view_intercept=intercept,
    )


def _fit_distance_limit(points: np.ndarray, group_ids: np.ndarray) -> np.ndarray:
    """Return 1.05 times the 98th percentile of each point's distance to other groups' points."""
    if len(set(group_ids)) == 1:
        group_ids = np.arange(len(points))
    distances = [
        compute_neighbour_distance(points[group_ids != group_id], point)
        for point, group_id in zip(points, group_ids, strict=True)
    ]
    return np.asarray(1.05 * np.quantile(distances, 0.98))
