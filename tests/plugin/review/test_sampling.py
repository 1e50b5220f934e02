"""Sampling strategies, leases, skips, undo and blinding for single frames."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from sqlalchemy import event, select, update

from monai_bundle.core.anatomy import Site
from plugin.audit.access import AccessAuditor
from plugin.core.annotations import FrameLabel, RegionLabel
from plugin.core.errors import ApplicationError, ConflictError, NotFoundError, PermissionDeniedError
from plugin.core.events import Principal, PrincipalType
from plugin.database.tables import Image, Lease, Study, StudyState, get_utc_now
from plugin.review import frame_queue, frames, sampling
from plugin.review.annotator import Annotator
from plugin.review.labels import FrameId
from plugin.review.sampling import SampleRequest, SamplingStrategy
from testkit.pipeline import open_pipeline
from tests.plugin.pipeline.test_sites import build_frame, build_scored_study

FIRST, SECOND = (Annotator(Principal(PrincipalType.USER, name)) for name in ("first", "second"))
BLIND = Annotator(Principal(PrincipalType.USER, "blind"), blind=True)
FRAME_IDS = {f"{number}-1" for number in range(1, 8)}


@pytest.fixture
def settings(request):
    """SQLite's, unless a test that uses `database_settings` runs on each backend."""
    is_parametrised = "database_settings" in request.fixturenames
    return request.getfixturevalue("database_settings") if is_parametrised else {}


@pytest.fixture
def pipeline(tmp_path, release_directory, settings):
    """Four frames of the corpus in order of uncertainty, two of the antrum, one out of scope."""
    scored_frames = [
        *(build_frame(Site.CORPUS, probability) for probability in (0.5, 0.4, 0.3, 0.2)),
        *[build_frame(Site.ANTRUM)] * 2,
        build_frame(Site.DUODENUM),
    ]
    with open_pipeline(tmp_path, release_directory / "bundle", **settings) as pipeline:
        pipeline.deliver_images(build_scored_study(pipeline, scored_frames))
        yield pipeline


def lease_frame(pipeline, annotator, strategy="doubt", **options):
    request = SampleRequest(strategy=strategy, **options)
    return sampling.lease_next_frame(pipeline.installation, annotator, request)


def save_label(pipeline, annotator, frame_id, label=None, **options):
    label = label or FrameLabel(mark="negative")
    frame_id = FrameId.from_string(frame_id)
    frames.update_label(pipeline.installation, annotator, frame_id, label, **options)


def expire_leases(pipeline, remaining_seconds=0):
    expires_at = get_utc_now() + timedelta(seconds=remaining_seconds)
    with pipeline.harness.database.begin_write() as session:
        session.execute(update(Lease).values(expires_at=expires_at))


def list_leases(pipeline):
    with pipeline.harness.database.begin_read() as session:
        return session.scalars(select(Lease)).all()


def renew_lease(pipeline, annotator):
    return sampling.renew_lease(pipeline.installation, annotator.principal, FrameId(1, 1))


def label_all_frames(pipeline, strategy):
    samples = []
    while sample := lease_frame(pipeline, FIRST, strategy):
        save_label(pipeline, FIRST, sample.id)
        samples.append(sample)
        assert len(samples) <= len(FRAME_IDS)
    return samples


@pytest.mark.usefixtures("database_settings")
def test_site_balanced_sampling_alternates_sites_in_scope_first(pipeline):
    sites = [sample.site for sample in label_all_frames(pipeline, "site_balanced")]
    assert sites == ["antrum", "corpus", "antrum", "corpus", "corpus", "corpus", "duodenum"]


def test_random_sampling_follows_shuffle_keys_and_wraps_around(pipeline, monkeypatch):
    with pipeline.harness.database.begin_write() as session:
        session.execute(update(Image).values(shuffle_key=10 - Image.id))
    monkeypatch.setattr(sampling, "generate_shuffle_key", lambda: 7)
    assert [s.image for s in label_all_frames(pipeline, "random")] == [3, 2, 1, 7, 6, 5, 4]


def test_concurrent_annotators_get_distinct_frames(pipeline):
    annotators = [Annotator(Principal(PrincipalType.USER, f"user{index}")) for index in range(8)]
    with ThreadPoolExecutor(8) as executor:
        samples = list(executor.map(lambda annotator: lease_frame(pipeline, annotator), annotators))
    assert sorted(sample.id for sample in samples if sample) == sorted(FRAME_IDS)


def test_lease_withholds_frame_from_others_until_it_expires(pipeline):
    assert [lease_frame(pipeline, a).id for a in (FIRST, SECOND, FIRST)] == ["1-1", "2-1", "1-1"]
    expire_leases(pipeline)
    assert lease_frame(pipeline, SECOND).id == "1-1"


@pytest.mark.usefixtures("database_settings")
def test_skip_withholds_frame_only_from_its_author_until_restored(pipeline):
    assert lease_frame(pipeline, FIRST, skip="1-1").id == "2-1"
    assert lease_frame(pipeline, FIRST, skip="2-1").id == "3-1"
    assert lease_frame(pipeline, SECOND).id == "1-1"
    assert lease_frame(pipeline, FIRST, restore_skipped=True).id == "2-1"


