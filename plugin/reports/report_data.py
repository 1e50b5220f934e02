"""The content of one version of a study's result, as plain data."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import NamedTuple, Protocol

from monai_bundle.core.anatomy import Site
from monai_bundle.core.results import FrameResult, Outcome, Region, StudyResult
from monai_bundle.inference.manifest import Manifest
from plugin.core.annotations import FrameLabel, LabelClass, StudyAnnotation
from plugin.core.result_types import RecordType, ResultType
from plugin.core.spool_file import SpoolFile


class InstanceReference(NamedTuple):
    """The SOP class, series and SOP instance UIDs of a DICOM object."""

    class_uid: str
    series_uid: str
    uid: str


class EncodedObject(NamedTuple):
    """An object's UIDs and its bytes: a DICOM file, or JSON for a record destination."""

    reference: InstanceReference
    content: bytes


@dataclass(frozen=True)
class ReportSource:
    """An image that a report covers, with the model's result for each frame."""

    reference: InstanceReference
    series_number: int | None
    instance_number: int | None
    frame_count: int
    file: SpoolFile | None
    results: list[FrameResult]
    """Empty if routing excluded the image."""
    frame_digests: dict[int, str] = field(default_factory=dict)
    """The hash of each scored frame's pixels, by frame number."""


@dataclass(frozen=True)
class NamedFrame:
    """A scored frame, with the name by which reports refer to it."""

    name: str
    source: ReportSource
    result: FrameResult
    label: FrameLabel
    """The reviewer's label, which is empty unless the result is signed."""
    site: Site | None
    """The reviewer's site, or else the classifier's if the bundle selects frames by site."""

    @property
    def is_labelled_positive(self) -> bool:
        """Whether the reviewer labelled the frame as positive, or else one of its regions."""
        if self.label.mark:
            return self.label.mark is LabelClass.POSITIVE
        return any(region.positive for region in self.label.regions)

    @property
    def frame_numbers(self) -> list[int] | None:
        """The Referenced Frame Number, or None for a single-frame image (PS3.3 C.18.4)."""
        return [self.result.frame] if self.source.frame_count > 1 else None


@dataclass(frozen=True)
class Signature:
    """The reviewer who signed a result, and that reviewer's annotations."""

    name: str
    institution: str
    annotation: StudyAnnotation
    labels: dict[tuple[str, int], FrameLabel]
    """By instance UID and frame number."""


@dataclass(frozen=True)
class SeriesAssignment:
    """The series that a version's objects belong to, and the version that started them."""

    uids: dict[ResultType, str]
    """The series UID for each type of object to build."""
    first_version: int
    created_at: datetime


@dataclass(frozen=True)
class WithdrawalData:
    """The content of the notices that withdraw a study's results."""

    study_uid: str
    patient_study_attributes: dict[str, str]
    results: list[tuple[ResultType, InstanceReference]]
    last_version: int
    reason: str
    created_at: datetime


