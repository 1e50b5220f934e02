"""Choosing the threshold that reaches a given sensitivity or specificity."""

import math

import numpy as np

from monai_bundle.training.config import OperatingTarget


def choose_threshold(
    probabilities: np.ndarray, is_positive: np.ndarray, target: OperatingTarget
) -> float | None:
    """Return the threshold that reaches `target`, and is best for the other class.

    It is midway between two adjacent probabilities, so that no case lies on it. NaN is ignored.
    Returns None if the class that `target` refers to has no probability.
    """
    if target.metric == "specificity":
        mirrored = OperatingTarget("sensitivity", target.value)
        threshold = choose_threshold(1 - probabilities, ~is_positive, mirrored)
        return None if threshold is None else 1 - threshold
    positives = np.sort(probabilities[is_positive & ~np.isnan(probabilities)])
    if not len(positives):
        return None
    required_count = max(1, math.ceil(round(target.value * len(positives), 9)))
    lowest_detected = positives[-required_count]
    highest_undetected = probabilities[probabilities < lowest_detected].max(initial=0)
    return float(lowest_detected + highest_undetected) / 2
