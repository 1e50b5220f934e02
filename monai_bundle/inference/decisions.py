"""Converting scores to probabilities and outcomes, for evaluation and the service alike."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Protocol, Self

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field

from monai_bundle.core.anatomy import STOMACH_SITES, Site
from monai_bundle.core.results import Outcome, SiteResult, StudyResult
from monai_bundle.core.stored_schema import StoredSchema
from monai_bundle.inference.scope import Scope

MIN_SITE_FRAMES = 2
"""The number of assessed frames that a site's own result needs."""

_MAX_LOG_ODDS = 6.0  # no data set of a realistic size supports more certainty than 1 in 400


class FrameEvidence(Protocol):
    """The fields of a FrameResult that a study's result depends on."""

    @property
    def probability(self) -> float | None: ...
    @property
    def site(self) -> Site | None: ...
    @property
    def in_scope(self) -> bool: ...


class CalibratedThresholds(StoredSchema, frozen=True):
    """Platt scaling of a log-odds score, and the probability thresholds. Defaults are unfitted."""

    calibrated: bool = False
    slope: float = 1.0
    offset: float = 0.0
    negative_below: float = 0.35
    positive_above: float = 0.65

    @property
    def binary_threshold(self) -> float:
        """The threshold of binary metrics: 0.5, or the operating point if one was chosen."""
        return min(max(0.5, self.negative_below), self.positive_above)

    def apply_operating_point(self, threshold: float) -> Self:
        """Return a copy that decides at `threshold`, with no indeterminate range."""
        return self.model_copy(update={"negative_below": threshold, "positive_above": threshold})

    def compute_probability(self, score: ArrayLike) -> np.ndarray:
        """Return the probability for each log-odds in `score`, with the same shape."""
        log_odds = self.slope * np.asarray(score, np.float64) + self.offset
        return np.asarray(1 / (1 + np.exp(-log_odds.clip(-_MAX_LOG_ODDS, _MAX_LOG_ODDS))))

    def is_indeterminate(self, probability: ArrayLike) -> np.ndarray:
        """Return whether each probability is between the thresholds, inclusive, or is NaN."""
        values = np.asarray(probability)
        return ~((values < self.negative_below) | (values > self.positive_above))

    def classify_probability(self, probability: float) -> Outcome:
        """Return POSITIVE, NEGATIVE or INDETERMINATE."""
        if self.is_indeterminate(probability):
            return Outcome.INDETERMINATE
        return Outcome.POSITIVE if probability > self.positive_above else Outcome.NEGATIVE


