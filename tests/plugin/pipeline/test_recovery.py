"""A failure stays with its item, and sending again repairs it."""

import shutil
import time
from concurrent.futures import BrokenExecutor, Future
from contextlib import suppress
from datetime import timedelta
from unittest.mock import patch

import pytest
from sqlalchemy import select, update

from monai_bundle.core.errors import ResourceError
from monai_bundle.inference.manifest import Bundle
from plugin import registry
from plugin.database.tables import Delivery, Image, RetrievalRequest, Study, get_utc_now
from plugin.pipeline.fingerprinting import MAX_CRASHES
from plugin.pipeline.retention import RetentionStage
from plugin.runtime import progress_monitor
from testkit.dicom import build_uncompressed, copy_with
from testkit.pipeline import build_tiny_study, open_pipeline


def get_image_path(pipeline, image_id):
    with pipeline.harness.database.begin_read() as session:
        return pipeline.installation.spool.get_path(session.get_one(Image, image_id).file)


def execute_statement(pipeline, statement):
    with pipeline.harness.database.begin_write() as session:
        session.execute(statement)


def apply_retention(pipeline):
    retention = RetentionStage(pipeline.installation, 1e-9)
    while retention._run_step() == 0 and retention._after_id:
        pass


def damage_model(pipeline, bundle):
    shutil.rmtree(pipeline.installation.models_directory / Bundle.open(bundle).hash)
    registry._open_bundle.cache_clear()


def fail_with(error):
    def submit(*_):
        (future := Future()).set_exception(error)
        return future

    return submit


@pytest.mark.parametrize("same_bytes", [True, False])
@pytest.mark.parametrize("damage", ["missing", "swapped"])
def test_resend_repairs_a_bad_spool_file(pipeline, damage, same_bytes):
    pipeline.receive_objects(images := build_tiny_study(range(4)))
    get_image_path(pipeline, 1).unlink()
    if damage == "swapped":
        shutil.copyfile(get_image_path(pipeline, 2), get_image_path(pipeline, 1))
    pipeline.run_until_idle()
    assert pipeline.get_report_data().conclusion.assessed == 3
    resent = images[0] if same_bytes else copy_with(images[0], ImageComments="resent")
    assert pipeline.deliver_images([resent]) == ["delivered"]
    assert pipeline.get_report_data().conclusion.assessed == 4


def test_resend_of_an_undecodable_image_makes_no_new_version(pipeline):
    images = build_tiny_study(range(4))
    images[0] = copy_with(images[0], Rows=9)
    pipeline.deliver_images(images)
    pipeline.deliver_images([images[0], copy_with(images[0], ImageComments="resent")])
    assert (pipeline.run_until_idle(), len(pipeline.get_sent())) == (["delivered"], 1)


def test_resend_takes_a_new_routing_rule(tmp_path, bundle):
    images = build_tiny_study(BodyPartExamined="COLON")
    with open_pipeline(tmp_path, bundle) as pipeline:
        assert pipeline.deliver_images(images) == ["skipped"]
    rule = {"body_part": "COLON", "action": "analyse"}
    with open_pipeline(tmp_path, None, routing=[rule]) as pipeline:
        assert pipeline.deliver_images(images) == ["delivered"]


def test_resend_delivers_a_study_that_was_backfilled_without_send(pipeline):
    pipeline.archive.objects = images = build_tiny_study()
    pipeline.run_backfill(send=False)
    assert pipeline.run_until_idle() == ["reported"]
    pipeline.receive_objects(images)
    assert (pipeline.run_until_idle(), len(pipeline.archive.received)) == (["delivered"], 3)


@pytest.mark.parametrize("concluded", [False, True])
def test_resend_restores_images_that_retention_removed_before_any_model(
    tmp_path, bundle, concluded
):
    with open_pipeline(tmp_path, None) as pipeline:
        pipeline.deliver_images(images := build_tiny_study())
        apply_retention(pipeline)
        pipeline.activate_model(bundle)
        if concluded:
            assert pipeline.run_until_idle() == ["reported"]
        assert pipeline.deliver_images(images) == ["delivered"]
        assert pipeline.get_report_data().conclusion.assessed == 3


