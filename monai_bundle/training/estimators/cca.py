"""Canonical correlation analysis between a feature map and its own global average.

The average is a linear function of the map, so plain CCA finds every correlation to be 1 and its
directions are arbitrary. A ridge penalty on both views makes it prefer directions of high variance.
"""

from typing import Self

import numpy as np
from scipy import linalg
from scipy.sparse.linalg import eigsh

from monai_bundle.inference.shufflenet import OUTPUT_CHANNELS
from monai_bundle.training.config import MAX_CCA_COMPONENTS


class RidgeCCA:
    """Fuses a flattened feature map and its average into at most `component_count` features.

    `ridge` is a fraction of each view's largest eigenvalue. With `teacher_projection`, of shape
    (n_teacher_features, channel_count), variance is measured in the predicted teacher features,
    which ignores the directions that pretraining did not supervise.
    """

    def __init__(
        self,
        component_count: int = MAX_CCA_COMPONENTS,
        ridge: float = 0.05,
        teacher_projection: np.ndarray | None = None,
        channel_count: int = OUTPUT_CHANNELS,
    ) -> None:
        self.channel_count = channel_count
        self.component_count = component_count
        self.ridge = ridge
        self.teacher_projection = teacher_projection

    def fit(self, feature_maps: np.ndarray) -> Self:
        """Learn `mean_`, `scale_`, `weights_` and `correlations_`, and return self.

        `feature_maps` has shape (n_samples, channel_count * n_cells).
        """
        self.mean_ = feature_maps.mean(0)
        centred = (feature_maps - self.mean_).reshape(len(feature_maps), self.channel_count, -1)
        if self.teacher_projection is not None:
            centred = self.teacher_projection @ centred
        # The ridge penalty depends on scale, so high-variance channels would dominate.
        std = centred.mean(2).std(0)
        self.scale_ = std + 0.1 * std.mean()
        centred = centred / self.scale_[:, None]
        x, y = centred.reshape(len(centred), -1), centred.mean(2, dtype=np.float64)

        # x has more features than samples, so its side is solved in the dual.
        gram = (x @ x.T).astype(np.float64)
        dual = linalg.solve(self._add_ridge(gram), y, assume_a="pos")
        explained = (gram @ y).T @ dual
        eigenvalues, eigenvectors = linalg.eigh(explained, self._add_ridge(y.T @ y))
        rank = int((eigenvalues > 1e-9 * eigenvalues[-1]).sum())
        component_count = min(self.component_count, len(x) - 1, rank)
        self.correlations_ = np.sqrt(eigenvalues[::-1][:component_count])
        y_weights = eigenvectors[:, ::-1][:, :component_count]
        x_weights = x.T @ (dual @ y_weights / self.correlations_).astype(x.dtype)

        # Fusion is the sum of the two projections, and both are linear in the map.
        cell_count = centred.shape[2]
        weights = x_weights + np.repeat(y_weights / cell_count, cell_count, 0).astype(x.dtype)
        weights = weights.reshape(len(std), -1) / self.scale_[:, None]
        if self.teacher_projection is not None:
            weights = self.teacher_projection.T @ weights
        self.weights_ = weights.reshape(-1, component_count)
        return self

    def transform(self, feature_maps: np.ndarray) -> np.ndarray:
        """Return the fused features, of shape (n_samples, n_components)."""
        return np.asarray(feature_maps @ self.weights_ - self.mean_ @ self.weights_)

    def _add_ridge(self, scatter: np.ndarray) -> np.ndarray:
        # A fixed starting vector makes bundles reproducible.
        start = np.random.default_rng(0).normal(size=len(scatter))
        largest_eigenvalue = eigsh(scatter, k=1, v0=start, tol=1e-4, return_eigenvectors=False)[0]
        return np.asarray(scatter + self.ridge * largest_eigenvalue * np.eye(len(scatter)))