class DecisionConfig(StoredSchema, frozen=True):
    """The thresholds for each level, and the conditions for a study's outcome."""

    region: CalibratedThresholds = CalibratedThresholds()
    image: CalibratedThresholds = CalibratedThresholds()
    study: CalibratedThresholds = CalibratedThresholds()
    min_frames: int = 3
    """The number of assessed frames that a study needs."""
    min_assessed_fraction: float = Field(
        default=0.25, validation_alias="min_share", serialization_alias="min_share"
    )
    """The fraction of a study's frames in scope that must be assessed."""
    patchy_fraction: float = Field(
        default=0.2, validation_alias="patchy_share", serialization_alias="patchy_share"
    )
    """A study is not negative if this fraction of assessed frames, and at least 2, are positive."""
    result_sites: tuple[Site, ...] = ()
    """The sites that get a result of their own."""
    requires_antrum: bool = False
    """Whether a negative study needs an assessed frame of the antrum, where atrophy starts."""

    def apply_scope(self, scope: Scope, *, is_atrophy: bool) -> Self:
        """Return a copy with the rules by site for a finding within `scope`."""
        sites = scope.stomach_parts
        return self.model_copy(
            update={"result_sites": sites, "requires_antrum": bool(sites) and is_atrophy}
        )

    def compute_image_probability(self, region_scores: np.ndarray) -> np.ndarray:
        """Return probabilities of shape (...) for log-odds of shape (..., n_regions)."""
        return self.image.compute_probability(compute_image_score(region_scores))

    def get_required_frame_count(self, in_scope_count: int) -> int:
        """Return the number of assessed frames that a study with `in_scope_count` frames needs."""
        return max(self.min_frames, math.ceil(self.min_assessed_fraction * in_scope_count))

    def compute_study_score(self, frames: Sequence[FrameEvidence]) -> float | None:
        """Return the study's log-odds, or None if too few of its frames were assessed.

        It is the highest mean probability, of all frames or of one site's. Unlike a maximum over
        frames, that neither grows with the frame count nor depends on a single frame.
        """
        assessed = _get_probabilities(frames)
        if len(assessed) < self.get_required_frame_count(sum(frame.in_scope for frame in frames)):
            return None
        by_site = (_get_probabilities(frames, site) for site in self.result_sites)
        groups = [assessed, *(group for group in by_site if len(group) >= MIN_SITE_FRAMES)]
        return max(map(_compute_mean_log_odds, groups))

    def classify_study(self, frames: Sequence[FrameEvidence]) -> StudyResult:
        """Return the result for a study's distinct `frames`, and for each of `result_sites`."""
        score = self.compute_study_score(frames)
        assessed = _get_probabilities(frames)
        outcome, probability = self._classify_group(score, assessed)
        if outcome is Outcome.NEGATIVE and self._has_local_finding(frames):
            outcome = Outcome.INDETERMINATE
        antrum_missing = (
            outcome is Outcome.NEGATIVE
            and self.requires_antrum
            and not _get_probabilities(frames, Site.ANTRUM)
        )
        return StudyResult(
            outcome=Outcome.INDETERMINATE if antrum_missing else outcome,
            probability=probability,
            assessed=len(assessed),
            frames=len(frames),
            out_of_scope=sum(not frame.in_scope for frame in frames),
            sites={
                site: self._classify_site(frames, site, is_study_assessable=score is not None)
                for site in self.result_sites
            },
            antrum_missing=antrum_missing,
        )

    def _classify_site(
        self, frames: Sequence[FrameEvidence], site: Site, *, is_study_assessable: bool
    ) -> SiteResult:
        assessed = _get_probabilities(frames, site)
        is_assessable = is_study_assessable and len(assessed) >= MIN_SITE_FRAMES
        score = _compute_mean_log_odds(assessed) if is_assessable else None
        outcome, probability = self._classify_group(score, assessed)
        return SiteResult(
            outcome=outcome,
            probability=probability,
            assessed=len(assessed),
            frames=sum(frame.site is site and frame.in_scope for frame in frames),
        )

    def _classify_group(
        self, score: float | None, probabilities: list[float]
    ) -> tuple[Outcome, float | None]:
        """Return the outcome and probability of a study or site, given its frames' values."""
        if score is None:
            return Outcome.NOT_ASSESSABLE, None
        probability = float(self.study.compute_probability(score))
        outcome = self.study.classify_probability(probability)
        if outcome is Outcome.NEGATIVE and self._is_patchy(probabilities):
            outcome = Outcome.INDETERMINATE
        return outcome, probability

    def _has_local_finding(self, frames: Sequence[FrameEvidence]) -> bool:
        """Return whether one site's frames leave the finding open, though no mean does."""
        if not self.result_sites:
            return False
        lone_outcomes = {
            site: self.image.classify_probability(group[0])
            for site in self.result_sites
            if len(group := _get_probabilities(frames, site)) == 1
        }
        return (
            Outcome.POSITIVE in lone_outcomes.values()
            or (self.requires_antrum and lone_outcomes.get(Site.ANTRUM) is Outcome.INDETERMINATE)
            or any(self._is_patchy(_get_probabilities(frames, site)) for site in STOMACH_SITES)
        )

    def _is_patchy(self, probabilities: list[float]) -> bool:
        """A patchy finding has a low mean, but must not be reported as absent."""
        positive_count = sum(value > self.image.positive_above for value in probabilities)
        return positive_count >= max(2, self.patchy_fraction * len(probabilities))


def _get_probabilities(frames: Sequence[FrameEvidence], site: Site | None = None) -> list[float]:
    """Return the probabilities of the assessed frames of `site`, or of all sites if it is None."""
    return [
        frame.probability
        for frame in frames
        if frame.probability is not None and site in (None, frame.site)
    ]


def _compute_mean_log_odds(probabilities: list[float]) -> float:
    mean = fmean(probabilities)
    return math.log(mean / (1 - mean))


def compute_image_score(region_scores: np.ndarray) -> np.ndarray:
    """Return the mean clipped log-odds, of shape (...), for scores of shape (..., n_regions)."""
    return np.asarray(region_scores.clip(-_MAX_LOG_ODDS, _MAX_LOG_ODDS).mean(axis=-1))
