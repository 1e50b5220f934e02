"""The diagram of included and excluded cases, after STARD 2015."""

import textwrap
from collections.abc import Mapping

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from monai_bundle.core.results import Outcome
from monai_bundle.training.evaluation.flow import TOO_FEW_FRAMES_REASON, CaseFlow

# One unit is the height of a line of text.
_UNITS_PER_INCH = 6.4
_WIDTH = 46.0
_MAIN_X, _MAIN_WIDTH = 12.0, 18.0
_SIDE_X, _SIDE_WIDTH = 34.0, 23.0
_GAP = 1.0
_MAX_LINE_LENGTH = 52
_MAX_REASONS = 8


def draw_flow_diagram(flow: CaseFlow, repeat_count: int) -> Figure:
    """Return the diagram of exams, followed by that of frames."""
    figure = Figure()
    axes = figure.add_axes((0, 0, 1, 1))
    totals = {outcome: sum(counts) for outcome, counts in flow.outcomes.items()}
    included_count = sum(totals.values())
    not_assessable = totals.pop(Outcome.NOT_ASSESSABLE)

    y = _draw_main_box(axes, 0.5, ["Exams or sheet rows", f"n = {flow.exams}"])
    y = _draw_exclusion(axes, y, _format_exclusions(flow.exclusions))
    y = _draw_main_box(
        axes,
        y,
        ["Exams with a reference standard", f"n = {included_count}, patients: {flow.patients}"],
    )
    lines = [f"Not assessable (n = {not_assessable}): {TOO_FEW_FRAMES_REASON}"]
    y = _draw_exclusion(axes, y, lines + _format_labels(flow.outcomes[Outcome.NOT_ASSESSABLE]))
    y = _draw_main_box(axes, y, ["Exams assessed", f"n = {included_count - not_assessable}"])
    columns = (7.5, 23.0, 38.5)
    axes.plot([_MAIN_X, _MAIN_X], [y, y + _GAP], color="black", linewidth=0.8)
    axes.plot([columns[0], columns[-1]], [y + _GAP] * 2, color="black", linewidth=0.8)
    for x, (outcome, total) in zip(columns, totals.items(), strict=True):
        _draw_arrow(axes, (x, y + _GAP), (x, y + 2.5 * _GAP))
        lines = [f"Model {outcome} (n = {total})", *_format_labels(flow.outcomes[outcome])]
        bottom = _draw_box(axes, x, y + 2.5 * _GAP, 14, lines, is_list=True)

    y = _draw_main_box(axes, bottom + 2 * _GAP, ["Frames read", f"n = {flow.frames}"])
    y = _draw_exclusion(axes, y, _format_exclusions(flow.frame_exclusions))
    assessed_count = flow.frames - sum(flow.frame_exclusions.values())
    y = _draw_main_box(axes, y, ["Images assessed", f"n = {assessed_count}"])
    if repeat_count > 1:
        note = f"Counts are from shuffle 1 of {repeat_count}."
        axes.text(_WIDTH - 0.5, y, note, size=7, ha="right")
    axes.set(xlim=(0, _WIDTH), ylim=(y + 0.5, 0))
    axes.set_axis_off()
    figure.set_size_inches(_WIDTH / _UNITS_PER_INCH, (y + 0.5) / _UNITS_PER_INCH)
    return figure


def _format_exclusions(counts: Mapping[str, int]) -> list[str]:
    reasons = sorted(counts.items(), key=lambda item: -item[1])
    if remainder := reasons[_MAX_REASONS:]:
        reasons[_MAX_REASONS:] = [("other reasons", sum(count for _, count in remainder))]
    lines = [f"Excluded (n = {sum(counts.values())})"]
    for reason, count in reasons:
        lines += textwrap.wrap(f"\N{BULLET} {reason}: {count}", _MAX_LINE_LENGTH)
    return lines


def _format_labels(counts: tuple[int, int]) -> list[str]:
    return [f"Reference positive: {counts[0]}", f"Reference negative: {counts[1]}"]


def _draw_main_box(axes: Axes, top: float, lines: list[str]) -> float:
    return _draw_box(axes, _MAIN_X, top, _MAIN_WIDTH, lines, is_list=False)


def _draw_exclusion(axes: Axes, top: float, lines: list[str]) -> float:
    """Draw an arrow down from `top` with a branch to a box, and return the arrow's end."""
    bottom = _draw_box(axes, _SIDE_X, top + _GAP / 2, _SIDE_WIDTH, lines, is_list=True) + _GAP / 2
    middle = (top + bottom) / 2
    _draw_arrow(axes, (_MAIN_X, top), (_MAIN_X, bottom))
    _draw_arrow(axes, (_MAIN_X, middle), (_SIDE_X - _SIDE_WIDTH / 2, middle))
    return bottom


def _draw_box(
    axes: Axes, centre: float, top: float, width: float, lines: list[str], *, is_list: bool
) -> float:
    """Draw `lines` in a rectangle, and return its bottom."""
    left, height = centre - width / 2, len(lines) + 0.8
    axes.add_patch(Rectangle((left, top), width, height, fill=False, linewidth=0.8))
    x, alignment = (left + 0.6, "left") if is_list else (centre, "center")
    for index, line in enumerate(lines):
        axes.text(x, top + 1.15 + index, line, size=8, ha=alignment, parse_math=False)
    return top + height


def _draw_arrow(axes: Axes, start: tuple[float, float], end: tuple[float, float]) -> None:
    style = {"arrowstyle": "-|>", "color": "black", "linewidth": 0.8, "shrinkA": 0, "shrinkB": 0}
    axes.annotate("", end, start, arrowprops=style)