def test_sampling_excludes_held_study(pipeline):
    with pipeline.harness.database.begin_write() as session:
        session.execute(update(Study).values(held=True))
    assert [lease_frame(pipeline, FIRST, each) for each in SamplingStrategy] == [None] * 3
    assert frame_queue.count_images(pipeline.installation) == (0, 0)
    assert renew_lease(pipeline, FIRST).held


@pytest.mark.parametrize(("principal_type", "expected_count"), [("user", 1), ("token", 3)])
def test_only_token_accumulates_leases(pipeline, monkeypatch, principal_type, expected_count):
    with pipeline.harness.database.begin_write() as session:
        session.execute(update(Image).values(shuffle_key=Image.id))
    monkeypatch.setattr(sampling, "generate_shuffle_key", iter([1, 2, 3]).__next__)
    annotator = Annotator(Principal(PrincipalType(principal_type), "holder"))
    assert [lease_frame(pipeline, annotator, "random").image for _ in range(3)] == [1, 2, 3]
    assert len(list_leases(pipeline)) == expected_count


def test_renew_lease_extends_own_lease(pipeline):
    lease_frame(pipeline, FIRST)
    expire_leases(pipeline, remaining_seconds=60)
    assert not renew_lease(pipeline, FIRST).leased_to_other
    (lease,) = list_leases(pipeline)
    assert lease.expires_at > get_utc_now() + timedelta(minutes=5)


def test_renew_lease_reports_and_keeps_lease_of_other_annotator(pipeline):
    save_label(pipeline, SECOND, lease_frame(pipeline, SECOND).id)
    status = renew_lease(pipeline, FIRST)
    assert (status.leased_to_other, status.labelled, status.own_label) == (True, True, FrameLabel())
    assert [lease.holder for lease in list_leases(pipeline)] == ["second"]


def test_renew_lease_keeps_skip(pipeline):
    lease_frame(pipeline, FIRST, skip="1-1")
    renew_lease(pipeline, FIRST)
    assert lease_frame(pipeline, FIRST).id == "2-1"


def test_renew_lease_rejects_withdrawn_study(pipeline):
    with pipeline.harness.database.begin_write() as session:
        session.execute(update(Study).values(state=StudyState.WITHDRAWN))
    with pytest.raises(ApplicationError, match="withdrawn"):
        renew_lease(pipeline, FIRST)


def test_undo_restores_label_and_leases_frame_to_its_author(pipeline):
    save_label(pipeline, FIRST, "1-1", FrameLabel(site="antrum"))
    sample = lease_frame(pipeline, FIRST)
    save_label(pipeline, FIRST, "1-1", FrameLabel(mark="positive", site="colon"))
    expire_leases(pipeline)
    save_label(pipeline, FIRST, "1-1", FrameLabel(**dict(sample.own_label)), is_undo=True)
    assert lease_frame(pipeline, SECOND).id == "2-1"
    assert lease_frame(pipeline, FIRST) == sample
    (undo_event,) = pipeline.harness.get_events("frame_label_undone")
    assert (undo_event["actor"], undo_event["mark"], undo_event["site"]) == (
        "first",
        None,
        "antrum",
    )


def test_update_label_rejects_other_finding(pipeline):
    with pytest.raises(ConflictError, match="now 'atrophic'"):
        save_label(pipeline, FIRST, "1-1", expected_finding="polyp")


def test_blind_annotator_gets_nothing_that_depends_on_prediction(pipeline):
    installation, auditor = pipeline.installation, AccessAuditor(pipeline.installation)
    region_label = FrameLabel(regions=[RegionLabel(x=0, y=0, size=8, positive=True)])
    for operation in (
        lambda: lease_frame(pipeline, BLIND),
        lambda: sampling.find_most_uncertain_frame(installation, BLIND),
        lambda: frames.read_prediction(installation, auditor, BLIND, FrameId(1, 1)),
        lambda: save_label(pipeline, BLIND, "1-1", region_label),
    ):
        with pytest.raises(PermissionDeniedError):
            operation()
    save_label(pipeline, FIRST, "1-1")
    with pytest.raises(NotFoundError):
        frames.read_label(installation, auditor, BLIND, FrameId(1, 1))


@pytest.mark.parametrize("strategy", SamplingStrategy)
def test_sampling_query_searches_queue_index_without_sorting(pipeline, strategy):
    engine, plans = pipeline.harness.database.engine, []

    @event.listens_for(engine, "before_cursor_execute")
    def explain_query(connection, cursor, statement, parameters, *_):
        if "file IS NOT NULL" in statement:
            plans.append(str(list(cursor.execute(f"EXPLAIN QUERY PLAN {statement}", parameters))))

    lease_frame(pipeline, FIRST, strategy)
    assert plans
    for plan in plans:
        assert "SEARCH images USING INDEX ix_images_queue_" in plan
        assert "SCAN" not in plan
        assert "TEMP B-TREE" not in plan
