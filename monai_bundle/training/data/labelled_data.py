"""Labelled images, with an account of how their labels were read."""

from dataclasses import dataclass, field

from monai_bundle.training.data.labelled_image import LabelledImage


@dataclass(frozen=True)
class LabelledData:
    """The result of reading a data set's labels."""

    images: list[LabelledImage]
    report: list[str] = field(default_factory=list)
    """Lines to print: how each value was classed, and what was left out. They contain IDs."""
    exclusions: dict[str, int] = field(default_factory=dict)
    """The number of rows or exams that were left out before any frame was read, by reason."""
