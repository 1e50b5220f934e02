"""Selects the few frames that a report shows or cites."""

from collections import Counter
from collections.abc import Iterable

from monai_bundle.core.anatomy import Site
from monai_bundle.core.results import Outcome
from plugin.core.annotations import LabelClass
from plugin.reports.report_data import NamedFrame, ReportData

MAX_KEY_FRAMES = 6


def select_key_frames(report_data: ReportData) -> list[NamedFrame]:
    """Return at most MAX_KEY_FRAMES frames, grouped by site."""
    return sort_by_site(rank_key_frames(report_data)[:MAX_KEY_FRAMES])


def rank_key_frames(report_data: ReportData) -> list[NamedFrame]:
    """Return every frame that can be a key frame, the best first.

    The reviewer's positive frames lead. The sites then alternate, each with its most probable
    frame first, so that a negative result shows its weakest evidence.
    """
    distinct_names = {frame.name for frame in report_data.distinct_frames}
    candidates = [
        frame
        for frame in report_data.frames
        if report_data.is_in_scope(frame)
        and frame.result.readable
        and frame.label.mark not in (LabelClass.OTHER, LabelClass.UNUSABLE)
        and (
            frame.is_labelled_positive
            or (frame.result.probability is not None and frame.name in distinct_names)
        )
    ]
    candidates.sort(key=lambda frame: -(frame.result.probability or 0))
    counts: Counter[tuple[int, Site | None]] = Counter()
    ranks = {}
    for frame in candidates:
        priority = 0 if frame.is_labelled_positive else 2 if frame.label.mark else 1
        counts[priority, frame.site] += 1
        ranks[frame.name] = priority, counts[priority, frame.site]
    return sorted(candidates, key=lambda frame: ranks[frame.name])


def sort_by_site(frames: Iterable[NamedFrame]) -> list[NamedFrame]:
    """Return `frames` in the order of Site, with those of no known site last."""
    return sorted(frames, key=lambda frame: [*Site, None].index(frame.site))


def is_illustration(report_data: ReportData, frame: NamedFrame) -> bool:
    """Return whether the result states the finding, and `frame` shows it."""
    return report_data.outcome is Outcome.POSITIVE and (
        frame.is_labelled_positive or report_data.is_model_finding_upheld(frame)
    )
