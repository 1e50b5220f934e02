"""The model's results for a region, a frame and a study."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple, Self

from pydantic import BaseModel

from monai_bundle.core.anatomy import FrameClassification, Light, Site

_UNREADABLE = "could not be read"


class Outcome(StrEnum):
    """The decision for a frame or a study."""

    POSITIVE = "positive"
    NEGATIVE = "negative"
    INDETERMINATE = "indeterminate"
    NOT_ASSESSABLE = "not_assessable"


class RejectionReason(StrEnum):
    """Why a frame was not assessed. The values are stored, and shown to clinicians."""

    DAMAGED = "its data is damaged"
    DARK = "too dark"
    BLURRED = "blurred or out of focus"
    GREYSCALE = "not in colour"
    TOO_SMALL = "the picture is too small"
    NOT_ENDOSCOPY = "not an endoscopic picture, or overexposed"
    INSUFFICIENT_MUCOSA = "too little mucosa in clear view"
    COLOUR_OUTLIER = "its light or colour is unlike the images that the model learnt from"
    EMBEDDING_OUTLIER = "it looks unlike the images that the model learnt from"
    OTHER_VIEW = "a view that the model does not assess"


@dataclass(frozen=True)  # a pydantic model is much slower to pickle between processes
class Region:
    """A square's top left corner and side in pixels of the original frame, and its probability."""

    x: int
    y: int
    size: int
    probability: float


class FrameResult(BaseModel, frozen=True, extra="forbid"):
    """The result for one frame. The field names are the keys of `antrum predict --json`."""

    frame: int = 1
    """The frame number, counted from 1."""
    outcome: Outcome
    probability: float | None = None
    reason: str | None = None
    """Why the frame was not assessed, or None if it was."""
    regions: tuple[Region, ...] = ()
    readable: bool = True
    """False if the file could not be decoded."""
    site: Site | None = None
    """None, like `light`, if the frame shows too little to classify."""
    light: Light | None = None
    in_scope: bool = True
    """False if the bundle does not assess this site or light mode. `reason` then names it."""

    @classmethod
    def from_rejection(cls, reason: str, frame: int = 1) -> Self:
        """Return the result for a frame that was decoded but not assessed."""
        return cls(frame=frame, outcome=Outcome.NOT_ASSESSABLE, reason=str(reason))

    @classmethod
    def from_read_error(cls, error: object) -> Self:
        """Return the result for a file that could not be decoded."""
        reason = f"{_UNREADABLE}: {error}"
        return cls(outcome=Outcome.NOT_ASSESSABLE, reason=reason, readable=False)

    def to_json_values(self, path: object) -> dict[str, Any]:
        """Return the object that `antrum predict --json` prints for this frame of `path`."""
        values = self.model_dump(mode="json", exclude={"readable", "in_scope"})
        return {"path": path and str(path), **values}

    @property
    def display_reason(self) -> str | None:
        """`reason` for clinicians, without a decoder's error message."""
        return self.reason if self.readable else _UNREADABLE


class ScoredFrame(NamedTuple):
    """A frame's score before its study's procedure is known. `Scope.apply` gives its result."""

    result: FrameResult
    """It has a probability if the frame is in scope in a gastroscopy or in a colonoscopy."""
    classification: FrameClassification | None = None


class SiteResult(BaseModel, frozen=True, extra="forbid"):
    """The result for one part of the stomach. The field names are stored."""

    outcome: Outcome
    probability: float | None
    """None if the site is not assessable."""
    assessed: int
    """The number of its frames that have a probability."""
    frames: int
    """The number of frames that show it in the scope's light, of any quality."""


class StudyResult(BaseModel, frozen=True):
    """The result for one study. The field names are stored in audit events."""

    outcome: Outcome
    probability: float | None
    """None if the study is not assessable."""
    assessed: int
    """The number of frames that have a probability."""
    frames: int
    """The number of frames, including rejected ones."""
    out_of_scope: int = 0
    """The number of frames of a site or light mode that the bundle does not assess."""
    sites: dict[Site, SiteResult] = {}
    """Empty if the bundle gives no results by site."""
    antrum_missing: bool = False
    """Whether it is indeterminate only because no frame of the antrum was assessed."""


@dataclass(frozen=True)
class Fingerprint:
    """Hashes of a file's decoded pixels. They do not depend on its encoding or on a model."""

    digest: str
    frame_digests: dict[int, str]
    """By frame number, for the frames that are scored."""
    identifying: bool
    """Whether a frame shows tissue, so that no other patient can have the same pixels."""
