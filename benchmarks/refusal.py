"""Which frames and studies an atrophy bundle assesses, and how well it names their sites.

    python -m benchmarks.refusal DATA

The bundle is trained on half the exams of zju-gastric. Its labels are arbitrary, because only its
filters are measured. The real frames are from other centres.
"""

import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import batched
from pathlib import Path

from monai_bundle.core.anatomy import STOMACH_PARTS, Site
from monai_bundle.core.results import Outcome, ScoredFrame
from monai_bundle.frames.capture_order import read_capture_positions
from monai_bundle.frames.loader import load_frame
from monai_bundle.inference.procedure import resolve_sites
from monai_bundle.inference.scorer import Scorer
from plugin.cli.output import print_table
from testkit import frame_sets

COLONOSCOPY_FRAME_COUNT = 10


def format_fraction(count: int, total: int) -> str:
    return f"{count} of {total} ({count / total:.0%})"


def has_result(scorer: Scorer, frames: Sequence[ScoredFrame]) -> bool:
    classifications = resolve_sites([frame.classification for frame in frames])
    results = [
        scorer.scope.apply(frame.result, classification)
        for frame, classification in zip(frames, classifications, strict=True)
    ]
    return scorer.decision_config.classify_study(results).outcome is not Outcome.NOT_ASSESSABLE


def iter_frame_rows(
    scorer: Scorer, data_directory: Path, scores: dict[Path, ScoredFrame]
) -> Iterator[tuple[str, str, str]]:
    """Yield (frames, fraction assessed, commonest reasons), and add the real frames to `scores`."""

    def build_row(name: str, frames: Sequence[ScoredFrame]) -> tuple[str, str, str]:
        reasons = Counter(scorer.scope.apply(*frame).reason for frame in frames)
        assessed_count = reasons.pop(None, 0)
        summary = "; ".join(f"{reason[:24]} {count}" for reason, count in reasons.most_common(4))
        return name, format_fraction(assessed_count, len(frames)), summary

    for category, paths_by_set in frame_sets.list_real_frames(data_directory).items():
        all_paths = [path for paths in paths_by_set.values() for path in paths]
        scored_frames = frame_sets.score_pixels(scorer, map(load_frame, all_paths))
        scores.update(zip(all_paths, scored_frames, strict=True))
        yield build_row(category, scored_frames)
        for name, paths in paths_by_set.items():
            yield build_row(f"  {name}", [scores[path] for path in paths])
    for name, degrade in frame_sets.DEGRADATIONS.items():
        frames = frame_sets.iter_degraded_frames(data_directory, degrade, step=16)
        yield build_row(name, frame_sets.score_pixels(scorer, frames))
    frames = frame_sets.iter_non_endoscopic_frames(data_directory)
    yield build_row("not endoscopy", frame_sets.score_pixels(scorer, frames))


def iter_study_rows(
    scorer: Scorer, data_directory: Path, scores: dict[Path, ScoredFrame]
) -> Iterator[tuple[str, str]]:
    """Yield (measure, fraction) for whole studies, and for antrum against corpus."""

    def get_frames(paths: Sequence[Path]) -> list[ScoredFrame]:
        return [scores.get(path) or scorer.score_frames(path)[0][1] for path in paths]

    patterns = [f"whole-exams/exam-{name}/*" for name in "ab"]
    patterns += [f"egid/images/{name}-*" for name in ("018", "005", "004", "007", "009", "010")]
    gastroscopies = [
        get_frames(list(read_capture_positions(data_directory.glob(pattern))))
        for pattern in patterns
    ]
    colonoscopies = [
        get_frames(paths)
        for all_paths in frame_sets.list_real_frames(data_directory)["colon"].values()
        for paths in batched(all_paths, COLONOSCOPY_FRAME_COUNT, strict=False)
        if len(paths) == COLONOSCOPY_FRAME_COUNT
    ]
    for name, studies in (("gastroscopies", gastroscopies), ("colonoscopies", colonoscopies)):
        result_count = sum(has_result(scorer, frames) for frames in studies)
        yield f"{name} with a result", format_fraction(result_count, len(studies))

    expected_sites = {
        path: site
        for site, digits in ((Site.ANTRUM, "16"), (Site.CORPUS, "2345"))
        for path in frame_sets.list_labelled_paths(
            data_directory,
            "gastrohun/labels.csv",
            site=[wall + digit for wall in "AGLP" for digit in digits],
        )
    }
    for site, view in ((Site.ANTRUM, "pylorus"), (Site.CORPUS, "retroflex-stomach")):
        expected_sites |= dict.fromkeys(data_directory.glob(f"gi-views/{view}/*"), site)
    is_correct = [
        classification.upper_site is site
        for path, site in expected_sites.items()
        if (classification := scores[path].classification)
        and classification.upper_site in STOMACH_PARTS
    ]
    yield "antrum or corpus named", format_fraction(len(is_correct), len(expected_sites))
    yield "of those, correct", format_fraction(sum(is_correct), len(is_correct))


def main(data_directory: Path) -> None:
    scores: dict[Path, ScoredFrame] = {}
    with tempfile.TemporaryDirectory() as directory:
        scorer = frame_sets.train_white_light_scorer(data_directory, Path(directory, "bundle"))
    print_table(("frames", "assessed", "reasons"), iter_frame_rows(scorer, data_directory, scores))
    print_table(("measure", "result"), iter_study_rows(scorer, data_directory, scores))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
