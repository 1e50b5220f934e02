"""Consistency of the spool with the database through retention, backup and restore."""

import os
import threading
import time
from datetime import timedelta

import pytest
from sqlalchemy import select

from monai_bundle.inference.manifest import Bundle
from plugin.core.errors import ApplicationError
from plugin.database.tables import Image
from plugin.pipeline import retention
from testkit import dicom
from testkit.console import ConsoleClient
from testkit.dicom import build_study, filter_results, get_report_text
from testkit.harness import ServiceHarness, build_destination
from testkit.processes import wait_until

ONE_SECOND_IN_DAYS = 1 / 86400


def get_patient_ids_with_files(harness):
    with harness.database.begin_read() as session:
        images = session.scalars(select(Image).where(Image.file.is_not(None))).all()
        assert all(harness.installation.spool.get_path(image.file).exists() for image in images)
        return {image.study.patient_id for image in images}


def test_retention_keeps_needed_files_and_reports_count_removed_images(
    tmp_path, bundle, other_bundle, pacs, database_settings
):
    *images, late_image = build_study(4, patient="OLD")
    destinations = [
        build_destination(pacs),
        build_destination(pacs, name="down", port=1, senders=["ROOM"]),
    ]
    settings = {"listener": {"allowed_callers": ["PACS", "ROOM"]}, **database_settings}
    with ServiceHarness(tmp_path, bundle, destinations, **settings).run() as harness:
        pacs.send_images(images + build_study(3, patient="LABELLED"), harness.port)
        pacs.ae_title = "ROOM"
        pacs.send_images(build_study(3, patient="UNDELIVERED"), harness.port)
        pacs.ae_title = "PACS"
        harness.wait_for_states("delivered", "delivered", "failed")
        ConsoleClient(harness).open_study(2).save(labels={0: {"mark": "positive"}})
    spool = harness.installation.spool
    preexisting_file = spool.get_path(spool.write_file([b"older than the database"]).name)
    os.utime(preexisting_file, (0, 0))
    file_count = len(list(spool.iter_names()))

    with ServiceHarness(
        tmp_path, other_bundle, destinations, retention_days=ONE_SECOND_IN_DAYS, **settings
    ).run() as harness:
        wait_until(
            lambda: len(list(spool.iter_names())) == file_count - 4
        )  # with its summary image
        assert get_patient_ids_with_files(harness) == {"LABELLED", "UNDELIVERED"}
        assert "Removed after retention" in ConsoleClient(harness, "two").open_study(1).html
        pacs.send_images([late_image], harness.port)
        report = filter_results(pacs.wait_for_results(late_image.StudyInstanceUID, 6), "report")[-1]
    assert "seen in 4 of 4" in get_report_text(report)
    assert (len(dicom.get_evidence_uids(report)), report.SoftwareVersions[1]) == (
        4,
        Bundle.open(bundle).hash,
    )
    assert preexisting_file.exists()


def test_retention_removes_orphaned_file(tmp_path, monkeypatch):
    monkeypatch.setattr(retention, "_PASS_INTERVAL", timedelta(seconds=1))
    with ServiceHarness(tmp_path, None, retention_days=ONE_SECOND_IN_DAYS).run() as harness:
        time.sleep(0.05)  # a file's time is coarser than an event's
        harness.installation.spool.write_file([b"no row names it"])
        wait_until(lambda: not list(harness.installation.spool.iter_names()))


def test_backup_under_load_restores_to_working_installation(
    tmp_path, bundle, pacs, database_settings, postgresql
):
    (source_directory := tmp_path / "old").mkdir()
    (target_directory := tmp_path / "new").mkdir()
    *images, late_image = build_study(4)
    with ServiceHarness(
        source_directory, bundle, [build_destination(pacs)], **database_settings
    ).run() as harness:
        pacs.send_images(images, harness.port)
        harness.wait_for_states("delivered")
        ConsoleClient(harness).open_study(1).save("accept", comment="kept")
        sender_thread = threading.Thread(
            target=pacs.send_images, args=(build_study(30, patient="P2"), harness.port)
        )
        sender_thread.start()
        wait_until(lambda: len(harness.get_studies()) == 2)
        assert "Backed up" in harness.run_command("backup", tmp_path / "backup")
        sender_thread.join()
        with pytest.raises(ApplicationError, match="in use"):
            harness.run_command("restore", tmp_path / "backup")
        with pytest.raises(ApplicationError, match="not a finished backup"):
            harness.run_command("restore", source_directory)

    # Into the other database backend.
    other_storage = {} if database_settings else {"database_url": postgresql.create_database()}
    harness = ServiceHarness(target_directory, bundle, [build_destination(pacs)], **other_storage)
    harness.run_command("restore", tmp_path / "backup")
    assert get_patient_ids_with_files(harness) == {"P1", "P2"}
    with harness.run():
        assert "kept" in ConsoleClient(harness, "two").open_study(1).html
        pacs.send_images([late_image], harness.port)
        harness.wait_for_states("reopened", "delivered")
    report = filter_results(pacs.wait_for_results(late_image.StudyInstanceUID, 6), "report")[-1]
    assert (report.InstanceNumber, len(dicom.get_evidence_uids(report))) == (2, 4)

    next((tmp_path / "backup/spool").rglob("*.dcm")).write_bytes(b"damaged")
    with pytest.raises(ApplicationError, match="1 spool files are missing or damaged"):
        ServiceHarness(tmp_path, None).run_command("restore", tmp_path / "backup")
