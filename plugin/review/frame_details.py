"""A study's frames as one user may see them, grouped by site and in instance order."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from monai_bundle.core.anatomy import FrameClassification, Site
from monai_bundle.core.results import FrameResult, Outcome
from plugin.core.annotations import FrameLabel
from plugin.database.tables import Image, User
from plugin.reports.report_data import build_image_names
from plugin.review.labels import FrameId, get_frame_results

# The stomach comes first, because it is what the model assesses.
_SITE_ORDER = (
    Site.ANTRUM,
    Site.CORPUS,
    Site.STOMACH,
    Site.OESOPHAGUS,
    Site.DUODENUM,
    Site.COLON,
    None,
)


@dataclass(frozen=True)
class FrameDetails:
    """One frame, as one user may see it."""

    id: FrameId
    name: str
    image: Image
    result: FrameResult | None
    classification: FrameClassification | None
    """It is not a prediction of the finding, so a blind reviewer sees it too."""
    own_label: FrameLabel
    other_labels: dict[str, FrameLabel]
    """Those with a class or a site, by reviewer."""

    @property
    def number(self) -> str:
        """The numbers in `name`, such as "12", or "3.120" for frame 120 of image 3."""
        return ".".join(re.findall(r"-?\d+", self.name))

    @property
    def site(self) -> Site | None:
        """The user's correction, or else the classifier's site."""
        return self.own_label.site or (self.classification.site if self.classification else None)

    @property
    def reason(self) -> str | None:
        """Why the frame was not assessed, without a decoder's error message, or None."""
        return self.result.display_reason if self.result else None


@dataclass(frozen=True)
class SiteGroup:
    """The frames of one site."""

    site: Site | None
    frames: list[FrameDetails]

    @property
    def outcome_counts(self) -> dict[Outcome, int]:
        """The number of frames with each of the model's outcomes, without zeros."""
        counts = Counter(frame.result.outcome for frame in self.frames if frame.result)
        return {outcome: counts[outcome] for outcome in Outcome if counts[outcome]}


def list_frames(
    images: list[Image], labels: dict[FrameId, dict[str, FrameLabel]], user: User
) -> list[FrameDetails]:
    """Return the frames of `images`, by series, instance and frame number, and then by arrival."""
    return sorted(_iter_frames(images, labels, user), key=_get_sort_key)


def group_by_site(frames: list[FrameDetails]) -> list[SiteGroup]:
    """Return a group for each site that has frames, which keep their order."""
    groups = (
        SiteGroup(site, [frame for frame in frames if frame.site is site]) for site in _SITE_ORDER
    )
    return [group for group in groups if group.frames]


def _get_sort_key(frame: FrameDetails) -> tuple[float, float, FrameId]:
    instance_number = frame.image.instance_number
    return (
        frame.image.series_number or 0,
        math.inf if instance_number is None else instance_number,
        frame.id,
    )


def _iter_frames(
    images: list[Image], labels: dict[FrameId, dict[str, FrameLabel]], user: User
) -> Iterator[FrameDetails]:
    for image, name in zip(images, build_image_names(images), strict=True):
        for frame_id, result in get_frame_results(image).items():
            by_reviewer = labels.get(frame_id, {})
            yield FrameDetails(
                id=frame_id,
                name=f"{name}, frame {frame_id.frame}" if image.frame_count > 1 else name,
                image=image,
                result=None if user.blind else result,
                classification=image.classifications.get(frame_id.frame),
                own_label=by_reviewer.get(user.name, FrameLabel()),
                other_labels={
                    reviewer: label
                    for reviewer, label in by_reviewer.items()
                    if (label.mark or label.site) and reviewer != user.name and not user.blind
                },
            )
