"""Scoring one file with the components of inference.json, without MONAI's engine."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from monai.transforms import Compose

from monai_bundle.core.constants import FRAME_FEATURE_COUNT, REGION_COUNT, REGION_SIZE
from monai_bundle.core.results import FrameResult, ScoredFrame
from monai_bundle.frames.pixels import Pixels
from monai_bundle.frames.preprocessing import PreprocessedFrame, RejectedFrame
from monai_bundle.inference.decisions import DecisionConfig
from monai_bundle.inference.graphs import OnnxNetwork
from monai_bundle.inference.inferer import RegionInferer
from monai_bundle.inference.postprocessing import ScoreFramesd
from monai_bundle.inference.scope import Scope
from monai_bundle.inference.transforms import apply_transforms


class ScoredImage(NamedTuple):
    """The frames of a file, and the scores of those sampled. An unreadable file has one score."""

    frames: list[PreprocessedFrame | RejectedFrame]
    """As from `preprocess_file`."""
    scores: list[ScoredFrame]


@dataclass(frozen=True)
class Scorer:
    """Computes frame results. It has no mutable state, so threads can share one."""

    preprocessing: Compose
    inferer: RegionInferer
    network: OnnxNetwork
    scoring: ScoreFramesd

    @property
    def scope(self) -> Scope:
        return self.scoring.scope

    @property
    def decision_config(self) -> DecisionConfig:
        return self.scoring.decision_config

    def score_image(self, source: Path | Pixels) -> ScoredImage:
        """Return the frames and scores of a file, or of one RGB array."""
        sample = apply_transforms(self.preprocessing, {"image": source})
        sample["pred"] = self.inferer(sample["image"], self.network)
        return ScoredImage(sample["image_candidates"], self.scoring(sample)["scored_frames"])

    def score_file(self, path: Path) -> list[FrameResult]:
        """Return a result for each selected frame judged alone, or one for an unreadable file."""
        return [self.scope.apply(*score) for score in self.score_image(path).scores]

    def score_frames(self, path: Path) -> list[tuple[str | None, ScoredFrame]]:
        """Return each selected frame's pixel hash and score. An unreadable file has no hash."""
        frames, scores = self.score_image(path)
        digests = {frame.number: frame.digest for frame in frames}
        return [(digests.get(score.result.frame), score) for score in scores]

    def warm_up(self) -> None:
        """Run the graphs on blank regions, so that a faulty model fails before any image does."""
        regions = torch.zeros(REGION_COUNT, 3, REGION_SIZE, REGION_SIZE, dtype=torch.uint8)
        self.network(regions, torch.zeros(FRAME_FEATURE_COUNT))
