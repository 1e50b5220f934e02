"""Grouping a dataset's frames into exams, each of which the service would conclude separately."""

import math
from collections import defaultdict
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from monai_bundle.core.anatomy import Site
from monai_bundle.frames.capture_order import read_capture_positions
from monai_bundle.inference.decisions import DecisionConfig
from monai_bundle.training.data.feature_dataset import FeatureDataset


class ExamKey(NamedTuple):
    """Identifies an exam, also between evaluations."""

    patient: str
    exam: str
    """`LabelledImage.exam` and the Study Instance UID, as far as they are known."""


class EvaluatedFrame(NamedTuple):
    """What one frame contributes to its exam's result."""

    probability: float | None
    site: Site | None
    in_scope: bool


_exam_key_cache: WeakKeyDictionary[FeatureDataset, list[ExamKey]] = WeakKeyDictionary()


def read_exam_keys(dataset: FeatureDataset) -> list[ExamKey]:
    """Return each frame's exam. The files' headers are read once for each dataset."""
    if dataset not in _exam_key_cache:
        images = [record.image for record in dataset.records]
        uids = {
            path: position.study
            for path, position in read_capture_positions(image.path for image in images).items()
            if position.study != str(path.parent)
        }
        _exam_key_cache[dataset] = [
            ExamKey(image.patient, f"{image.exam} {uids.get(image.path, '')}".strip())
            for image in images
        ]
    return _exam_key_cache[dataset]


class ExamGrouping:
    """The frames at `indices` as exams, each of which is positive if any of its frames is.

    As in the service, an exam includes frames labelled `other`, and exact copies count once. Exams
    with no other label are omitted. `keys`, `first_indices` (of a labelled frame in the dataset),
    `is_positive` and `group_ids` have the length n_exams.
    """

    def __init__(self, dataset: FeatureDataset, indices: np.ndarray) -> None:
        self._records = [dataset.records[index] for index in indices]
        frame_keys = read_exam_keys(dataset)
        positions: dict[ExamKey, list[int]] = defaultdict(list)  # in `indices`
        for position, index in enumerate(indices):
            positions[frame_keys[index]].append(position)
        labelled_indices = {
            key: indices[exam][~dataset.is_other[indices[exam]]] for key, exam in positions.items()
        }
        self.keys = sorted(key for key, exam in labelled_indices.items() if len(exam))
        self._distinct_positions = [
            list({self._records[i].frame_digest or i: i for i in positions[key]}.values())
            for key in self.keys
        ]
        self.first_indices = np.array([labelled_indices[key][0] for key in self.keys], int)
        self.is_positive = np.array(
            [dataset.is_positive[labelled_indices[key]].any() for key in self.keys], bool
        )
        self.group_ids = dataset.group_ids[self.first_indices]

    def compute_scores(self, config: DecisionConfig, probabilities: np.ndarray) -> np.ndarray:
        """Return log-odds of shape (n_exams,), given frame probabilities of shape (n_indices,).

        In both, NaN means not assessable.
        """
        exams = self.split_frames(probabilities)
        return np.array([config.compute_study_score(exam) for exam in exams], float)

    def split_frames(self, probabilities: np.ndarray) -> list[list[EvaluatedFrame]]:
        """Return each exam's distinct frames, given probabilities with NaN for rejected ones."""
        frames = [
            EvaluatedFrame(
                None if math.isnan(probability) else probability,
                record.classification.site if record.classification else None,
                record.in_scope,
            )
            for record, probability in zip(self._records, probabilities.tolist(), strict=True)
        ]
        return [[frames[position] for position in exam] for exam in self._distinct_positions]
