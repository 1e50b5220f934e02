"""Ridge regression between feature maps, with one sample per cell, and selection of its inputs."""

import torch
from torch import Tensor

_RIDGE_FRACTION = 0.003  # of the inputs' mean variance
_MIN_RIDGE = 1e-8  # for inputs that are all constant


def to_samples(feature_maps: Tensor) -> Tensor:
    """Return `feature_maps` (n, n_channels, side, side) as float64 (n_samples, n_channels)."""
    return feature_maps.movedim(1, -1).flatten(0, -2).double()


def fit_ridge(inputs: Tensor, targets: Tensor) -> Tensor:
    """Return the weights (n_targets, n_inputs) that predict centred `targets` from `inputs`.

    `inputs` has shape (n_samples, n_inputs), and `targets` has shape (n_samples, n_targets).
    """
    return _solve_ridge(inputs, targets)[0]


def select_inputs(inputs: Tensor, targets: Tensor, labels: Tensor, counts: list[int]) -> Tensor:
    """Return a mask (n_inputs,) that keeps `counts[label]` of the inputs with each of `labels`.

    This is backward elimination: each iteration removes the input whose removal adds least to the
    squared error of `targets`, once the weights of the other inputs have been refitted.
    """
    weights, precision = _solve_ridge(inputs, targets)
    is_kept = torch.ones(len(labels), dtype=torch.bool)
    excess_counts = labels.bincount(minlength=len(counts)) - torch.tensor(counts)
    for _ in range(int(excess_counts.sum())):
        added_errors = weights.square().sum(0) / precision.diagonal()
        is_removable = is_kept & (excess_counts[labels] > 0)
        index = int(added_errors.where(is_removable, torch.inf).argmin())
        # The rank-one update of Optimal Brain Surgeon (Hassibi and Stork 1992).
        direction = precision[index] / precision[index, index]
        weights = weights - weights[:, index].outer(direction)
        precision = precision - precision[:, index].outer(direction)
        is_kept[index] = False
        excess_counts[labels[index]] -= 1
    return is_kept


def _solve_ridge(inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weights, and the inverse of the regularised covariance of `inputs`."""
    centred = inputs - inputs.mean(0)
    covariance = centred.T @ centred / len(inputs)
    covariance.diagonal().add_(_RIDGE_FRACTION * covariance.diagonal().mean() + _MIN_RIDGE)
    precision = covariance.inverse()
    return targets.T @ centred / len(inputs) @ precision, precision
