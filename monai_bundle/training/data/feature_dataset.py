"""Labelled frames with the features that one backbone extracts from them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import torch

from monai_bundle.core.constants import REGION_COUNT
from monai_bundle.core.progress import ProgressCallback, ignore_progress
from monai_bundle.core.threads import map_in_threads
from monai_bundle.inference.frame_classifier import FrameClassifier, load_shipped_classifier
from monai_bundle.inference.frame_encoder import FrameEncoder
from monai_bundle.inference.graphs import OnnxFeatureExtractor, export_feature_extractor
from monai_bundle.inference.loading import build_preprocessing
from monai_bundle.inference.network import FeatureExtractor
from monai_bundle.inference.scope import Scope
from monai_bundle.training.data.disk_array import DiskArray
from monai_bundle.training.data.duplicates import find_duplicates, group_patients
from monai_bundle.training.data.frame_records import (
    FrameReader,
    FrameRecord,
    FrameSummary,
    apply_scope,
)
from monai_bundle.training.data.labelled_image import NORMAL_LABEL, OTHER_LABEL, LabelledImage

_FRAMES_PER_BATCH = 16


class FeatureDataset:
    """One record per frame. Rejected frames are included: they lower the assessed fraction.

    `in_scope`, `is_other`, `is_positive`, `is_usable` and `patient_ids` have shape (n_frames,), and
    `region_labels` has shape (n_frames, REGION_COUNT). `indices` always refer to `records`. With
    `frame_encoder`, a region's features are its flattened map followed by its frame's features.
    """

    def __init__(
        self,
        images: Sequence[LabelledImage],
        feature_extractor: FeatureExtractor,
        scope: Scope,
        *,
        frame_classifier: FrameClassifier | None = None,
        frame_encoder: FrameEncoder | None = None,
        progress: ProgressCallback = ignore_progress,
    ) -> None:
        self.images = images
        self.feature_extractor = feature_extractor
        self.scope = scope
        self.frame_encoder = frame_encoder
        records: list[FrameRecord] = []
        self._feature_maps = DiskArray(feature_extractor.feature_count)
        onnx_extractor = OnnxFeatureExtractor(*export_feature_extractor(feature_extractor))
        preprocessing = build_preprocessing(
            frame_classifier or load_shipped_classifier(), scope, whole_frame=bool(frame_encoder)
        )
        reader = FrameReader(preprocessing, onnx_extractor, frame_encoder)
        extracted = map_in_threads(reader.read_frames, images)
        for frames, _ in zip(extracted, progress(images, "Reading images"), strict=True):
            for record, feature_maps in frames:
                if feature_maps is not None:
                    self._feature_maps.write_rows(len(records) * REGION_COUNT, feature_maps)
                records.append(record)
        self.records = apply_scope(records, scope)

        labels = np.array([record.image.label for record in self.records])
        self.in_scope = np.array([record.in_scope for record in self.records])
        self.is_other = labels == OTHER_LABEL
        self.is_positive = ~self.is_other & (labels != NORMAL_LABEL)
        self.is_usable = np.array([record.summary is not None for record in self.records])
        self.region_labels = np.array(
            [
                record.summary.region_labels if record.summary else [is_positive] * REGION_COUNT
                for record, is_positive in zip(self.records, self.is_positive, strict=True)
            ]
        )
        patients = [record.image.patient for record in self.records]
        self.patient_ids = np.unique(patients, return_inverse=True)[1]

    def __len__(self) -> int:
        return len(self.records)

    def get_summaries(self, indices: np.ndarray) -> list[FrameSummary]:
        """Return the summaries of the usable frames among `indices`, in that order."""
        return [summary for index in indices if (summary := self.records[index].summary)]

    def count_out_of_scope(self) -> dict[str, int]:
        """Return the number of frames of each site or light mode out of scope, largest first."""
        reasons = (str(record.rejection_reason) for record in self.records if not record.in_scope)
        return dict(Counter(reasons).most_common())

    def read_region_maps(self, indices: np.ndarray, region_indices: np.ndarray) -> torch.Tensor:
        """Return the features of each (frame, region) pair, of shape (n_pairs, n_features)."""
        return self._read_features(indices, region_indices, 1)

    def iter_frame_maps(self, indices: np.ndarray) -> Iterator[torch.Tensor]:
        """Yield the frames' features in batches of shape (n_frames * REGION_COUNT, n_features)."""
        for offset in range(0, len(indices), _FRAMES_PER_BATCH):
            yield self._read_features(indices[offset : offset + _FRAMES_PER_BATCH], 0, REGION_COUNT)

    @cached_property
    def duplicates(self) -> list[tuple[int, int]]:
        """Index pairs of frames that show the same image under different patients."""
        indices = np.flatnonzero(self.is_usable)
        thumbnails = np.array([summary.thumbnail for summary in self.get_summaries(indices)])
        pairs = find_duplicates(thumbnails, self.patient_ids[indices])
        return [(indices[first], indices[second]) for first, second in pairs]

    @cached_property
    def group_ids(self) -> np.ndarray:
        """Each frame's unit of splitting: its patient, merged with those who share a duplicate."""
        return group_patients(self.patient_ids, self.duplicates)

    def _read_features(
        self, indices: np.ndarray, first_regions: np.ndarray | int, region_count: int
    ) -> torch.Tensor:
        rows = self._feature_maps.read_rows(indices * REGION_COUNT + first_regions, region_count)
        features = torch.from_numpy(rows).float()
        if self.frame_encoder is None:
            return features
        frame_features = np.array([each.frame_features for each in self.get_summaries(indices)])
        return torch.cat([features, torch.from_numpy(frame_features.repeat(region_count, 0))], 1)
