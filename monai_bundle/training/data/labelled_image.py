"""One labelled image, and the reserved labels."""

import os
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from monai_bundle.core.anatomy import Site

NORMAL_LABEL = "normal"
OTHER_LABEL = "other"
"""Marks views that the model should reject."""

PSEUDONYM_PREFIX = "anon-"
PSEUDONYM_DIGIT_COUNT = 20
_PSEUDONYM = re.compile(f"{PSEUDONYM_PREFIX}[0-9a-f]{{{PSEUDONYM_DIGIT_COUNT}}}")


@dataclass(frozen=True, order=True)
class LabelledImage:
    """An image file with its label and patient."""

    path: Path
    label: str
    patient: str
    device: str = ""
    frame: int | None = None
    """The number of the frame that the label applies to, or None for all frames."""
    regions: tuple[tuple[int, int, int, bool], ...] = ()
    """Region labels as (x, y, size, is_positive), in pixels of the original frame."""
    sha256: str | None = None
    """If given, a file with a different hash is treated as unreadable."""
    site: Site | None = None
    """If given, it replaces the frame classifier's site."""
    exam: str = ""
    """Separates a patient's exams, where their files have no Study Instance UID."""
    attributes: tuple[tuple[str, str], ...] = ()
    """The other cells of its row in a label sheet, as (column name, value), for subgroups."""
    pseudonym: str = ""
    """The patient's stable pseudonym, if `patient` is not that itself."""
    source_hash: str = ""
    """For an exported frame, `FrameSummary.field_of_view_digest` of the original."""

    def get_pseudonym(self) -> str:
        """Return the pseudonym that an installation gave the patient, or ""."""
        return self.pseudonym or (self.patient if _PSEUDONYM.fullmatch(self.patient) else "")

    @classmethod
    def from_user_input(cls, path: Path, label: str, patient: str, device: str = "") -> Self:
        """Return an instance with an absolute `path`, and with the strings normalised."""
        return cls(
            Path(os.path.abspath(path)),
            normalise_text(label),
            normalise_text(patient),
            normalise_text(device),
        )


def normalise_text(text: str) -> str:
    """Return `text` in NFKC, case-folded, without redundant spaces or unprintable characters."""
    collapsed = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return "".join(filter(str.isprintable, collapsed)).strip()


def format_truncated_list(items: Sequence[object], limit: int = 5) -> str:
    """Return the first `limit` items joined by commas, followed by the count of the others."""
    suffix = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(map(str, items[:limit])) + suffix
