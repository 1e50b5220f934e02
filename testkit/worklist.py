"""Studies with chosen results in a stepped pipeline."""

from monai_bundle.core.results import FrameResult, Outcome, ScoredFrame
from testkit.pipeline import build_tiny_study


def receive_exam(pipeline, probability=0.9, patient=None, image_count=3, **attributes):
    """Receive and return a study whose frames all score `probability`, or are declined if None."""
    scored_frames = pipeline.workers.scored_frames_by_uid
    pixel_values = range(len(scored_frames), len(scored_frames) + image_count)
    patient = patient or f"P{len(scored_frames)}"
    images = build_tiny_study(
        pixel_values, patient, SpecificCharacterSet="ISO_IR 192", **attributes
    )
    for image in images:
        scored_frames[image.SOPInstanceUID] = ScoredFrame(_build_frame_result(probability))
    pipeline.archive.objects += images
    pipeline.receive_objects(images)
    return images


def _build_frame_result(probability):
    if probability is None:
        return FrameResult(outcome=Outcome.NOT_ASSESSABLE, reason="it is too dark")
    outcome = Outcome.POSITIVE if probability > 0.5 else Outcome.NEGATIVE
    return FrameResult(
        outcome=Outcome.INDETERMINATE if probability == 0.5 else outcome, probability=probability
    )
