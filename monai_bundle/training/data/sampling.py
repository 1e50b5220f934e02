"""Sampling that gives each patient equal weight, regardless of their number of images."""

import numpy as np

from monai_bundle.core.constants import REGION_COUNT
from monai_bundle.training.data.feature_dataset import FeatureDataset


def sample_round_robin(groups: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a permutation of sample indices that interleaves `groups`, of shape (n_samples,)."""
    shuffled = rng.permutation(len(groups))
    by_group = shuffled[np.argsort(groups[shuffled], kind="stable")]
    rank_in_group = np.arange(len(groups)) - np.searchsorted(groups[by_group], groups[by_group])
    return np.asarray(by_group[np.lexsort((rng.random(len(groups)), rank_in_group))])


def sample_regions(
    dataset: FeatureDataset, indices: np.ndarray, limit: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the frame indices and region indices of at most `limit` regions of `indices`.

    Every prefix of the sample is balanced over patients and labels.
    """
    frame_indices = np.repeat(indices, REGION_COUNT)
    region_indices = np.tile(np.arange(REGION_COUNT), len(indices))
    selected = sample_round_robin(get_strata(dataset, frame_indices), rng)[:limit]
    return frame_indices[selected], region_indices[selected]


def get_strata(dataset: FeatureDataset, indices: np.ndarray) -> np.ndarray:
    """Return an ID for each frame's combination of patient and label, of shape (n_indices,)."""
    return np.asarray(2 * dataset.patient_ids[indices] + dataset.is_positive[indices])
