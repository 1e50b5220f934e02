"""The criteria that an evaluation's exam-level results must meet."""

from collections.abc import Iterator

from monai_bundle.core.results import Outcome
from monai_bundle.training.evaluation.metrics import ClassificationMetrics, Predictions

MIN_PATIENTS_TO_VALIDATE = 20
MIN_PATIENT_AUC = 0.7
MIN_BALANCED_ACCURACY = 0.65
MIN_DECIDED_FRACTION = 0.5


def find_skill_failures(
    metrics: ClassificationMetrics, assessed_patients: tuple[int, int]
) -> Iterator[str]:
    """Yield why `metrics` do not show that the model ranks patients well."""
    positive_count, negative_count = assessed_patients
    if min(positive_count, negative_count) < MIN_PATIENTS_TO_VALIDATE:
        yield (
            f"too few patients: {positive_count} positive and {negative_count} negative got a "
            f"conclusion, and {MIN_PATIENTS_TO_VALIDATE} of each are needed"
        )
    # The interval is absent only if there are too few patients.
    if (interval := metrics.intervals.get("auc")) and interval[0] < MIN_PATIENT_AUC:
        yield (
            "skill is not shown: the interval of the AUC for patients starts at "
            f"{interval[0]:.3f}, below {MIN_PATIENT_AUC}"
        )


def find_threshold_failures(metrics: ClassificationMetrics, exams: Predictions) -> Iterator[str]:
    """Yield why a bundle's own thresholds do not suit `exams`, whatever the AUC."""
    counts = exams.count_outcomes()
    true_positives, false_positives = counts[Outcome.POSITIVE]
    false_negatives, true_negatives = counts[Outcome.NEGATIVE]
    decided_counts = true_positives + false_negatives, true_negatives + false_positives
    if sum(decided_counts) < MIN_DECIDED_FRACTION * metrics.cases:
        yield (
            f"most exams get no positive or negative result: only {sum(decided_counts)} of "
            f"{metrics.cases} do"
        )
    if metrics.balanced_accuracy is None:
        return
    # A class with no positive or negative result has none that is correct.
    decided_accuracy = (
        true_positives / max(decided_counts[0], 1) + true_negatives / max(decided_counts[1], 1)
    ) / 2
    for accuracy, cases in (
        (metrics.balanced_accuracy, "assessed exams"),
        (decided_accuracy, "positive and negative results"),
    ):
        if accuracy < MIN_BALANCED_ACCURACY:
            yield (
                "the bundle's thresholds do not suit this data: the balanced accuracy of its "
                f"{cases} is {accuracy:.3f}, below {MIN_BALANCED_ACCURACY}"
            )
            return
