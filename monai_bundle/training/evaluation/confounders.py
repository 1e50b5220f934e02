"""Detecting frame sizes, devices and light modes that predict the label."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from scipy.stats import fisher_exact, mannwhitneyu

_SIGNIFICANCE_LEVEL = 0.02
_MIN_PREVALENCE_DIFFERENCE = 0.25  # between the patients with a value and those without it
_MIN_AUC = 0.7


class FrameProvenance(NamedTuple):
    """A frame's patient and label, and the attributes that could confound them."""

    patient_id: int
    is_positive: bool
    frame_size: tuple[int, int]
    device: str
    light_mode: str = ""


def find_confounders(frames: Sequence[FrameProvenance]) -> list[str]:
    """Return a description of each frame size, device and light mode that predicts the label.

    Each patient counts once per value, because their frames are not independent.
    """
    sizes = {(frame.patient_id, frame.is_positive, frame.frame_size) for frame in frames}
    size_names = {
        (patient, label, f"{width}x{height}") for patient, label, (width, height) in sizes
    }
    devices = {(frame.patient_id, frame.is_positive, frame.device or "unnamed") for frame in frames}
    size_confounders = list(_find_predictive_values("frame size", size_names)) or list(
        _find_predictive_area(sizes)
    )
    modes = {(frame.patient_id, frame.is_positive, frame.light_mode) for frame in frames}
    return [
        *size_confounders,
        *_find_predictive_values("device", devices),
        *_find_predictive_values("light mode", modes),
    ]


def _find_predictive_values(attribute: str, cases: set[tuple[int, bool, str]]) -> Iterator[str]:
    counts = Counter((value, label) for _, label, value in cases)
    totals = Counter(label for _, label, _ in cases)
    values = sorted({value for value, _ in counts})
    # Bonferroni correction, over the values that are frequent enough to reach significance.
    test_count = max(
        1, sum(counts[value, True] + counts[value, False] >= 4 for value in values) - 1
    )
    for value in values if len(values) > 1 else ():
        exposed = counts[value, True], counts[value, False]
        unexposed = totals[True] - exposed[0], totals[False] - exposed[1]
        difference = abs(exposed[0] / sum(exposed) - unexposed[0] / sum(unexposed))
        if (
            difference >= _MIN_PREVALENCE_DIFFERENCE
            and fisher_exact([exposed, unexposed]).pvalue < _SIGNIFICANCE_LEVEL / test_count
        ):
            yield (
                f"{attribute} {value} predicts the label: {exposed[0]} of its {sum(exposed)} "
                f"patients are positive, against {unexposed[0]} of {sum(unexposed)} others"
            )


def _find_predictive_area(cases: set[tuple[int, bool, tuple[int, int]]]) -> Iterator[str]:
    """Test the pixel count, for manually cropped frames whose sizes are all different."""
    positive_areas = [width * height for _, label, (width, height) in cases if label]
    negative_areas = [width * height for _, label, (width, height) in cases if not label]
    if positive_areas and negative_areas:
        test = mannwhitneyu(positive_areas, negative_areas)
        auc = test.statistic / (len(positive_areas) * len(negative_areas))
        auc = max(auc, 1 - auc)
        if auc >= _MIN_AUC and test.pvalue < _SIGNIFICANCE_LEVEL:
            yield f"frame size predicts the label: pixel count alone has AUC {auc:.2f}"
