"""95% confidence intervals that keep their width when a sample has no errors."""

import numpy as np
from scipy.stats import norm

type Interval = tuple[float, float]

MIN_PATIENTS_FOR_INTERVAL = 5
Z_95 = float(norm.ppf(0.975))


def compute_wilson_interval(proportion: float, count: float) -> Interval:
    """Return Wilson's score interval for a `proportion` of `count` independent cases."""
    centre = count * proportion + Z_95**2 / 2
    margin = Z_95 * (count * proportion * (1 - proportion) + Z_95**2 / 4) ** 0.5
    total = count + Z_95**2
    return max(0.0, (centre - margin) / total), min(1.0, (centre + margin) / total)


def compute_auc_score_interval(
    auc: float, positive_count: float, negative_count: float
) -> Interval:
    """Return the score interval of an AUC of independent cases.

    It is method 5 of Newcombe, Statistics in Medicine 25:559, 2006, solved on a grid.
    """
    grid = np.linspace(0, 1, 10_001)
    mean_count = (positive_count + negative_count) / 2
    factor = 1 + (mean_count - 1) * ((1 - grid) / (2 - grid) + grid / (1 + grid))
    variance = grid * (1 - grid) * factor / (positive_count * negative_count)
    accepted = grid[(grid - auc) ** 2 <= Z_95**2 * variance]
    return float(accepted.min(initial=auc)), float(accepted.max(initial=auc))


def compute_minimal_interval(value: float, perfect_lower_bound: float) -> Interval:
    """Return the narrowest interval that a metric of correlated cases may have.

    If every patient in a sample is classified correctly, a fraction of 1 - `perfect_lower_bound`
    of the population may still not be. A bootstrap cannot draw such patients, so this is the range
    of `value` if that fraction scored 0 or 1.
    """
    return value * perfect_lower_bound, 1 - (1 - value) * perfect_lower_bound


def merge_intervals(first: Interval, second: Interval) -> Interval:
    """Return the narrowest interval that contains both."""
    return min(first[0], second[0]), max(first[1], second[1])


def format_estimate(value: float, interval: Interval | None) -> str:
    """Return "value (low-high)".

    The bounds have two decimals, or three if they would then look equal or exclude `value`.
    """
    if interval is None:
        return f"{value:.3f}"
    low, high = (round(bound, 2) for bound in interval)
    digit_count = 2 if low < high and low <= round(value, 3) <= high else 3
    return f"{value:.3f} ({interval[0]:.{digit_count}f}-{interval[1]:.{digit_count}f})"
