"""Formatting an evaluation as rows of text, for the terminal and the model card."""

from collections.abc import Mapping
from typing import Any

from monai_bundle.training.evaluation.comparison import PairedComparison
from monai_bundle.training.evaluation.intervals import MIN_PATIENTS_FOR_INTERVAL, format_estimate
from monai_bundle.training.evaluation.metrics import ClassificationMetrics
from monai_bundle.training.evaluation.validation import Evaluation, OperatingPoint

INTERVAL_NOTE = (
    "In brackets: 95% intervals, with patients as the unit. A figure that rests on fewer than "
    f"{MIN_PATIENTS_FOR_INTERVAL} patients of a class has none."
)

_SUBSET_METRICS = ("auc", "sensitivity", "specificity", "assessed")
_METRIC_TITLES = {
    "auc": "AUC",
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "precision": "precision (PPV)",
    "npv": "NPV",
    "f1": "F1",
    "brier": "Brier score",
    "calibration_error": "calibration error",
    "assessed": "share assessed",
    "indeterminate": "share indeterminate",
    "accuracy_when_decided": "accuracy when decided",
}


def format_tables(evaluation: Evaluation) -> list[list[list[str]]]:
    """Return the tables of the model, its sites, subgroups and baselines, or [] without metrics.

    Each has its header row first.
    """
    levels = (evaluation.region, evaluation.image, evaluation.patient)
    model_table = [
        ["", "regions", "images", evaluation.case_name],
        ["cases (positive)", *(f"{level.cases} ({level.positive_cases})" for level in levels)],
        *(
            [title, *(format_metric(level, name) for level in levels)]
            for name, title in _METRIC_TITLES.items()
        ),
    ]
    baseline_table = [["baseline", "images", evaluation.case_name]] + [
        [
            f"{baseline_name.replace('_', ' ')}, {_METRIC_TITLES[name]}",
            format_metric(baseline.image, name),
            format_metric(baseline.patient, name),
        ]
        for baseline_name, baseline in evaluation.baselines.items()
        for name in ("auc", "accuracy")
    ]
    subsets: dict[str, Mapping[Any, ClassificationMetrics]] = {
        f"{evaluation.case_name}, by site": evaluation.sites,
        "images, by site": evaluation.image_sites,
        **{
            f"{evaluation.case_name}, by column {column}": categories
            for column, categories in evaluation.subgroups.items()
        },
    }
    subset_tables = [_format_subset_table(title, each) for title, each in subsets.items() if each]
    return [model_table, *subset_tables, baseline_table] if evaluation.image.cases else []


def format_operating_point(point: OperatingPoint) -> str:
    """Return the threshold, where it was chosen and what it achieves, as sentences."""
    target = f"a {point.metric} of {point.target:g}"
    results = ", ".join(
        f"{_METRIC_TITLES[name]} {format_metric(point.patient, name)}"
        for name in ("sensitivity", "specificity", "precision", "npv")
    )
    if point.chosen_on == "test data":
        return (
            f"For {target}, this data would need a threshold of {point.threshold:.3f}: {results}. "
            "It was chosen on the test data, so these figures are optimistic. The tables and the "
            "verdict use the bundle's own thresholds."
        )
    return (
        f"The threshold for {target} is {point.threshold:.3f}. Each fold chose its own without "
        f"its held-out patients, who gave: {results}."
    )


def format_paired_comparison(comparison: PairedComparison) -> list[str]:
    """Return the comparison as lines of text, this model's figures first."""
    lines = [
        f"Exams that both assessed: {comparison.exams}. Left out, because only one did or the "
        f"labels differ: {comparison.unpaired_exams}."
    ]
    if comparison.auc is not None:
        test = " (no interval: too few patients, or no variation between them)"
        if (interval := comparison.auc_difference_interval) and comparison.auc_p_value is not None:
            test = (
                f" ({interval[0]:+.3f} to {interval[1]:+.3f}), DeLong "
                f"{_format_p_value(comparison.auc_p_value)}"
            )
        lines.append(
            f"AUC {comparison.auc:.3f} against {comparison.other_auc:.3f}: difference "
            f"{comparison.auc_difference:+.3f}{test}."
        )
    if comparison.mcnemar_p_value is not None:
        lines.append(
            f"Correct by this model only: {comparison.only_this_correct}, by the other only: "
            f"{comparison.only_other_correct}. "
            f"McNemar {_format_p_value(comparison.mcnemar_p_value)}."
        )
    return lines + comparison.warnings


def format_comparison_table(evaluations: list[Evaluation]) -> list[list[str]]:
    """Return one row per main metric: its title, then a cell for each of `evaluations`."""
    return [
        [
            f"{level}s, {_METRIC_TITLES[name]}",
            *(format_metric(getattr(evaluation, level), name) for evaluation in evaluations),
        ]
        for level in ("patient", "image")
        for name in ("auc", "accuracy", "sensitivity", "specificity", "assessed", "indeterminate")
    ]


def format_metric(metrics: ClassificationMetrics, name: str) -> str:
    """Return the metric `name` with its interval, if it has one."""
    value = getattr(metrics, name)
    return "n/a" if value is None else format_estimate(value, metrics.intervals.get(name))


def _format_subset_table(
    title: str, subsets: Mapping[str, ClassificationMetrics]
) -> list[list[str]]:
    return [[title, "cases (positive)", *(_METRIC_TITLES[name] for name in _SUBSET_METRICS)]] + [
        [
            str(subset),
            f"{metrics.cases} ({metrics.positive_cases})",
            *(format_metric(metrics, name) for name in _SUBSET_METRICS),
        ]
        for subset, metrics in subsets.items()
    ]


def _format_p_value(p_value: float) -> str:
    return "p < 0.001" if p_value < 0.001 else f"p = {p_value:.3f}"
