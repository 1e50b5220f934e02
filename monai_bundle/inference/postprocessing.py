"""MONAI dictionary transforms from the network's output to each frame's result."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from monai.transforms import Transform

from monai_bundle.core.constants import REGION_COUNT
from monai_bundle.core.results import FrameResult, Outcome, Region, ScoredFrame
from monai_bundle.frames.preprocessing import PreprocessedFrame, RejectedFrame
from monai_bundle.inference.decisions import DecisionConfig
from monai_bundle.inference.manifest import Finding
from monai_bundle.inference.out_of_distribution import FrameDescriptor, OutOfDistributionFilter
from monai_bundle.inference.scope import Scope
from monai_bundle.inference.transforms import Sample

_OUTCOMES = (Outcome.NEGATIVE, Outcome.POSITIVE, Outcome.INDETERMINATE, Outcome.NOT_ASSESSABLE)
# A file's outcome is the first of these that one of its frames has.
_PRECEDENCE = (Outcome.POSITIVE, Outcome.INDETERMINATE, Outcome.NEGATIVE, Outcome.NOT_ASSESSABLE)


class ScoreFramesd(Transform):
    """Adds `scored_frames`: a ScoredFrame for each selected frame, or one for an unreadable file.

    It reads the inferer's output under `pred`, and what the preprocessing added for `image`.
    """

    def __init__(
        self,
        scope: Scope,
        distribution_filter: OutOfDistributionFilter,
        decision_config: DecisionConfig,
    ) -> None:
        self.scope = scope
        self.distribution_filter = distribution_filter
        self.decision_config = decision_config

    def __call__(self, data: Mapping[Any, Any]) -> Sample:
        return {**data, "scored_frames": list(self._score_frames(data))}

    def _score_frames(self, data: Mapping[Any, Any]) -> Iterator[ScoredFrame]:
        if error := data["image_error"]:
            yield ScoredFrame(FrameResult.from_read_error(error))
        outputs = dict(zip(data["image_indices"], np.asarray(data["pred"]), strict=True))
        frames = zip(data["image_frames"], data["image_classifications"], strict=True)
        for index, (frame, classification) in enumerate(frames):
            if isinstance(frame, RejectedFrame):
                result = FrameResult.from_rejection(frame.reason, frame.number)
            elif index in outputs:
                result = self._score_regions(frame, outputs[index])
            else:
                reason = str(self.scope.find_exclusion_reason(classification))
                result = FrameResult.from_rejection(reason, frame.number)
            yield ScoredFrame(result, classification)

    def _score_regions(self, frame: PreprocessedFrame, output: np.ndarray) -> FrameResult:
        scores = output[:REGION_COUNT, 0]
        descriptor = FrameDescriptor.from_features(frame.regions, frame.sharpness, output[:, 1:])
        if reason := self.distribution_filter.find_rejection_reason(descriptor, self.scope):
            return FrameResult.from_rejection(reason, frame.number)

        config = self.decision_config
        probability = float(config.compute_image_probability(scores))
        region_probabilities = config.region.compute_probability(scores).tolist()
        return FrameResult(
            frame=frame.number,
            outcome=config.image.classify_probability(probability),
            probability=probability,
            regions=tuple(
                Region(*bounding_box, region_probability)
                for bounding_box, region_probability in zip(
                    frame.bounding_boxes, region_probabilities, strict=True
                )
            ),
        )


class FormatPredictionsd(Transform):
    """Replaces the output of ScoreFramesd with JSON values, with each frame judged alone.

    `frames` holds the objects of `antrum predict --json`. For the frame that decides the file's
    outcome, `pred` is the outcome's index, and `prediction` follows MONAI Label's convention.
    """

    def __init__(self, scope: Scope, finding: Finding) -> None:
        self.scope = scope
        self.finding = finding

    def __call__(self, data: Mapping[Any, Any]) -> Sample:
        results = [self.scope.apply(*frame) for frame in data["scored_frames"]]
        decisive = min(
            results, key=lambda each: (_PRECEDENCE.index(each.outcome), -(each.probability or 0))
        )
        probability = decisive.probability or 0
        predictions = {
            Outcome.NEGATIVE: [{"idx": 0, "label": "normal", "score": 1 - probability}],
            Outcome.POSITIVE: [{"idx": 1, "label": self.finding.label, "score": probability}],
        }
        return {
            "frames": [result.to_json_values(data.get("image_path")) for result in results],
            "pred": np.float64(_OUTCOMES.index(decisive.outcome)),  # MONAI Label needs a `shape`
            "prediction": predictions.get(decisive.outcome, []),
            "skip_writer": True,  # MONAI Label then responds with this, and writes no mask
        }
