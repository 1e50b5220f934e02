"""The options of training and evaluation. Imports neither torch, MONAI nor OpenCV."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from monai_bundle.core.constants import DEFAULT_INPUT_SIZE, PAPER_INPUT_SIZE
from monai_bundle.core.errors import DataError

if TYPE_CHECKING:
    from monai_bundle.inference.manifest import Finding
    from monai_bundle.inference.scope import Scope

MAX_CCA_COMPONENTS = 265
_MIN_CCA_COMPONENTS = 50

NARROW_BACKBONE_PATH = Path(__file__).parents[1] / "models" / "narrow.safetensors"
WIDE_BACKBONE_PATH = NARROW_BACKBONE_PATH.with_stem("wide")


class Profile(StrEnum):
    """A preset of hyperparameters. PAPER is the method of Yacob et al. as published."""

    DEFAULT = "default"
    PAPER = "paper"


@dataclass(frozen=True)
class TrainingConfig:
    """The options of `antrum train` that affect the model, and the values derived from them."""

    profile: Profile = Profile.DEFAULT
    epochs: int | None = None
    """Epochs of fine-tuning, or None for the profile's default."""
    seed: int = 0
    backbone: Path | str | None = None
    """A backbone file, the name of a timm or Hugging Face model, or None for the shipped one."""
    sites: str | None = None
    """The value of --sites, or None for the default scope's."""
    light: str | None = None
    """The value of --light, or None for the default scope's."""
    default_scope: Scope | None = None
    """None for the finding's default."""
    whole_frame: bool = False
    """Whether to add whole-frame features to those of the regions."""

    def get_scope(self, finding: Finding) -> Scope:
        """Return the scope for `finding`. Raises DataError for an invalid option."""
        default_scope = self.default_scope or finding.default_scope
        return default_scope.apply_options(self.sites, self.light)

    @property
    def external_backbone(self) -> str | None:
        """The name or directory of a timm or Hugging Face model, or None for a ShuffleNet file."""
        if self.backbone is None:
            return None
        path = Path(self.backbone)
        if path.is_file() or path.suffix == ".safetensors":
            return None
        return str(path.resolve() if path.is_dir() else self.backbone)

    @property
    def backbone_path(self) -> Path:
        """The ShuffleNet file to start from."""
        if self.backbone:
            return Path(self.backbone)
        return WIDE_BACKBONE_PATH if self.profile is Profile.PAPER else NARROW_BACKBONE_PATH

    @property
    def input_size(self) -> int:
        """The side of ShuffleNet's input, in pixels."""
        return PAPER_INPUT_SIZE if self.profile is Profile.PAPER else DEFAULT_INPUT_SIZE

    @property
    def fine_tuning_epochs(self) -> int:
        """`epochs` if given, or else 60 in the paper profile and 0 in the default one."""
        if self.epochs is not None:
            return self.epochs
        return 60 if self.profile is Profile.PAPER else 0

    @property
    def regions_per_sample(self) -> int:
        """The number of regions that are averaged into one training sample of the GAM.

        A label applies to a frame, and not necessarily to each of its regions.
        """
        return 1 if self.profile is Profile.PAPER else 5

    def get_component_count(self, frame_count: int) -> int:
        """Return the number of CCA components to fit on `frame_count` frames.

        Components beyond a third of `frame_count` are noise, which ReliefF would select.
        """
        if self.profile is Profile.PAPER:
            return MAX_CCA_COMPONENTS
        return min(max(frame_count // 3, _MIN_CCA_COMPONENTS), MAX_CCA_COMPONENTS)


class OperatingTarget(NamedTuple):
    """The sensitivity or specificity that the threshold for exams must reach."""

    metric: Literal["sensitivity", "specificity"]
    value: float


@dataclass(frozen=True)
class EvaluationConfig:
    """The options of an evaluation. Raises DataError for an invalid value."""

    output_directory: Path | None = None
    """The directory for predictions, metrics and plots, or None to write none."""
    sensitivity: float | None = None
    specificity: float | None = None
    subgroups: tuple[str, ...] | None = None
    """Columns of the label sheet, or None for age and those with a few categories."""
    compare: Path | None = None
    """Another bundle, or the `output_directory` of an evaluation of the same patients."""
    exclusions: Mapping[str, int] = field(default_factory=dict)
    """By reason, the number of sheet rows or exams left out before any frame was read."""

    def __post_init__(self) -> None:
        if self.sensitivity is not None and self.specificity is not None:
            raise DataError("Give --sensitivity or --specificity, not both: one sets the other.")
        if (target := self.target) and not 0 < target.value < 1:
            raise DataError(
                f"--{target.metric} is {target.value:g}. It must be above 0 and below 1, "
                "such as 0.9."
            )
        if isinstance(self.subgroups, str) or not all(map(str.strip, self.subgroups or ())):
            raise DataError(f"subgroups is {self.subgroups!r}. It must be a list of column names.")
        if any(count < 0 for count in self.exclusions.values()):
            raise DataError(f"exclusions has a negative count: {dict(self.exclusions)}.")

    @property
    def target(self) -> OperatingTarget | None:
        """The operating point that was asked for, or None for the default thresholds."""
        if self.sensitivity is not None:
            return OperatingTarget("sensitivity", self.sensitivity)
        if self.specificity is not None:
            return OperatingTarget("specificity", self.specificity)
        return None


DEFAULT_EVALUATION_CONFIG = EvaluationConfig()
