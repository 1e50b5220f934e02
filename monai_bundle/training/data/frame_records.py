"""Reading labelled images into one record per frame, with the service's filter."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
from monai.transforms import Compose

from monai_bundle.core.anatomy import FrameClassification
from monai_bundle.core.constants import REGION_COUNT
from monai_bundle.core.results import FrameResult
from monai_bundle.frames.capture_order import read_capture_positions
from monai_bundle.frames.pixels import Pixels
from monai_bundle.frames.preprocessing import PreprocessedFrame, RejectedFrame
from monai_bundle.inference.frame_encoder import FrameEncoder
from monai_bundle.inference.graphs import OnnxFeatureExtractor
from monai_bundle.inference.manifest import compute_file_digest
from monai_bundle.inference.out_of_distribution import FrameDescriptor
from monai_bundle.inference.procedure import resolve_sites
from monai_bundle.inference.scope import Scope
from monai_bundle.inference.transforms import apply_transforms
from monai_bundle.training.data.duplicates import compute_thumbnail
from monai_bundle.training.data.labelled_image import NORMAL_LABEL, OTHER_LABEL, LabelledImage


@dataclass(frozen=True)
class FrameSummary:
    """What stays in memory of a frame that passed preprocessing."""

    descriptor: FrameDescriptor
    colour_statistics: np.ndarray
    """The means and then the standard deviations of red, green and blue, of shape (6,)."""
    thumbnail: np.ndarray
    field_of_view_digest: str
    """The hash that identifies the frame in a bundle's list of training frames."""
    frame_size: tuple[int, int]
    device: str
    region_labels: np.ndarray
    """Whether each region is positive, of shape (REGION_COUNT,)."""
    frame_features: np.ndarray
    """Of shape (FRAME_FEATURE_COUNT,), or empty without a frame encoder."""


@dataclass(frozen=True)
class FrameRecord:
    """One frame of a dataset. Exactly one of `summary` and `rejection_reason` is None."""

    image: LabelledImage
    frame_number: int
    summary: FrameSummary | None
    rejection_reason: str | None = None
    frame_digest: str | None = None
    """The hash of the decoded frame, or None if the file is unreadable."""
    classification: FrameClassification | None = None
    in_scope: bool = True
    """If false, `rejection_reason` names the site or the light mode."""

    @property
    def name(self) -> str:
        """The file's path, with the frame number if that is not 1. It may identify the patient."""
        suffix = f", frame {self.frame_number}" if self.frame_number > 1 else ""
        return f"{self.image.path}{suffix}"


@dataclass(frozen=True)
class FrameReader:
    """Extracts the features of the frames that `preprocessing` gives patches for."""

    preprocessing: Compose
    extractor: OnnxFeatureExtractor
    encoder: FrameEncoder | None

    def read_frames(self, image: LabelledImage) -> list[tuple[FrameRecord, np.ndarray | None]]:
        """Return each labelled frame's record, with its feature maps or None if it has none."""
        path = image.path
        if image.sha256 and path.exists() and compute_file_digest(path) != image.sha256:
            return [(_build_error_record(image, "its file is not the one that was labelled"), None)]
        sample = apply_transforms(
            self.preprocessing,
            {"image": path, "image_site": image.site, "image_frame_number": image.frame},
        )
        if error := sample["image_error"]:
            return [(_build_error_record(image, error), None)]
        patches = dict(
            zip(sample["image_indices"], np.moveaxis(sample["image"], -3, -1), strict=True)
        )
        frames = zip(sample["image_frames"], sample["image_classifications"], strict=True)
        return [
            self._read_frame(image, frame, classification, patches.get(index))
            for index, (frame, classification) in enumerate(frames)
        ]

    def _read_frame(
        self,
        image: LabelledImage,
        frame: PreprocessedFrame | RejectedFrame,
        classification: FrameClassification | None,
        patches: Pixels | None,
    ) -> tuple[FrameRecord, np.ndarray | None]:
        record = FrameRecord(image, frame.number, None, None, frame.digest, classification)
        if isinstance(frame, RejectedFrame):
            return replace(record, rejection_reason=str(frame.reason)), None
        if patches is None:
            return record, None  # `apply_scope` gives the reason
        regions_and_overview, tiles = np.split(patches, [REGION_COUNT + 1])
        feature_maps = self.extractor(regions_and_overview)
        regions = frame.regions
        summary = FrameSummary(
            descriptor=FrameDescriptor.from_features(
                regions, frame.sharpness, feature_maps.mean((2, 3))
            ),
            colour_statistics=np.concatenate(cv2.meanStdDev(regions.reshape(-1, 1, 3))).ravel(),
            thumbnail=compute_thumbnail(frame.field_of_view),
            field_of_view_digest=frame.field_of_view.compute_digest(),
            frame_size=frame.frame_size,
            device=image.device or frame.device,
            region_labels=_get_region_labels(image, frame),
            frame_features=self.encoder.encode_tiles(tiles) if self.encoder else np.empty(0),
        )
        return replace(record, summary=summary), feature_maps[:REGION_COUNT]


def apply_scope(records: Sequence[FrameRecord], scope: Scope) -> list[FrameRecord]:
    """Return `records` with each site decided within its study, and those out of scope rejected.

    A study is one exam's files with the same Study Instance UID or, without one, all the rest.
    """
    positions = read_capture_positions(record.image.path for record in records)
    ranks = {path: rank for rank, path in enumerate(positions)}
    studies: dict[tuple[str, str, str | None], list[int]] = defaultdict(list)
    for index in sorted(range(len(records)), key=lambda i: ranks[records[i].image.path]):
        image = records[index].image
        study = positions[image.path].study
        study_uid = None if study == str(image.path.parent) else study
        studies[image.patient, image.exam, study_uid].append(index)
    resolved = list(records)
    for indices in studies.values():
        classifications = resolve_sites([records[index].classification for index in indices])
        for index, classification in zip(indices, classifications, strict=True):
            record = records[index]
            if classification and record.image.site:
                classification = classification.model_copy(update={"site": record.image.site})
            record = replace(record, classification=classification)
            if reason := scope.find_exclusion_reason(classification):
                record = replace(record, summary=None, rejection_reason=reason, in_scope=False)
            resolved[index] = record
    return resolved


def _build_error_record(image: LabelledImage, error_message: str) -> FrameRecord:
    return FrameRecord(image, 1, None, FrameResult.from_read_error(error_message).reason)


def _get_region_labels(image: LabelledImage, frame: PreprocessedFrame) -> np.ndarray:
    """Return whether each region is positive. A region's own label overrides the image's."""
    overrides = {(x, y, size): is_positive for x, y, size, is_positive in image.regions}
    default = image.label not in (NORMAL_LABEL, OTHER_LABEL)
    return np.array([overrides.get(box, default) for box in frame.bounding_boxes])
