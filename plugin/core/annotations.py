"""Value types for a reviewer's annotations of studies, frames and regions."""

from enum import StrEnum
from typing import Annotated, Literal, Self, get_args

from pydantic import AfterValidator, BaseModel, Field, model_validator

from monai_bundle.core.anatomy import Site
from monai_bundle.core.results import Outcome
from monai_bundle.inference.manifest import Finding

MAX_COMMENT_LENGTH = 4000

Grade = Literal["", "C-0", "C-1", "C-2", "C-3", "O-1", "O-2", "O-3"]
"""A Kimura-Takemoto grade of atrophy, or an empty string for none."""
GRADES = get_args(Grade)[1:]

Stage = Literal["", "0", "I", "II", "III", "IV"]
"""An OLGA or OLGIM stage, or an empty string for none."""
STAGES = get_args(Stage)[1:]


class Histology(StrEnum):
    """A biopsy result."""

    POSITIVE = "positive"
    NEGATIVE = "negative"


class LabelClass(StrEnum):
    """The class that a reviewer assigns to a frame."""

    POSITIVE = "positive"
    NEGATIVE = "negative"
    OTHER = "other"
    """An out-of-distribution view, which the model should learn to reject."""
    UNUSABLE = "unusable"
    """Excluded from training."""


def _sanitise_text(text: str) -> str:
    """Return `text` stripped, with each non-printable character replaced by a space."""
    lines = (
        "".join(character if character.isprintable() else " " for character in line)
        for line in text.splitlines()
    )
    return "\n".join(lines).strip()


class StudyAnnotation(BaseModel, frozen=True, from_attributes=True):
    """A reviewer's conclusion on a whole study."""

    outcome: Outcome | None = None
    grade: Grade = ""
    histology: Histology | None = None
    """The biopsy result for the finding under review."""
    olga_stage: Stage = ""
    olgim_stage: Stage = ""
    metaplasia: Histology | None = None
    h_pylori: Histology | None = None
    comment: Annotated[str, AfterValidator(_sanitise_text)] = ""

    def apply_stages(self, finding: Finding) -> Self:
        """Return a copy in which each empty biopsy result follows from its stage."""
        histology = _classify_stage(self.olga_stage) if finding.is_atrophy else None
        return self.model_copy(
            update={
                "histology": self.histology or histology,
                "metaplasia": self.metaplasia or _classify_stage(self.olgim_stage),
            }
        )

    def find_contradiction(self, finding: Finding) -> str | None:
        """Return why two of the fields cannot both be true, or None."""
        if _are_opposite(self.metaplasia, _classify_stage(self.olgim_stage)):
            return f"OLGIM stage {self.olgim_stage} contradicts {self.metaplasia} metaplasia."
        if not finding.is_atrophy:
            return None
        if _are_opposite(self.histology, _classify_stage(self.olga_stage)):
            return f"OLGA stage {self.olga_stage} contradicts {self.histology} histology."
        if self.grade and self.outcome is Outcome.NOT_ASSESSABLE:
            return f"A study that is not assessable cannot have the grade {self.grade}."
        if self.outcome is Outcome.POSITIVE and self.grade == "C-0":
            return "The grade C-0 means no atrophy, but the conclusion is positive."
        if self.outcome is Outcome.NEGATIVE and self.grade not in ("", "C-0"):
            return f"The grade {self.grade} means atrophy, but the conclusion is negative."
        return None


def _classify_stage(stage: Stage) -> Histology | None:
    if not stage:
        return None
    return Histology.NEGATIVE if stage == "0" else Histology.POSITIVE


def _are_opposite(first: Histology | None, second: Histology | None) -> bool:
    return {first, second} == set(Histology)


class RegionLabel(BaseModel, frozen=True, extra="forbid"):
    """A reviewer's label for a square region. Position and size are in pixels."""

    x: int
    y: int
    size: int
    positive: bool

    @model_validator(mode="before")
    @classmethod
    def _drop_probability(cls, values: object) -> object:
        """Accept a result's region, which clients send back with its `probability` key."""
        if isinstance(values, dict):
            return {key: value for key, value in values.items() if key != "probability"}
        return values

    @property
    def bounding_box(self) -> tuple[int, int, int]:
        """The tuple (x, y, size), which identifies the region within its frame."""
        return self.x, self.y, self.size


class FrameLabel(BaseModel, frozen=True, from_attributes=True, extra="forbid"):
    """A reviewer's class for a frame, its site, and labels for its regions."""

    mark: LabelClass | None = None
    site: Site | None = None
    """The reviewer's correction of the frame classifier's site."""
    regions: tuple[RegionLabel, ...] = Field(default=(), max_length=100)
