"""The text about single frames: captions, the reviewer's labels, and what was not assessed."""

from collections import Counter

from plugin.core.annotations import LabelClass
from plugin.reports.report_data import NamedFrame, ReportData
from plugin.reports.wording import format_count, format_finding_name, format_percent

_EXCLUDED_BY_ROUTING = "left out by routing as not a gastroscopy"
_MAX_LISTED_NAMES = 6


def format_caption(report_data: ReportData, frame: NamedFrame) -> str:
    """Return the frame's name and site, with the reviewer's label or else the model's result."""
    result = frame.result
    if frame.label.mark:
        description = f"{_format_label_class(report_data, frame.label.mark)}, by the reviewer"
    elif frame.is_labelled_positive:
        description = f"{format_finding_name(report_data)}, outlined by the reviewer"
    elif result.probability is None:
        description = f"not assessed, {result.display_reason}"
    else:
        description = f"{result.outcome} ({format_percent(result.probability)})"
        if report_data.signature:
            description = f"the model said {description}"
    title = f"{frame.name}, {frame.site}" if frame.site else frame.name
    return f"{title}: {description}"


def format_label_lines(report_data: ReportData) -> list[str]:
    """Return one line for each type of label that the signing reviewer gave."""
    frames = report_data.frames
    names_by_title = {
        f"Marked by the reviewer as {_format_label_class(report_data, label_class)}": [
            frame.name for frame in frames if frame.label.mark is label_class
        ]
        for label_class in LabelClass
    } | {
        "With regions corrected by the reviewer": [
            frame.name for frame in frames if frame.label.regions
        ],
        "With the site corrected by the reviewer": [
            f"{frame.name} ({frame.label.site})" for frame in frames if frame.label.site
        ],
    }
    return [f"{title}: {_format_names(names)}." for title, names in names_by_title.items() if names]


def format_unassessed_lines(report_data: ReportData) -> list[str]:
    """Return one line for each reason that images were not assessed, the most frequent first."""
    return [
        f"{_format_unassessed_title(report_data)}: {phrase}."
        for phrase in _format_unassessed_counts(report_data)
    ]


def format_unassessed_summary(report_data: ReportData) -> str | None:
    """Return the counts of `format_unassessed_lines` as one sentence, or None if there are none."""
    phrases = _format_unassessed_counts(report_data)
    return f"{_format_unassessed_title(report_data)}: {'; '.join(phrases)}." if phrases else None


def _format_unassessed_title(report_data: ReportData) -> str:
    return "Not assessed by the model" if report_data.signature else "Not assessed"


def _format_unassessed_counts(report_data: ReportData) -> list[str]:
    counts = Counter(
        frame.result.display_reason
        for frame in report_data.distinct_frames
        if frame.result.probability is None
    )
    counts.update(_EXCLUDED_BY_ROUTING for source in report_data.sources if not source.results)
    return [f"{reason}, {format_count(count, 'image')}" for reason, count in counts.most_common()]


def _format_names(names: list[str]) -> str:
    listed = "; ".join(names[:_MAX_LISTED_NAMES])
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return f"{listed}; and {omitted_count} more" if omitted_count > 0 else listed


def _format_label_class(report_data: ReportData, label_class: LabelClass) -> str:
    return {
        LabelClass.POSITIVE: format_finding_name(report_data),
        LabelClass.NEGATIVE: f"no {format_finding_name(report_data)}",
        LabelClass.OTHER: "another view",
        LabelClass.UNUSABLE: "unusable",
    }[label_class]
