"""The two sides of a hold, as an administrator sees them."""

from dataclasses import dataclass
from datetime import datetime

from plugin.core.identity import PatientStudyAttributes
from plugin.database.tables import IdentityConflict, Image, Study, get_patient_updates
from plugin.pipeline.resolution import ConflictResolution, get_conflicting_images
from plugin.reports.wording import format_count


@dataclass(frozen=True)
class HoldSide:
    """One side of a hold."""

    name: ConflictResolution
    study: Study
    patient_study_attributes: PatientStudyAttributes
    image: Image | None
    """The image that opened the hold, unless the hold is about the whole study."""
    images: list[Image]
    """All the images in conflict."""
    summary: str
    received_at: datetime


def describe_sides(hold: IdentityConflict) -> list[HoldSide]:
    """Return the first and the second side."""
    sides, is_one_study = [], hold.first_study is hold.second_study
    for name, study, image, images in zip(
        (ConflictResolution.FIRST, ConflictResolution.SECOND),
        (hold.first_study, hold.second_study),
        (hold.first_image, hold.second_image),
        get_conflicting_images(hold),
        strict=True,
    ):
        summary, attributes = format_count(len(images), "image"), study.patient_study_attributes
        arrivals = study.images
        update = None
        if hold.update_id and name is ConflictResolution.FIRST:
            summary = "the ADT message is declined"
        elif hold.update_id:
            update = next(each for each in get_patient_updates(study) if each.id == hold.update_id)
            summary, attributes = "the ADT message is applied", attributes | update.corrected
        elif is_one_study and image:
            attributes = image.patient_study_attributes
            arrivals = [each for each in arrivals if image.id in (each.id, each.original_id)]
        elif is_one_study:
            summary = (
                "it stays withdrawn" if name is ConflictResolution.FIRST else "it is reported again"
            )
        received_at = update.received_at if update else max(each.received_at for each in arrivals)
        sides.append(HoldSide(name, study, attributes, image, images, summary, received_at))
    return sides
