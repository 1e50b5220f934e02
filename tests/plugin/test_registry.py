"""Adding, activating and rolling back stored models."""

import shutil

import pytest

from monai_bundle.inference.manifest import Bundle
from plugin import registry
from plugin.core.errors import ApplicationError
from testkit.dicom import build_study, filter_results
from testkit.harness import ServiceHarness
from testkit.processes import run_antrum


def get_active_hash(harness):
    with harness.database.begin_read() as session:
        bundle = registry.get_active_bundle(harness.installation, session)
    return bundle and bundle.hash


def test_activate_needs_no_restart_and_rescores_whole_study(harness, pacs, bundle, other_bundle):
    first_hash, second_hash = Bundle.open(bundle).hash, Bundle.open(other_bundle).hash
    *images, late_image = build_study(4)
    pacs.send_images(images, harness.port)
    harness.wait_for_states("delivered")
    harness.run_command("model", "add", other_bundle)
    assert get_active_hash(harness) == first_hash
    harness.run_command("model", "activate", second_hash[:12])

    pacs.send_images([late_image], harness.port)
    reports = filter_results(pacs.wait_for_results(late_image.StudyInstanceUID, 6), "report")
    assert [report.SoftwareVersions[1] for report in reports] == [first_hash, second_hash]
    assert [event["model"] for event in harness.get_events("image_scored")] == [first_hash] * 3 + [
        second_hash
    ] * 4
    assert first_hash[:12] in harness.run_command("model", "rollback")
    assert "No model is active" in harness.run_command("model", "rollback")
    with pytest.raises(ApplicationError, match="no activation"):
        harness.run_command("model", "rollback")
    with pytest.raises(ApplicationError, match="not the number"):
        harness.run_command("model", "activate", "3")


def test_restart_keeps_active_model_unless_setting_changed(
    tmp_path, bundle, other_bundle, database_settings
):
    def start_service(configured):
        harness = ServiceHarness(tmp_path, configured, **database_settings)
        registry.apply_configured_bundle(
            harness.installation, configured and Bundle.open(configured)
        )
        return harness

    first_hash, second_hash = Bundle.open(bundle).hash, Bundle.open(other_bundle).hash
    assert get_active_hash(start_service(None)) is None
    assert get_active_hash(start_service(bundle)) == first_hash
    harness = start_service(None)
    assert get_active_hash(harness) is None
    start_service(bundle).run_command(
        "model", "add", copy := shutil.copytree(other_bundle, tmp_path / "copy")
    )
    shutil.rmtree(copy)
    harness.run_command("model", "activate", "2")
    assert (
        get_active_hash(start_service(bundle))
        == get_active_hash(start_service(None))
        == second_hash
    )
    assert get_active_hash(start_service(bundle)) == first_hash


def test_add_model_repairs_damaged_active_model(tmp_path, bundle):
    harness = ServiceHarness(tmp_path, None, [])

    def run_in_subprocess(*arguments):
        return run_antrum(*arguments, "--config", harness.config).stdout

    harness.run_command("model", "add", bundle)
    harness.run_command("model", "activate", "1")
    next(tmp_path.rglob("head.onnx")).write_bytes(b"cut")
    failed_checks = [
        line.split()[1] for line in run_in_subprocess("check").splitlines() if line[:3] == "fix"
    ]
    assert failed_checks == ["model:"]
    assert "damaged" in run_in_subprocess("model", "list")
    assert "model 1" in run_in_subprocess("model", "add", bundle)
    assert "Atrophic" in run_in_subprocess("model", "list")
