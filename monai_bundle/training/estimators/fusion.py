"""Fusing the regions' features with those of the whole frame, by canonical correlation analysis.

Regions show texture, and the whole frame shows folds, borders and vessels.
"""

from typing import Self

import numpy as np
from scipy import linalg

from monai_bundle.training.estimators.cca import RidgeCCA

_RIDGE = 0.05  # a fraction of the largest eigenvalue of the frame features


class FrameFusion:
    """Gives the sum and the difference of each pair of canonical variates of the two views.

    The sum is what both views show, and the difference keeps what only one does. The region view
    is the output of the fitted `region_cca`, which is already ridge-whitened.
    """

    def __init__(self, region_cca: RidgeCCA) -> None:
        self.region_cca = region_cca

    def fit(self, features: np.ndarray) -> Self:
        """Learn `mean_` and `weights_`, and return self.

        `features` has shape (n_samples, n_map_features + n_frame_features).
        """
        self.mean_ = features.mean(0)
        maps, frames = np.split(features - self.mean_, [len(self.region_cca.weights_)], axis=1)
        x, y_basis = maps @ self.region_cca.weights_, _compute_whitening_matrix(frames)
        y = frames @ y_basis
        x_rotation, _, y_rotation = linalg.svd(x.T @ y, full_matrices=False)
        x_weights = self.region_cca.weights_ @ x_rotation
        # Scaled so that both views have the same total variance.
        y_weights = y_basis @ y_rotation.T * (np.linalg.norm(x) / np.linalg.norm(y))
        self.weights_ = np.block([[x_weights, x_weights], [y_weights, -y_weights]])
        return self

    def transform(self, features: np.ndarray) -> np.ndarray:
        """Return the fused features, of shape (n_samples, 2 * n_pairs)."""
        return np.asarray(features @ self.weights_ - self.mean_ @ self.weights_)


def _compute_whitening_matrix(view: np.ndarray) -> np.ndarray:
    """Return the matrix that standardises and ridge-whitens the centred `view`."""
    std = view.std(0)
    scale = 1 / (std + 0.1 * std.mean() + 1e-6)
    standardised = view * scale
    eigenvalues, eigenvectors = linalg.eigh(standardised.T @ standardised)
    is_kept = eigenvalues > 1e-5 * eigenvalues[-1]
    basis = eigenvectors[:, is_kept] / np.sqrt(eigenvalues[is_kept] + _RIDGE * eigenvalues[-1])
    return np.asarray(scale[:, None] * basis)
