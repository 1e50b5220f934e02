"""Classifying each frame's site and light mode, with one small ONNX graph."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import chain
from pathlib import Path

import numpy as np

from monai_bundle.core.anatomy import STOMACH_PARTS, FrameClassification, ImagingMode, Site
from monai_bundle.core.constants import THUMBNAIL_SIZE
from monai_bundle.frames.narrow_band import has_narrow_band_colours
from monai_bundle.frames.pixels import Pixels
from monai_bundle.frames.preprocessing import PreprocessedFrame, RejectedFrame
from monai_bundle.frames.source import sample_evenly
from monai_bundle.inference.graphs import GraphSource, OnnxGraph

SHIPPED_CLASSIFIER_PATH = Path(__file__).parents[1] / "models" / "frame_classifier.onnx"

# The graph's output is the probabilities of these sites, and then of each ImagingMode.
CLASSIFIED_SITES = (Site.OESOPHAGUS, Site.ANTRUM, Site.CORPUS, Site.DUODENUM, Site.COLON)

# A prior against the stomach, which the network names too often in frames from other centres.
_SITE_WEIGHTS = np.array([1 / 3 if site in STOMACH_PARTS else 1 for site in CLASSIFIED_SITES])
_MIN_PART_PROBABILITY = 0.85  # of the antrum or the corpus, given the stomach
_MIN_WHITE_LIGHT_PROBABILITY = 0.7
_MIN_REJECTED_PROBABILITY = 0.8  # of the organ, in a frame that failed a quality check
_MAX_FRAMES_PER_SITE = 24  # of one file, in one light mode. Rejected frames count as one site


class FrameClassifier:
    """It has no mutable state, so threads can share one."""

    def __init__(self, model: GraphSource) -> None:
        self._graph = OnnxGraph(model)

    def sample_frames(
        self, frames: Sequence[PreprocessedFrame | RejectedFrame]
    ) -> list[tuple[PreprocessedFrame | RejectedFrame, FrameClassification | None]]:
        """Return one file's `frames` with their classifications, and a limited number of each site.

        So a site that a long video shows briefly keeps all its frames, and no site outweighs it.
        """
        classified = [(frame, self.classify_frame(frame)) for frame in frames]
        groups = defaultdict(list)
        for index, (frame, each) in enumerate(classified):
            is_usable = isinstance(frame, PreprocessedFrame)
            groups[(each.site, each.mode) if each and is_usable else None].append(index)
        kept = (sample_evenly(indices, _MAX_FRAMES_PER_SITE) for indices in groups.values())
        return [classified[index] for index in sorted(chain.from_iterable(kept))]

    def classify_frame(
        self, frame: PreprocessedFrame | RejectedFrame
    ) -> FrameClassification | None:
        """Return the frame's site and light mode, or None if a rejected one shows too little."""
        if frame.field_of_view is None:
            return None
        thumbnail = frame.field_of_view.resize_to_square(THUMBNAIL_SIZE)
        sites, modes = np.split(self._graph.run_on_image(thumbnail), [len(CLASSIFIED_SITES)])
        oesophagus, antrum, corpus, duodenum, colon = (
            sites * _SITE_WEIGHTS / (sites @ _SITE_WEIGHTS)
        ).tolist()
        upper_probability, upper_site = max(
            (oesophagus, Site.OESOPHAGUS),
            (antrum + corpus, _choose_stomach_site(antrum, corpus)),
            (duodenum, Site.DUODENUM),
        )
        colon_probability = round(colon / (colon + upper_probability), 4)
        is_uncertain = max(colon, upper_probability) < _MIN_REJECTED_PROBABILITY
        if isinstance(frame, RejectedFrame) and is_uncertain:
            return None
        return FrameClassification(
            site=Site.COLON if colon_probability > 0.5 else upper_site,
            upper_site=upper_site,
            colon_probability=colon_probability,
            mode=_choose_mode(modes, thumbnail),
        )


@cache
def load_shipped_classifier() -> FrameClassifier:
    """Return the classifier that is installed with the package."""
    return FrameClassifier(SHIPPED_CLASSIFIER_PATH)


def _choose_stomach_site(antrum: float, corpus: float) -> Site:
    if max(antrum, corpus) < _MIN_PART_PROBABILITY * (antrum + corpus):
        return Site.STOMACH
    return Site.ANTRUM if antrum > corpus else Site.CORPUS


def _choose_mode(probabilities: np.ndarray, thumbnail: Pixels) -> ImagingMode:
    white, narrow_band, dye = probabilities
    if has_narrow_band_colours(thumbnail):
        return ImagingMode.NARROW_BAND
    if white >= _MIN_WHITE_LIGHT_PROBABILITY:
        return ImagingMode.WHITE
    return ImagingMode.NARROW_BAND if narrow_band > dye else ImagingMode.DYE
