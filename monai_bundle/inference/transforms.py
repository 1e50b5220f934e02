"""MONAI dictionary transforms from an image file to the network's input.

One dictionary holds one file, which may have many frames. Values are never MetaTensors.
"""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from monai.config import KeysCollection
from monai.transforms import Compose, MapTransform

from monai_bundle.core.anatomy import FrameClassification, Site
from monai_bundle.core.constants import REGION_COUNT, REGION_SIZE
from monai_bundle.core.errors import DataError, UnreadableImageError
from monai_bundle.frames.loader import Frame, load_candidates, load_numbered_frame
from monai_bundle.frames.pixels import Pixels
from monai_bundle.frames.preprocessing import (
    PreprocessedFrame,
    crop_frame,
    select_frames,
)
from monai_bundle.inference.frame_classifier import FrameClassifier
from monai_bundle.inference.frame_encoder import TILE_COUNT, cut_tiles
from monai_bundle.inference.scope import Scope

type Sample = dict[Any, Any]


def apply_transforms(transforms: Compose, sample: Sample) -> Sample:
    """Return `transforms(sample)`, without wrapping each exception in a RuntimeError."""
    for transform in transforms.transforms:
        sample = transform(sample)
    return sample


class _FileTransform(MapTransform):
    def __call__(self, data: Mapping[Any, Any]) -> Sample:
        sample = dict(data)
        for key in self.key_iterator(sample):
            sample |= self._compute_items(key, sample)
        return sample

    @abstractmethod
    def _compute_items(self, key: Hashable, sample: Sample) -> Sample:
        """Return the items to add to `sample` or to replace in it."""


class LoadFramesd(_FileTransform):
    """Replaces a path with a lazy iterable of Frame, so that a video is never in memory at once.

    It reads DICOM stills and video, JPEG, PNG, BMP, TIFF and WebP, and adds `{key}_path`. A uint8
    RGB array of shape (height, width, 3) is taken as one frame. With `{key}_frame_number`, it reads
    only that frame.
    """

    def _compute_items(self, key: Hashable, sample: Sample) -> Sample:
        source = sample[key]
        path = str(source) if isinstance(source, str | PathLike) else None
        frames = _to_frames(source)
        if path and (number := sample.get(f"{key}_frame_number")):
            frames = _LazyIterable(map, load_numbered_frame, [Path(path)], [number])
        return {key: frames, f"{key}_path": path}


class CropFieldOfViewd(_FileTransform):
    """Replaces the input or the output of LoadFramesd with a lazy iterable of CroppedFrame."""

    def _compute_items(self, key: Hashable, sample: Sample) -> Sample:
        return {key: _LazyIterable(map, crop_frame, _to_frames(sample[key]))}


class SelectFramesd(_FileTransform):
    """Replaces the CroppedFrame iterable with a list of PreprocessedFrame and RejectedFrame.

    It checks quality, places the regions, and keeps the sharpest frames of a video. `{key}_error`
    is None, or says why the file is unreadable, and the list is then empty.
    """

    def _compute_items(self, key: Hashable, sample: Sample) -> Sample:
        try:
            return {key: select_frames(sample[key]), f"{key}_error": None}
        except UnreadableImageError as error:
            return {key: [], f"{key}_error": str(error)}


class ClassifyFramesd(_FileTransform):
    """Adds `{key}_classifications`: each selected frame's site and light mode, or None.

    Of a long video, it keeps a limited number of frames of each site. `{key}_candidates` has all.
    """

    def __init__(
        self, keys: KeysCollection, classifier: FrameClassifier, allow_missing_keys: bool = False
    ) -> None:
        super().__init__(keys, allow_missing_keys)
        self.classifier = classifier

    def _compute_items(self, key: Hashable, sample: Sample) -> Sample:
        sampled = self.classifier.sample_frames(sample[key])
        return {
            key: [frame for frame, _ in sampled],
            f"{key}_classifications": [classification for _, classification in sampled],
            f"{key}_candidates": sample[key],
        }


class ExtractRegionsd(_FileTransform):
    """Replaces the selected frames with uint8 patches of shape (n_frames, n_patches, 3, 128, 128).

    Those are the frames that passed the quality checks and may be in `scope`. `{key}_frames` keeps
    all frames, and `{key}_indices` says which of them have patches. A frame's patches are its
    regions, then its overview if `overview`, then the frame encoder's tiles if `whole_frame`.
    A Site under `{key}_site` takes precedence over the classifier's.
    """

    def __init__(
        self,
        keys: KeysCollection,
        scope: Scope | None = None,
        overview: bool = False,
        whole_frame: bool = False,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, allow_missing_keys)
        self.scope = scope or Scope()
        self.overview = overview
        self.whole_frame = whole_frame

    @property
    def patch_count(self) -> int:
        """The number of patches of each frame."""
        return REGION_COUNT + self.overview + self.whole_frame * TILE_COUNT

    def _compute_items(self, key: Hashable, sample: Sample) -> Sample:
        frames = sample[key]
        classifications = sample.get(f"{key}_classifications", [None] * len(frames))
        indices = [
            index
            for index, frame in enumerate(frames)
            if isinstance(frame, PreprocessedFrame)
            and self._may_be_in_scope(classifications[index], sample.get(f"{key}_site"))
        ]
        patches = np.empty((len(indices), self.patch_count, REGION_SIZE, REGION_SIZE, 3), np.uint8)
        for frame_patches, index in zip(patches, indices, strict=True):
            np.concatenate(list(self._iter_patches(frames[index])), out=frame_patches)
        # A view: in memory the channels stay last, which is what OpenCV resizes.
        channels_first = np.moveaxis(patches, -1, -3)
        return {key: channels_first, f"{key}_frames": frames, f"{key}_indices": indices}

    def _may_be_in_scope(
        self, classification: FrameClassification | None, site: Site | None
    ) -> bool:
        if classification and site:
            classification = classification.model_copy(update={"upper_site": site})
        return classification is None or self.scope.may_include(classification)

    def _iter_patches(self, frame: PreprocessedFrame) -> Iterator[Pixels]:
        yield frame.regions
        if self.overview:
            yield frame.overview[None]
        if self.whole_frame:
            yield cut_tiles(frame.field_of_view)


class _LazyIterable:
    """Iterates over `function(*arguments)`. Unlike a generator, it can be reused and pickled."""

    def __init__(self, function: Callable[..., Iterable[Any]], *arguments: object) -> None:
        self._function, self._arguments = function, arguments

    def __iter__(self) -> Iterator[Any]:
        return iter(self._function(*self._arguments))


def _to_frames(source: Any) -> Iterable[Frame]:
    if isinstance(source, str | PathLike):
        return _LazyIterable(load_candidates, Path(source))
    if not hasattr(source, "shape"):
        return _LazyIterable(iter, source)
    pixels = np.ascontiguousarray(source)
    if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,):
        raise DataError(
            f"The image is {pixels.dtype} of shape {pixels.shape}. "
            "It must be uint8 RGB of shape (height, width, 3)."
        )
    return [Frame(1, pixels)]