def test_resend_reaches_a_destination_whose_senders_were_mistyped(tmp_path, bundle):
    with open_pipeline(tmp_path, bundle, {"senders": ["PAX"]}) as pipeline:
        assert pipeline.deliver_images(images := build_tiny_study()) == ["reported"]
    with open_pipeline(tmp_path, None, {"senders": ["PACS"]}) as pipeline:
        assert pipeline.deliver_images(images) == ["delivered"]


def test_version_without_objects_is_not_delivered(tmp_path, bundle):
    *images, late = build_tiny_study(range(4))
    with open_pipeline(tmp_path, bundle) as pipeline:
        pipeline.deliver_images(images)
    disabled = dict.fromkeys(("text", "outlines", "sheet"), False)
    with open_pipeline(tmp_path, None, results=disabled) as pipeline:
        assert pipeline.deliver_images([late]) == ["reported"]


def test_images_of_a_c_move_that_arrive_late_are_not_sent(pipeline):
    images = build_tiny_study()
    with pipeline.harness.database.begin_write() as session:
        session.add_all(
            RetrievalRequest(instance_uid=i.SOPInstanceUID, send_results=False) for i in images
        )
    assert pipeline.deliver_images(images) == ["reported"]
    assert pipeline.deliver_images(images) == ["delivered"]


def test_retention_removes_summary_images(pipeline):
    pipeline.deliver_images(build_tiny_study())
    apply_retention(pipeline)
    assert len(list(pipeline.installation.spool.iter_names())) == 2
    assert "2 files" in pipeline.harness.run_command(
        "backup", pipeline.harness.config.parent / "backup"
    )


def test_lack_of_resources_defers_one_image_and_is_never_final(pipeline):
    pipeline.receive_objects(build_tiny_study())
    with patch.object(pipeline.workers, "submit_scoring", fail_with(ResourceError("no memory"))):
        for _ in range(2 * MAX_CRASHES):
            execute_statement(pipeline, update(Image).values(retry_at=None))
            assert pipeline.run_until_idle() == ["failed"]
    assert "no memory" in pipeline.get_study(1).note
    assert pipeline.deliver_images(build_tiny_study((3, 4, 5), "B")) == ["failed", "delivered"]
    execute_statement(pipeline, update(Image).values(retry_at=None))
    assert pipeline.run_until_idle() == ["delivered", "delivered"]
    assert pipeline.get_report_data().conclusion.assessed == 3


def test_image_is_not_blamed_for_workers_that_die_as_they_start(pipeline):
    def raise_broken_executor(_):
        raise BrokenExecutor

    pipeline.receive_objects(build_tiny_study())
    dying = {
        "load_model": raise_broken_executor,
        "submit_scoring": fail_with(BrokenExecutor()),
        "is_crash": lambda _: True,
    }
    with patch.multiple(pipeline.workers, **dying):
        for _ in range(3 * MAX_CRASHES):
            with suppress(BrokenExecutor):
                pipeline.run_step("scoring")
    pipeline.run_until_idle()
    assert pipeline.get_report_data().conclusion.assessed == 3


def test_resend_waits_to_be_compared_while_workers_die_as_they_start(pipeline):
    (image,), (other,) = build_tiny_study([0]), build_tiny_study([1])
    pipeline.receive_objects([image, build_uncompressed(image, other.pixel_array)])
    with patch.object(pipeline.workers, "submit", fail_with(BrokenExecutor())):
        for _ in range(3 * MAX_CRASHES):
            with suppress(BrokenExecutor):
                pipeline.run_step("comparing")
    assert pipeline.get_holds() == []
    assert pipeline.run_until_idle() == ["held"]


