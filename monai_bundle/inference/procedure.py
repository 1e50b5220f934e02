"""Deciding the procedure from a whole study, and then each frame's site within it.

Atrophic mucosa with visible vessels resembles the colon, so a frame alone cannot decide.
"""

from collections.abc import Sequence

import numpy as np

from monai_bundle.core.anatomy import FrameClassification, ImagingMode, Site

# A frame's evidence is its colon probability minus this, which separates the procedures' means.
_EVIDENCE_OFFSET = 0.35
_GASTROSCOPY_PRIOR = 0.5 - _EVIDENCE_OFFSET  # so that a study of one frame equals that frame alone
# The summed evidence that each procedure of a combined study needs.
_MIN_COLONOSCOPY_EVIDENCE = 2.2  # four certain frames
_MIN_GASTROSCOPY_EVIDENCE = 1.15  # four, because a few rectal frames can resemble the stomach
_CERTAINTY = 0.85
_MIN_MIXED_COUNT = 4
_MIN_MIXED_FRACTION = 0.3


def resolve_sites(
    classifications: Sequence[FrameClassification | None],
) -> list[FrameClassification | None]:
    """Return one study's `classifications`, in order of capture, with each site in its procedure.

    A study holds a gastroscopy, a colonoscopy, or one followed by the other. None stays None.
    """
    frames = [frame for frame in classifications if frame]
    has_white_light = any(frame.mode is ImagingMode.WHITE for frame in frames)

    def is_neutral(frame: FrameClassification) -> bool:
        """Both procedures show the small bowel, and sites are unreliable in enhanced light."""
        is_small_bowel = frame.upper_site is Site.DUODENUM and frame.colon_probability <= 0.5
        return is_small_bowel or (has_white_light and frame.mode is not ImagingMode.WHITE)

    probabilities = np.array(
        [_EVIDENCE_OFFSET if is_neutral(frame) else frame.colon_probability for frame in frames]
    )
    segments = np.split(probabilities, _find_procedure_change(probabilities - _EVIDENCE_OFFSET))
    is_colon = iter(np.concatenate([_find_colon_frames(segment) for segment in segments]))
    return [
        frame
        and frame.model_copy(update={"site": Site.COLON if next(is_colon) else frame.upper_site})
        for frame in classifications
    ]


def _find_procedure_change(evidence: np.ndarray) -> list[int]:
    """Return the index at which a second procedure starts, or [] if there is only one."""
    before = np.cumsum(evidence)[:-1]
    after = evidence.sum() - before
    is_change = (np.maximum(before, after) >= _MIN_COLONOSCOPY_EVIDENCE) & (
        np.minimum(before, after) <= -_MIN_GASTROSCOPY_EVIDENCE
    )
    return [int(np.argmax(np.abs(before - after) * is_change)) + 1] if is_change.any() else []


def _find_colon_frames(probabilities: np.ndarray) -> np.ndarray:
    """Return whether each frame of one procedure is colon, given their colon probabilities."""
    minority_count = min((probabilities > _CERTAINTY).sum(), (probabilities < 1 - _CERTAINTY).sum())
    # Two procedures whose frames are not in order of capture.
    if minority_count >= max(_MIN_MIXED_COUNT, _MIN_MIXED_FRACTION * len(probabilities)):
        return probabilities > 0.5
    is_colonoscopy = (probabilities - _EVIDENCE_OFFSET).sum() > _GASTROSCOPY_PRIOR
    return np.full(len(probabilities), is_colonoscopy)
