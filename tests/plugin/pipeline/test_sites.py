"""Sites and light modes through the pipeline, with constructed scores and with real frames."""

from functools import partial

import pytest
from sqlalchemy import select, update

from monai_bundle.core.anatomy import FrameClassification, ImagingMode, Site
from monai_bundle.core.results import FrameResult, Outcome, ScoredFrame
from monai_bundle.frames.loader import load_frame
from monai_bundle.inference.manifest import Bundle
from plugin.core.annotations import FrameLabel
from plugin.core.events import SERVICE
from plugin.database.tables import Assessment, Patient
from plugin.monitoring.agreement import count_rejections_by_week
from plugin.review import frame_queue, frames, sampling
from plugin.review.annotator import Annotator
from plugin.review.labels import FrameId
from plugin.runtime import jobs
from testkit import requirements
from testkit.dicom import build_study, copy_all_with
from testkit.pipeline import SIGNER, build_tiny_study, open_pipeline
from tests.plugin.review.helpers import list_training_images


def build_frame(upper_site, probability=0.05, colon_probability=0.0, mode=ImagingMode.WHITE):
    outcome = Outcome.POSITIVE if probability > 0.5 else Outcome.NEGATIVE
    classification = FrameClassification(
        site=Site.COLON if colon_probability > 0.5 else upper_site,
        upper_site=upper_site,
        colon_probability=colon_probability,
        mode=mode,
    )
    return ScoredFrame(FrameResult(outcome=outcome, probability=probability), classification)


ANTRUM, CORPUS, DUODENUM = map(build_frame, (Site.ANTRUM, Site.CORPUS, Site.DUODENUM))
POSITIVE_ANTRUM = build_frame(Site.ANTRUM, 0.95)
NARROW_BAND = build_frame(Site.ANTRUM, 0.95, mode=ImagingMode.NARROW_BAND)
COLON = build_frame(Site.CORPUS, 0.95, colon_probability=0.99)
COLON_LIKE_CORPUS = build_frame(Site.CORPUS, 0.6, colon_probability=0.7)


@pytest.fixture(scope="module")
def stomach_bundle(release_directory):
    """The atrophy bundle of release 0.1.0, which has the default scope and needs no training."""
    return release_directory / "bundle"


@pytest.fixture
def pipeline(tmp_path, stomach_bundle):
    with open_pipeline(tmp_path, stomach_bundle) as pipeline:
        yield pipeline


def build_scored_study(pipeline, scored_frames, **attributes):
    """Return a study whose images the pipeline's workers score as `scored_frames`."""
    images = build_tiny_study(range(len(scored_frames)), **attributes)
    for image, frame in zip(images, scored_frames, strict=True):
        pipeline.workers.scored_frames_by_uid[image.SOPInstanceUID] = frame
    return images


def get_stored_sites(pipeline):
    return [item.site for item in frame_queue.list_frames(pipeline.installation, 0, 1000)]


def get_site_outcomes(pipeline):
    (summary,) = pipeline.harness.get_studies()
    return {site: result.outcome for site, result in summary.sites.items()}


def remove_scopes(pipeline):
    """Make the assessments like those that release 0.1.0 stored."""
    with pipeline.harness.database.begin_write() as session:
        session.execute(update(Assessment).values(scope=None))


def test_conclusion_stores_site_results_and_excluded_count(
    tmp_path, stomach_bundle, database_settings
):
    scored_frames = [POSITIVE_ANTRUM] * 2 + [CORPUS] * 4 + [DUODENUM, NARROW_BAND]
    with open_pipeline(tmp_path, stomach_bundle, **database_settings) as pipeline:
        pipeline.deliver_images(build_scored_study(pipeline, scored_frames))
        assert get_site_outcomes(pipeline) == {"antrum": "positive", "corpus": "negative"}
        (event,) = pipeline.harness.get_events("study_reported")
        assert (event["outcome"], event["out_of_scope"]) == ("positive", 2)
        assert event["sites"]["corpus"]["assessed"] == 4
        with pipeline.harness.database.begin_read() as session:
            week = count_rejections_by_week(session)[-1]
        assert (week.frame_count, week.rejected_count) == (6, 0)


def test_colon_like_frame_in_gastroscopy_is_assessed_without_rescoring(pipeline):
    images = build_scored_study(pipeline, [ANTRUM] * 3 + [COLON_LIKE_CORPUS])
    pipeline.deliver_images(images)
    scored_events = pipeline.harness.get_events("image_scored")
    assert [event["frames"][0]["reason"] for event in scored_events] == [None] * 3 + ["colon"]
    (event,) = pipeline.harness.get_events("study_reported")
    assert event["assessed"] == 4
    assert event["changed_sites"] == [
        {"instance_uid": images[3].SOPInstanceUID, "frame": 1, "site": "corpus"}
    ]
    assert sampling.find_most_uncertain_frame(pipeline.installation, Annotator(SERVICE)).id == "4-1"


def test_unnamed_colonoscopy_is_skipped_with_note(pipeline):
    images = build_scored_study(pipeline, [COLON] * 5 + [CORPUS] * 3, StudyDescription=None)
    assert pipeline.deliver_images(images) == ["skipped"]
    assert "show a colonoscopy" in pipeline.get_study(1).note


def test_combined_study_in_any_arrival_order_is_concluded_from_stomach(pipeline):
    scored_frames = [ANTRUM] * 2 + [CORPUS] * 2 + [COLON] * 20
    images = build_scored_study(pipeline, scored_frames, StudyDescription=None)
    pipeline.deliver_images(sorted(images, key=lambda image: image.InstanceNumber % 4))
    conclusion = pipeline.get_report_data().conclusion
    assert (conclusion.outcome, conclusion.assessed, conclusion.out_of_scope) == ("negative", 4, 20)