@dataclass(frozen=True)
class ReportData:
    """Everything that is needed to build any result object of one report version."""

    study_uid: str
    patient_study_attributes: dict[str, str]
    sources: list[ReportSource]
    """In order of arrival."""
    manifest: Manifest
    model_hash: str
    version: int
    created_at: datetime
    series: SeriesAssignment
    predecessors: dict[ResultType, InstanceReference]
    signature: Signature | None = None
    record_types: tuple[RecordType, ...] = ()
    """The objects to build for HL7 and FHIR destinations."""

    @property
    def outcome(self) -> Outcome:
        """The reviewer's outcome if the result is signed, or else the model's."""
        signed_outcome = self.signature.annotation.outcome if self.signature else None
        return signed_outcome or self.conclusion.outcome

    @cached_property
    def conclusion(self) -> StudyResult:
        """The model's result for the study."""
        return self.manifest.decision_config.classify_study(
            [frame.result for frame in self.distinct_frames]
        )

    @cached_property
    def distinct_frames(self) -> list[NamedFrame]:
        """The frames that count in the conclusion: of exact copies, only the first."""
        distinct: dict[object, NamedFrame] = {}
        for index, frame in enumerate(self.frames):
            digest = frame.result.readable and frame.source.frame_digests.get(frame.result.frame)
            distinct.setdefault(digest or index, frame)
        return list(distinct.values())

    def count_outcome(self, outcome: Outcome, site: Site | None = None) -> int:
        """Return the number of distinct frames with `outcome`, of `site` or by default of any."""
        return sum(
            frame.result.outcome is outcome and site in (None, frame.result.site)
            for frame in self.distinct_frames
        )

    @cached_property
    def image_names(self) -> list[str]:
        return build_image_names(self.sources)

    @cached_property
    def frames(self) -> list[NamedFrame]:
        labels = self.signature.labels if self.signature else {}
        uses_sites = self.manifest.scope.sites is not None
        frames = []
        for image_name, source in zip(self.image_names, self.sources, strict=True):
            has_several_frames = len(source.results) > 1
            for result in source.results:
                name = f"{image_name}, frame {result.frame}" if has_several_frames else image_name
                label = labels.get((source.reference.uid, result.frame), FrameLabel())
                site = label.site or (result.site if uses_sites else None)
                frames.append(NamedFrame(name, source, result, label, site))
        return frames

    def _merge_regions(self, frame: NamedFrame) -> list[Region]:
        """Return the reviewer's regions, and the model's unless the reviewer overruled them."""
        reviewer_regions = {
            region.bounding_box: Region(
                x=region.x, y=region.y, size=region.size, probability=region.positive
            )
            for region in frame.label.regions
        }
        model_regions = {
            (region.x, region.y, region.size): region for region in frame.result.regions
        }
        regions = (
            reviewer_regions if self._is_overruled(frame) else model_regions | reviewer_regions
        )
        return list(regions.values())

    def get_outlined_regions(self, frame: NamedFrame) -> list[Region]:
        """Return the positive regions.

        A positive frame always includes its most probable region, even if that is under 50%.
        """
        regions = self._merge_regions(frame)
        if not self.is_model_finding_upheld(frame):
            return [region for region in regions if region.probability == 1]
        max_probability = max(region.probability for region in frame.result.regions)
        return [
            region
            for region in regions
            if region.probability > 0.5 or region.probability == max_probability
        ]

    def is_in_scope(self, frame: NamedFrame) -> bool:
        """Return whether the frame is in the bundle's scope, at the reviewer's site if any."""
        scope, light = self.manifest.scope, frame.result.light
        if frame.label.site is None:
            return frame.result.in_scope
        is_other_light = scope.light and light and light is not scope.light
        return scope.includes_site(frame.label.site) and not is_other_light

    def is_model_finding_upheld(self, frame: NamedFrame) -> bool:
        """Return whether the model found the frame positive, and no review overrules that."""
        return frame.result.outcome is Outcome.POSITIVE and not self._is_overruled(frame)

    def _is_overruled(self, frame: NamedFrame) -> bool:
        """Return whether the frame's label or the signed outcome contradicts the model."""
        if frame.label.mark:
            return frame.label.mark.value != frame.result.outcome.value
        if not self.is_in_scope(frame):
            return True
        excludes_finding = self.outcome in (Outcome.NEGATIVE, Outcome.NOT_ASSESSABLE)
        return (
            bool(self.signature)
            and excludes_finding
            and frame.result.outcome is not Outcome.NEGATIVE
        )

    def get_frames_with_outcome(self, outcome: Outcome) -> list[NamedFrame]:
        """Return the frames that the model gave `outcome`, the most probable first."""
        frames = [frame for frame in self.frames if frame.result.outcome is outcome]
        return sorted(frames, key=lambda frame: -(frame.result.probability or 0))


class NumberedImage(Protocol):
    """An image with a Series Number and an Instance Number."""

    @property
    def series_number(self) -> int | None: ...
    @property
    def instance_number(self) -> int | None: ...


def build_image_names(images: Sequence[NumberedImage]) -> list[str]:
    """Return a name for each image: by its numbers if all are unique, or else by arrival."""
    numbers = [(image.series_number, image.instance_number) for image in images]
    if len(set(numbers)) < len(numbers) or any(instance is None for _, instance in numbers):
        return [f"Image {position} in order of arrival" for position in range(1, len(numbers) + 1)]
    if len({series for series, _ in numbers}) == 1:
        return [f"Image {instance}" for _, instance in numbers]
    return [f"Series {series or 0}, image {instance}" for series, instance in numbers]
