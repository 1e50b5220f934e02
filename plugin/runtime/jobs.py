"""The jobs of worker processes. Each is a pure function that imports the model lazily."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from monai_bundle.core.anatomy import FrameClassification
from monai_bundle.core.errors import AntrumError, BundleError, ResourceError, UnreadableImageError
from monai_bundle.core.results import Fingerprint, FrameResult
from monai_bundle.inference.manifest import Bundle
from plugin.core.errors import DamagedFileError
from plugin.core.result_types import RecordType, ResultType
from plugin.core.spool_file import SpoolFile
from plugin.reports.report_data import EncodedObject, ReportData, WithdrawalData

if TYPE_CHECKING:
    from monai_bundle.inference.scorer import Scorer

_MAX_CACHED_SCORERS = 3

_scorers: dict[str, Scorer] = {}


class ScoringError(AntrumError):
    """The job failed on this file, for no known reason."""


class ScoredFile(NamedTuple):
    """The result for each frame of a file, and the file's fingerprint if it is readable."""

    raw_results: list[FrameResult]
    """Before the bundle's scope is applied."""
    fingerprint: Fingerprint | None = None
    classifications: Mapping[int, FrameClassification] = {}
    """By frame number, without the frames that show too little to classify."""


class ClassifiedFile(NamedTuple):
    """The fields of ScoredFile that need no bundle."""

    fingerprint: Fingerprint
    classifications: Mapping[int, FrameClassification]


def load_model(bundle: Bundle) -> None:
    """Load `bundle` into this process's scorer cache, or raise BundleError."""
    from monai_bundle.inference.loading import load_scorer

    if bundle.hash not in _scorers:
        if len(_scorers) >= _MAX_CACHED_SCORERS:
            del _scorers[next(iter(_scorers))]
        try:
            scorer = load_scorer(bundle)
            # Otherwise the warm-up would delay the first image, and its failure count against it.
            scorer.warm_up()
        except Exception as error:
            raise BundleError(f"The model in {bundle.root} does not load: {error}") from error
        _scorers[bundle.hash] = scorer


def score_file(bundle: Bundle, file: SpoolFile) -> ScoredFile:
    """Return the results for `file`. An unreadable file has one result, which gives the reason."""
    from monai_bundle.frames.fingerprint import compute_fingerprint

    load_model(bundle)
    with _classify_errors():
        try:
            frames, scores = _scorers[bundle.hash].score_image(file.verify())
        except DamagedFileError as error:
            return ScoredFile([FrameResult.from_read_error(error)])
        return ScoredFile(
            [result for result, _ in scores],
            compute_fingerprint(frames) if frames else None,
            {result.frame: classification for result, classification in scores if classification},
        )


def classify_file(file: SpoolFile) -> ClassifiedFile | None:
    """Return the file's fingerprint, sites and light modes, or None if it is unreadable."""
    from monai_bundle.frames.fingerprint import compute_fingerprint
    from monai_bundle.frames.preprocessing import preprocess_file
    from monai_bundle.inference.frame_classifier import load_shipped_classifier

    with _classify_errors():
        try:
            frames = preprocess_file(file.verify())
        except UnreadableImageError, DamagedFileError:
            return None
        classifications = {
            frame.number: classification
            for frame, classification in load_shipped_classifier().sample_frames(frames)
            if classification
        }
        return ClassifiedFile(compute_fingerprint(frames), classifications)


def fingerprint_file(file: SpoolFile) -> Fingerprint | None:
    """Return the file's fingerprint, or None if it is damaged or does not decode."""
    from monai_bundle.frames.fingerprint import compute_fingerprint
    from monai_bundle.frames.preprocessing import preprocess_file

    with _classify_errors():
        try:
            return compute_fingerprint(preprocess_file(file.verify()))
        except UnreadableImageError, DamagedFileError:
            return None


def hash_pixels(file: SpoolFile | None) -> str | None:
    """Return a hash of every frame, or None if the file is missing, damaged or does not decode."""
    from monai_bundle.frames.fingerprint import hash_all_frames

    with _classify_errors():
        try:
            return hash_all_frames(file.verify()) if file else None
        except UnreadableImageError, DamagedFileError:
            return None


def build_result_object(report_data: ReportData, result_type: ResultType) -> EncodedObject:
    """Return the encoded DICOM object of `result_type`."""
    from plugin.reports.build import build_object

    return build_object(report_data, result_type)


def render_pdf(report_data: ReportData) -> bytes:
    """Return the result as a PDF."""
    from plugin.reports.pdf import build_pdf

    return build_pdf(report_data)


def build_record_object(report_data: ReportData, record_type: RecordType) -> EncodedObject:
    """Return the encoded content for HL7 and FHIR destinations."""
    from plugin.reports.record_content import build_record_content, encode_record_content

    with_pdf = record_type is RecordType.WITH_PDF
    return encode_record_content(build_record_content(report_data, with_pdf=with_pdf))


def build_notices(withdrawal: WithdrawalData) -> list[EncodedObject]:
    """Return the encoded withdrawal notices."""
    from plugin.reports import notices

    return notices.build_notices(withdrawal)


def render_frame(file: SpoolFile, frame_number: int, longest_side: int, crop: bool) -> bytes:
    """Return one frame as a JPEG of at most `longest_side` pixels on each side.

    With `crop`, it shows only the field of view, if there is one.
    """
    import simplejpeg

    from monai_bundle.frames.field_of_view import find_field_of_view
    from monai_bundle.frames.image_operations import limit_image_size
    from monai_bundle.frames.loader import load_frame

    pixels = load_frame(file.verify(), frame_number)
    if crop and (field_of_view := find_field_of_view(pixels)):
        pixels = field_of_view.pixels
    pixels = limit_image_size(pixels, longest_side)
    encoded: bytes = simplejpeg.encode_jpeg(pixels, 92)
    return encoded


@contextmanager
def _classify_errors() -> Iterator[None]:
    """Raise ResourceError for a temporary failure, and ScoringError for any other."""
    import cv2

    try:
        yield
    except ResourceError:
        raise
    except Exception as error:
        if isinstance(error, OSError):
            raise ResourceError(f"The file cannot be read now: {error.strerror}.") from error
        if isinstance(error, MemoryError) or (
            isinstance(error, cv2.error) and error.code == cv2.Error.StsNoMem
        ):
            raise ResourceError("There is not enough memory to analyse the image.") from error
        raise ScoringError(type(error).__name__) from error