def test_series_that_says_colonoscopy_is_no_evidence_for_procedure(pipeline):
    images = build_scored_study(
        pipeline, [ANTRUM] * 3 + [COLON] * 9, StudyDescription="Gastroscopy and colonoscopy"
    )
    pipeline.deliver_images(images[:3] + copy_all_with(images[3:], SeriesDescription="Colonoscopy"))
    assert pipeline.get_report_data().conclusion.outcome == "negative"


def test_late_images_resolve_sites_again(pipeline):
    images = build_scored_study(pipeline, [COLON_LIKE_CORPUS] + [ANTRUM] * 3)
    pipeline.deliver_images(images[:1])
    assert get_stored_sites(pipeline) == ["colon"]
    pipeline.deliver_images(images[1:])
    assert get_stored_sites(pipeline) == ["corpus"] + ["antrum"] * 3


@pytest.mark.parametrize(("late_frame", "first_version"), [(POSITIVE_ANTRUM, 1), (CORPUS, 2)])
def test_version_starts_new_series_only_if_site_outcome_changes(
    pipeline, late_frame, first_version
):
    images = build_scored_study(pipeline, [POSITIVE_ANTRUM] * 3 + [late_frame] * 2)
    pipeline.deliver_images(images[:3])
    pipeline.deliver_images(images[3:])
    report_data = pipeline.get_report_data()
    assert (report_data.outcome, report_data.series.first_version) == ("positive", first_version)


@pytest.mark.parametrize(
    "stages", [("fingerprinting", "reporting"), ("reporting", "fingerprinting")]
)
def test_sites_are_resolved_without_model_in_either_stage_order(tmp_path, stages):
    with open_pipeline(tmp_path, None) as pipeline:
        pipeline.receive_objects(build_scored_study(pipeline, [ANTRUM] * 2 + [COLON_LIKE_CORPUS]))
        for stage in stages:
            pipeline.run_until_idle(stage)
        assert pipeline.get_states() == ["collected"]
        assert get_stored_sites(pipeline) == ["antrum", "antrum", "corpus"]


def test_signing_assessments_without_scope_applies_earlier_rules(pipeline):
    pipeline.deliver_images(build_scored_study(pipeline, [CORPUS] * 3 + [DUODENUM]))
    assert pipeline.get_report_data().conclusion.antrum_missing
    remove_scopes(pipeline)
    pipeline.sign_study(1)
    pipeline.run_until_idle()
    conclusion = pipeline.get_report_data().conclusion
    assert (conclusion.outcome, conclusion.assessed, conclusion.sites) == ("negative", 4, {})


def test_late_image_rescores_assessments_without_scope(pipeline):
    images = build_scored_study(pipeline, [DUODENUM] + [ANTRUM] * 3)
    pipeline.deliver_images(images[:3])
    remove_scopes(pipeline)
    pipeline.deliver_images(images[3:])
    conclusion = pipeline.get_report_data().conclusion
    assert (conclusion.assessed, conclusion.out_of_scope) == (3, 1)


def test_training_set_has_corrected_or_else_resolved_site(pipeline):
    pipeline.deliver_images(
        build_scored_study(pipeline, [ANTRUM] * 2 + [COLON_LIKE_CORPUS, DUODENUM])
    )
    pipeline.save_review(1, {FrameId(4, 1): FrameLabel(site=Site.ANTRUM)})
    assert [(image.label, image.site) for image in list_training_images(pipeline.harness)] == [
        ("normal", site) for site in ("antrum", "antrum", "corpus", "antrum")
    ]


def test_site_correction_alone_is_audited_and_is_no_label(pipeline):
    pipeline.deliver_images(build_scored_study(pipeline, [ANTRUM] * 3))
    label = FrameLabel(site=Site.CORPUS)
    frames.update_label(pipeline.installation, Annotator(SIGNER.principal), FrameId(1, 1), label)
    assert [event["site"] for event in pipeline.harness.get_events("frame_labelled")] == ["corpus"]
    assert list_training_images(pipeline.harness) == []
    with pipeline.harness.database.begin_read() as session:
        assert session.scalars(select(Patient)).all() == []


def test_procedures_are_resolved_from_real_frames(pipeline, stomach_bundle):
    def load_frames(directory, pattern="*.jpg"):
        paths = sorted(requirements.require_data(directory).glob(pattern))
        return [load_frame(path) for path in paths]

    gastroscopy = load_frames("whole-exams/exam-a")
    colon_frames = load_frames("endoatlas/colon-polyp", "0[01]?.jpg")
    studies = [
        build_study(frames=load_frames("egid/images", "018-*"), patient="ATROPHIC"),
        build_study(frames=gastroscopy + colon_frames[10:], patient="BOTH"),
        build_study(frames=colon_frames[:10], patient="COLON", StudyDescription=None),
    ]
    pipeline.workers.score_file = partial(jobs.score_file, Bundle.open(stomach_bundle))
    states = pipeline.deliver_images([image for images in studies for image in images])
    assert states == ["delivered", "delivered", "skipped"]
    assert "show a colonoscopy" in pipeline.get_study(3).note
    atrophic, combined = (
        [frame.result for frame in pipeline.get_report_data(index).frames] for index in (0, 1)
    )
    # The frames next to the change of procedure may fall on either side of it.
    before_change, after_change = combined[: len(gastroscopy) - 2], combined[len(gastroscopy) + 2 :]
    assert Site.COLON not in {result.site for result in atrophic + before_change}
    assert sum(result.in_scope for result in atrophic) > len(atrophic) / 2
    assert {result.site for result in after_change} - {None} == {Site.COLON}
