"""The plots of an evaluation, sized for a journal's column and legible in greyscale."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.metrics import roc_curve

from monai_bundle.training.evaluation.intervals import compute_wilson_interval
from monai_bundle.training.evaluation.levels import LevelPredictions
from monai_bundle.training.evaluation.metrics import (
    CALIBRATION_BIN_COUNT,
    Predictions,
    assign_calibration_bins,
)
from monai_bundle.training.evaluation.tables import format_metric
from monai_bundle.training.evaluation.validation import Evaluation

_LEVEL_STYLES = {"patient": ("#0072B2", "-", "o"), "image": ("#D55E00", "--", "s")}
_ROC_POINT_COUNT = 1001


def draw_figures(evaluation: Evaluation, repeats: Sequence[LevelPredictions]) -> dict[str, Figure]:
    """Return the ROC curves, calibration curves and confusion matrices, by file stem."""
    return {
        "roc": _draw_roc_curves(evaluation, repeats),
        "calibration": _draw_calibration_curves(evaluation, repeats),
        "confusion": _draw_confusion_matrices(evaluation, repeats),
    }


def _draw_roc_curves(evaluation: Evaluation, repeats: Sequence[LevelPredictions]) -> Figure:
    """Draw the vertical average of the repeats' curves, whose area is the mean AUC."""
    figure, axes = _create_unit_axes("1 \N{MINUS SIGN} specificity", "Sensitivity")
    grid = np.linspace(0, 1, _ROC_POINT_COUNT)
    for level, (colour, line_style, _) in _LEVEL_STYLES.items():
        metrics = getattr(evaluation, level)
        if metrics.auc is None:
            continue
        cases = (_select_assessed(getattr(repeat, level)) for repeat in repeats)
        curves = [
            np.interp(grid, *roc_curve(each.is_positive, each.ranking_scores)[:2])
            for each in cases
            if len(set(each.is_positive)) == 2
        ]
        label = f"{_get_title(evaluation, level)}: AUC {format_metric(metrics, 'auc')}"
        sensitivities = [0, *np.mean(curves, axis=0)]
        axes.plot([0, *grid], sensitivities, color=colour, linestyle=line_style, label=label)
    _add_legend(figure, f"95% CI in brackets{_format_repeats('mean of', repeats)}")
    return figure


def _draw_calibration_curves(evaluation: Evaluation, repeats: Sequence[LevelPredictions]) -> Figure:
    """Draw the pooled repeats. An error bar counts each patient once."""
    figure, axes = _create_unit_axes("Predicted probability", "Observed fraction positive")
    for level, (colour, line_style, marker) in _LEVEL_STYLES.items():
        cases = [_select_assessed(getattr(repeat, level)) for repeat in repeats]
        probabilities, labels, group_ids = (
            np.concatenate([getattr(each, name) for each in cases])
            for name in ("probabilities", "is_positive", "group_ids")
        )
        if not len(labels):
            continue
        bins = assign_calibration_bins(probabilities)
        masks = [bins == index for index in np.unique(bins)]
        predicted = [probabilities[mask].mean() for mask in masks]
        observed = [labels[mask].mean() for mask in masks]
        brier = getattr(evaluation, level).brier
        label = f"{_get_title(evaluation, level)}: Brier score {brier:.3f}"
        axes.plot(predicted, observed, marker + line_style, color=colour, ms=4, label=label)
        if level == "patient":
            for x, y, mask in zip(predicted, observed, masks, strict=True):
                count = min(mask.sum() / len(repeats), len(set(group_ids[mask])))
                axes.vlines(x, *compute_wilson_interval(y, count), color=colour, linewidth=0.8)
    pooling = _format_repeats("pooled over", repeats)
    _add_legend(figure, f"{CALIBRATION_BIN_COUNT} bins, with 95% CI{pooling}")
    return figure


def _draw_confusion_matrices(evaluation: Evaluation, repeats: Sequence[LevelPredictions]) -> Figure:
    """Draw the first repeat, so that the counts are whole."""
    figure = Figure((7.2, 2.2), layout="constrained")
    for axes, level in zip(figure.subplots(1, 2), _LEVEL_STYLES, strict=True):
        outcomes = getattr(repeats[0], level).count_outcomes()
        counts = np.array(list(outcomes.values())).T
        # Unlike imshow, this stays a vector graphic.
        axes.pcolor(counts, cmap="Blues", vmin=0, vmax=1.7 * max(counts.max(), 1), ec="white")
        suffix = f", shuffle 1 of {len(repeats)}" if len(repeats) > 1 else ""
        axes.set_title(f"{_get_title(evaluation, level)} (n = {counts.sum()}){suffix}", size=9)
        names = [outcome.replace("_", "\n").capitalize() for outcome in outcomes]
        axes.set_xticks(np.arange(len(names)) + 0.5, names)
        axes.set_yticks([0.5, 1.5], ["Positive", "Negative"])
        axes.set_xlabel("Model's result", size=8)
        axes.set_ylabel("Reference standard", size=8)
        axes.tick_params(length=0, labelsize=7)
        axes.invert_yaxis()
        for (row, column), count in np.ndenumerate(counts):
            axes.text(column + 0.5, row + 0.5, str(count), ha="center", va="center")
    return figure


def _create_unit_axes(x_label: str, y_label: str) -> tuple[Figure, Axes]:
    figure = Figure((3.5, 4.1), layout="constrained")
    axes = figure.add_subplot(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), aspect="equal")
    axes.set_xlabel(x_label, size=9)
    axes.set_ylabel(y_label, size=9)
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.plot([0, 1], [0, 1], ":", color="grey", linewidth=0.8)
    return figure, axes


def _add_legend(figure: Figure, title: str) -> None:
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(
        handles,
        labels,
        loc="outside lower center",
        title=title if handles else "Too few cases were assessed",
        fontsize=8,
        title_fontsize=7,
        frameon=False,
    )


def _select_assessed(predictions: Predictions) -> Predictions:
    return predictions.select_cases(predictions.is_assessed)


def _get_title(evaluation: Evaluation, level: str) -> str:
    return evaluation.case_name.capitalize() if level == "patient" else "Images"


def _format_repeats(prefix: str, repeats: Sequence[LevelPredictions]) -> str:
    return f"; {prefix} {len(repeats)} shuffles" if len(repeats) > 1 else ""
