"""`antrum erase`."""

import pytest
from sqlalchemy import select

from plugin.core.annotations import FrameLabel
from plugin.core.errors import ApplicationError
from plugin.database.tables import Base
from plugin.review.labels import FrameId
from testkit.dicom import copy_all_with
from testkit.pipeline import build_tiny_study, open_pipeline

PATIENT = {
    "patient": "ZX81907",
    "PatientName": "Quixote^Zebedee",
    "PatientBirthDate": "19310517",
    "AccessionNumber": "ACC55123",
}
IDENTIFIERS = ("zx81907", "quixote", "zebedee", "19310517", "acc55123")


def dump_database(pipeline):
    """Return all rows as lower-case text."""
    with pipeline.harness.database.begin_read() as session:
        tables = Base.metadata.sorted_tables
        return str([session.execute(select(table)).all() for table in tables]).lower()


def list_patient_ids(pipeline):
    return [study.patient_id for study in pipeline.harness.get_studies()]


def test_erase_leaves_no_identifier_and_keeps_other_patients(tmp_path, bundle, database_settings):
    with open_pipeline(tmp_path, bundle, **database_settings) as pipeline:
        run_command, spool = pipeline.harness.run_command, pipeline.installation.spool
        pipeline.deliver_images(build_tiny_study((7, 8, 9), "OTHER"))
        other_files = set(spool.iter_names())
        pipeline.deliver_images(images := build_tiny_study(**PATIENT))
        pipeline.save_review(2, {FrameId(4, 1): FrameLabel(mark="other")})
        pipeline.sign_study(2)
        pipeline.archive.available = False
        pipeline.deliver_images(build_tiny_study((3, 4, 5), **PATIENT))
        run_command("audit", "show", "--patient", "ZX81907")

        before = dump_database(pipeline)
        output = run_command("erase", "--patient", "ZX81907", "--dry-run")
        assert "images: 6, results: 3, reviews: 1, frame labels: 1" in output
        assert "Erased." not in run_command("erase", "--patient", "ZX81907"), "it is unconfirmed"
        assert dump_database(pipeline) == before

        run_command("erase", "--patient", "ZX81907", input="y\n")
        content = dump_database(pipeline).encode()
        content += b"".join(path.read_bytes() for path in tmp_path.glob("data/antrum.db*")).lower()
        assert [text for text in IDENTIFIERS if text.encode() in content] == []
        assert set(spool.iter_names()) == other_files
        assert list_patient_ids(pipeline) == ["OTHER"]
        assert len(pipeline.harness.get_events("patient_erased")) == 2
        run_command("backup", tmp_path / "backup")

        pipeline.archive.available = True
        pipeline.retry_deliveries()
        pipeline.receive_objects(images)
        pipeline.run_until_idle()
        assert [(each.id, each.state) for each in pipeline.harness.get_studies()] == [
            (1, "delivered"),
            (4, "delivered"),
        ]


@pytest.mark.parametrize(
    ("difference", "option"),
    [({"IssuerOfPatientID": "SOUTH"}, "--issuer"), ({"PatientName": "Other^Person"}, "--study")],
)
def test_erase_refuses_shared_id_until_narrowed(pipeline, difference, option):
    attributes = PATIENT | {"IssuerOfPatientID": "NORTH"}
    pipeline.deliver_images(images := build_tiny_study(**attributes))
    pipeline.deliver_images(build_tiny_study((3, 4, 5), **attributes | difference))
    with pytest.raises(ApplicationError, match="Several people"):
        pipeline.harness.run_command("erase", "--patient", "ZX81907")
    value = "NORTH" if option == "--issuer" else images[0].StudyInstanceUID
    assert "which stay: 1" in pipeline.harness.run_command(
        "erase", "--patient", "ZX81907", option, value, "--yes"
    )
    assert [study.id for study in pipeline.harness.get_studies()] == [2]


def test_erase_waits_for_hold_and_removes_images_filed_under_wrong_patient(pipeline):
    pipeline.deliver_images(images := build_tiny_study(patient="WRONG"))
    pipeline.archive.remove_study(images[0].StudyInstanceUID)
    pipeline.deliver_images(copy_all_with(images, PatientID="RIGHT"))
    with pytest.raises(ApplicationError, match="Hold 1"):
        pipeline.harness.run_command("erase", "--patient", "RIGHT")
    pipeline.resolve_hold("second")
    pipeline.run_until_idle()
    for task in pipeline.get_tasks():
        pipeline.harness.run_command("tasks", "close", task.id)
    pipeline.harness.run_command("erase", "--patient", "RIGHT", "--yes")
    assert list(pipeline.installation.spool.iter_names()) == []


def test_erase_during_delivery_marks_no_other_delivery_as_sent(pipeline):
    def erase_and_receive_other_study(_):
        pipeline.archive.before_store = lambda dataset: None
        pipeline.harness.run_command("erase", "--patient", "A", "--yes")
        pipeline.receive_objects(build_tiny_study((3, 4, 5), "B"))
        pipeline.run_until_idle("scoring", "fingerprinting", "reporting")

    pipeline.archive.before_store = erase_and_receive_other_study
    pipeline.deliver_images(build_tiny_study())
    assert [dataset.PatientID for dataset in pipeline.archive.received] == ["A", "B", "B", "B"]