@pytest.mark.parametrize("failing_types", [{"sheet"}, {"text", "outlines", "sheet"}])
def test_objects_that_fail_to_build_are_retried_and_stop_no_other(pipeline, failing_types):
    def build(report_data, result_type):
        if result_type in failing_types:
            raise MemoryError
        return build_object(report_data, result_type)

    build_object = pipeline.workers.build_object
    with patch.object(pipeline.workers, "build_object", build):
        assert pipeline.deliver_images(build_tiny_study()) == ["failed"]
        assert len(pipeline.archive.received) == 3 - len(failing_types)
    execute_statement(pipeline, update(Study).values(due_at=get_utc_now()))
    assert pipeline.run_until_idle() == ["delivered"]
    report_data_list = [
        pipeline.workers.report_data_by_uid[d.SOPInstanceUID] for d in pipeline.archive.received
    ]
    assert [report_data.version for report_data in report_data_list] == [1, 1, 1]


def test_damaged_retired_model_stops_only_the_study_that_needs_it(pipeline, bundle, other_bundle):
    *thinned, late_thinned = build_tiny_study(range(4))
    *intact, late_intact = build_tiny_study(range(4, 8), "B")
    pipeline.deliver_images(thinned)
    apply_retention(pipeline)
    pipeline.deliver_images(intact)
    pipeline.activate_model(other_bundle)
    damage_model(pipeline, bundle)
    states = pipeline.deliver_images(
        [late_thinned, late_intact, *build_tiny_study((8, 9, 10), "C")]
    )
    assert states == ["failed", "delivered", "delivered"]


def test_deadlines_hold_after_the_clock_is_set_back(pipeline):
    in_an_hour = get_utc_now() + timedelta(hours=1)
    pipeline.archive.available = False
    pipeline.deliver_images(build_tiny_study())
    pipeline.receive_objects(build_tiny_study((3, 4, 5), "B"))
    pipeline.run_until_idle("scoring", "reporting")
    pipeline.receive_objects(build_tiny_study((6, 7, 8), "C"))
    for table in (Delivery, Study):
        execute_statement(
            pipeline, update(table).where(table.due_at.is_not(None)).values(due_at=in_an_hour)
        )
    pipeline.archive.available = True
    time.sleep(2.1)  # the pause after the outage, and the interval of the clock check
    assert pipeline.run_until_idle() == ["delivered"] * 3


@pytest.fixture
def is_healthy(pipeline, monkeypatch):
    monkeypatch.setattr(progress_monitor, "STALL_TIMEOUT_SECONDS", 0.2)

    def step_and_check():
        time.sleep(0.25)
        for name in [*pipeline.stages] * 2:
            with suppress(registry.BundleError):
                pipeline.run_step(name)
        return not any(pipeline.stages[name]._monitor.stalled for name in ("scoring", "reporting"))

    return step_and_check


def test_health_survives_an_outage_and_a_hold(pipeline, is_healthy):
    pipeline.archive.available = False
    pipeline.deliver_images(images := build_tiny_study())
    pipeline.deliver_images([copy_with(images[0], PatientID="B")])
    assert is_healthy()


def test_health_fails_while_every_report_fails_and_until_one_succeeds(pipeline, is_healthy):
    with patch.object(pipeline.workers, "build_object", lambda *_: 1 / 0):
        pipeline.deliver_images(build_tiny_study())
        assert not is_healthy()
    pipeline.deliver_images(build_tiny_study((3, 4, 5), "B"))
    assert is_healthy()


def test_refused_object_leaves_no_file(pipeline):
    with pipeline.harness.database.engine.begin() as connection:
        connection.exec_driver_sql(
            "CREATE TRIGGER away BEFORE INSERT ON events BEGIN SELECT RAISE(ABORT, 'away'); END"
        )
    with pytest.raises(Exception, match="away"):
        pipeline.receive_objects(build_tiny_study())
    assert list(pipeline.installation.spool.iter_names()) == []
    with pipeline.harness.database.begin_read() as session:
        assert session.scalars(select(Image)).all() == []


def test_study_that_backfill_only_listed_is_not_recreated_after_its_removal(pipeline):
    pipeline.archive.objects = list(images := build_tiny_study())
    pipeline.receive_objects(images)
    pipeline.run_backfill(send=False)
    pipeline.archive.remove_study(images[0].StudyInstanceUID)
    pipeline.run_until_idle()
    assert pipeline.archive.received == []
