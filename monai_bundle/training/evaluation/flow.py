"""Counting the cases that were included and excluded, as a STARD diagram needs them."""

from collections import Counter
from collections.abc import Mapping

import numpy as np
from pydantic import BaseModel

from monai_bundle.core.results import FrameResult, Outcome
from monai_bundle.training.data.feature_dataset import FeatureDataset
from monai_bundle.training.estimators.exams import read_exam_keys
from monai_bundle.training.evaluation.levels import LevelPredictions

OTHER_LABEL_REASON = "labelled other"
TOO_FEW_FRAMES_REASON = "too few frames were assessed"
_OUTLIER_REASON = "unlike the model's training images"


class CaseFlow(BaseModel):
    """Whole counts, from the first repeat. `exams` is the sum of `exclusions` and `outcomes`."""

    exams: int
    """Including the sheet rows that matched no exam."""
    exclusions: dict[str, int]
    patients: int
    """The number of patients with an exam in `outcomes`."""
    outcomes: dict[Outcome, tuple[int, int]]
    """The numbers of exams that are labelled positive and negative."""
    frames: int
    frame_exclusions: dict[str, int]
    """By reason. The remaining frames were assessed."""


def count_case_flow(
    dataset: FeatureDataset, predictions: LevelPredictions, exclusions: Mapping[str, int]
) -> CaseFlow:
    """Return the flow of one repeat, after the `exclusions` that preceded reading any frame."""
    exam_count = len(set(read_exam_keys(dataset)))
    unlabelled = {f"every frame is {OTHER_LABEL_REASON}": exam_count - len(predictions.exams.keys)}
    # A decoder's message can name a file, and would give each frame a reason of its own.
    unreadable = str(FrameResult.from_read_error("").display_reason)
    frame_reasons = Counter(
        unreadable if reason.startswith(unreadable) else reason
        for reason in list_frame_exclusions(dataset, predictions)
        if reason
    )
    return CaseFlow(
        exams=exam_count + sum(exclusions.values()),
        exclusions=Counter(exclusions) + Counter(unlabelled),
        patients=len({key.patient for key in predictions.exams.keys}),
        outcomes=predictions.patient.count_outcomes(),
        frames=len(dataset),
        frame_exclusions=dict(frame_reasons.most_common()),
    )


def list_frame_exclusions(dataset: FeatureDataset, predictions: LevelPredictions) -> list[str]:
    """Return why each frame is not among the assessed images, or "" if it is."""
    is_assessed = np.zeros(len(dataset), bool)
    is_assessed[predictions.image_indices] = predictions.image.is_assessed
    return [
        OTHER_LABEL_REASON
        if dataset.is_other[index]
        else record.rejection_reason or ("" if is_assessed[index] else _OUTLIER_REASON)
        for index, record in enumerate(dataset.records)
    ]
