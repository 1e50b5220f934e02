"""Deriving a study's patient and study attributes, and its endoscopists, from its images."""

from collections import deque
from collections.abc import Iterable

from plugin.core.identity import IDENTITY_KEYWORDS, PatientStudyAttributes, find_updated_details
from plugin.database.tables import CURRENT_STATES, Image, ImageState, PatientUpdate

# In UTF-8, the result must fit an entry of a PostgreSQL index, which has at most 2,704 bytes.
_MAX_ENDOSCOPISTS_LENGTH = 512


def derive_study_attributes(
    images: Iterable[Image], updates: Iterable[PatientUpdate] = ()
) -> PatientStudyAttributes | None:
    """Return a study's attributes from its image rows in order of arrival, or None if none counts.

    A resend that changes a value corrects it. Otherwise the latest image that states a value
    decides, unless that value has been corrected away. An image that has left the study states
    nothing, and neither does a second version of an instance while the first is current.

    Each of the applied `updates` overrides the images before it, and no later image restores a
    value that it has replaced.
    """
    overrides = _UpdateOverrides(updates)
    attributes: PatientStudyAttributes = {}
    superseded: set[tuple[str, str]] = set()
    versions: dict[str, PatientStudyAttributes] = {}
    current_uids: set[str] = set()
    counted_ids: set[int | None] = set()
    for image in images:
        attributes |= overrides.advance_to(image)
        is_duplicate = image.state is ImageState.DUPLICATE
        if is_duplicate and image.original_id not in counted_ids:
            continue
        if image.state is ImageState.COMPARING or (not is_duplicate and image.uid in current_uids):
            continue
        counted_ids.add(image.id)
        previous, versions[image.uid] = (
            versions.get(image.uid, image.patient_study_attributes),
            image.patient_study_attributes,
        )
        if is_duplicate or image.state in CURRENT_STATES:
            for keyword, value in image.patient_study_attributes.items() - previous.items():
                if overrides.is_replaced(keyword, value):
                    continue
                attributes[keyword] = value
                superseded.add((keyword, previous.get(keyword, "")))
                superseded.discard((keyword, value))
        if image.state in CURRENT_STATES:
            current_uids.add(image.uid)
            for keyword, value in image.patient_study_attributes.items():
                is_valid = value and (keyword, value) not in superseded
                if keyword not in attributes or (
                    is_valid and not overrides.is_replaced(keyword, value)
                ):
                    attributes[keyword] = value
    return attributes | overrides.advance_to(None) if current_uids else None


class _UpdateOverrides:
    """Interleaves a study's applied updates with its images, and tracks the replaced values."""

    def __init__(self, updates: Iterable[PatientUpdate]) -> None:
        self._pending = deque(updates)
        self._stated: set[tuple[str, str]] = set()
        self._replaced: set[tuple[str, str]] = set()
        self._latest: PatientStudyAttributes = {}

    def advance_to(self, image: Image | None) -> PatientStudyAttributes:
        """Return the changes of the updates before `image`, or of all that remain if it is None."""
        changes: PatientStudyAttributes = {}
        while self._pending and (image is None or (self._pending[0].last_image_id or 0) < image.id):
            update = self._pending.popleft()
            self._stated |= update.previous.items()
            self._replaced |= {item for item in self._stated if item[0] in update.corrected}
            self._latest |= update.corrected
            changes |= update.corrected
        if image and self._pending:
            self._stated |= image.patient_study_attributes.items()
        return changes

    def is_replaced(self, keyword: str, value: str) -> bool:
        """Return whether an image's value is outdated, or only respells that of an update."""
        if keyword not in self._latest:
            return False
        attributes = dict.fromkeys(IDENTITY_KEYWORDS, "") | {keyword: value}
        values = [self._latest[keyword], *(old for key, old in self._replaced if key == keyword)]
        return any(not find_updated_details(attributes, {keyword: each}) for each in values)


def derive_endoscopists(images: Iterable[Image]) -> str:
    """Return the distinct names that a study's images state, one on each line.

    `images` are in order of arrival. A resend that states a name corrects its original, and an
    image that has left the study states nothing.
    """
    names_by_image_id: dict[int | None, list[str]] = {}
    for image in images:
        if image.state in (*CURRENT_STATES, ImageState.COMPARING):
            names_by_image_id[image.id] = image.endoscopists
        elif image.state is ImageState.DUPLICATE and image.original_id in names_by_image_id:
            names_by_image_id[image.original_id] = (
                image.endoscopists or names_by_image_id[image.original_id]
            )
    names = dict.fromkeys(name for names in names_by_image_id.values() for name in names)
    return "\n".join(names)[:_MAX_ENDOSCOPISTS_LENGTH]
