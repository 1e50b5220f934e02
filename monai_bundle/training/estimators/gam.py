"""Fitting pyGAM's logistic model, and converting it to the tensors of `Head`."""

import contextlib
import io
import warnings

import numpy as np
import torch
from pygam import LogisticGAM, s
from pygam.terms import TermList
from pygam.utils import OptimizationError

from monai_bundle.core.errors import DataError
from monai_bundle.inference.network import SPLINE_COUNT, compute_spline_basis

_SMOOTHING_PENALTY = 100.0
_L2_PENALTY = 0.3
_PENALTY_MULTIPLIERS = (1, 10, 100)


def fit_gam(
    features: np.ndarray,
    is_positive: np.ndarray,
    sample_weights: np.ndarray,
    penalty_factors: np.ndarray,
) -> LogisticGAM:
    """Return a GAM fitted on `features` of shape (n_samples, n_features), each from 0 to 1.

    `penalty_factors` has shape (n_features,). A fit that does not converge is repeated with
    stronger penalties, and DataError is raised if none does.
    """
    # pyGAM's solver is wrong with fewer samples than coefficients, so samples are replicated.
    copy_count = (SPLINE_COUNT * features.shape[1] + 1) // len(features) + 1
    features, is_positive = np.tile(features, (copy_count, 1)), np.tile(is_positive, copy_count)
    sample_weights = np.tile(sample_weights, copy_count) / copy_count
    for multiplier in _PENALTY_MULTIPLIERS:
        # pyGAM's default leaves linear terms unpenalised, and they diverge on separable data.
        terms = [
            s(
                index,
                n_splines=SPLINE_COUNT,
                penalties=["derivative", "l2"],
                lam=[factor * _SMOOTHING_PENALTY, factor * _L2_PENALTY],
            )
            for index, factor in enumerate(multiplier * penalty_factors)
        ]
        gam = LogisticGAM(TermList(*terms), tol=1e-3)
        # pyGAM reports non-convergence only on stdout, so convergence is read from `logs_`.
        with (
            contextlib.redirect_stdout(io.StringIO()),
            warnings.catch_warnings(action="ignore"),
            contextlib.suppress(OptimizationError),
        ):
            gam.fit(features, is_positive, sample_weights)
            if gam.logs_["diffs"][-1] < gam.tol:
                return gam
    raise DataError(
        "The classifier did not converge on these images, even with "
        f"{_PENALTY_MULTIPLIERS[-1]} times its usual penalty."
    )


def convert_gam_to_tensors(
    gam: LogisticGAM, feature_count: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the coefficients over `compute_spline_basis`, and the intercept.

    Their shapes are (feature_count, SPLINE_COUNT + 1) and (1,). They are exact up to rounding.
    """
    grid = torch.linspace(-0.5, 1.5, 41, dtype=torch.float64)
    points = grid[:, None].repeat(1, feature_count).numpy()
    values = np.column_stack(
        [gam.partial_dependence(term, points) for term in range(feature_count)]
    )
    basis = np.column_stack([compute_spline_basis(grid).numpy(), np.ones(len(grid))])
    solution = np.linalg.lstsq(basis, values)[0]
    intercept = solution[-1].sum() + gam.coef_[-1]
    return torch.tensor(solution[:-1].T).float(), torch.tensor([intercept]).float()
