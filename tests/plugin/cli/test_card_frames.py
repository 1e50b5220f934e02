"""`antrum train --card-frames`, and the frames' exclusion from stored models."""

import shutil

import pytest
from PIL import Image

from monai_bundle.inference.manifest import Bundle
from plugin.core.errors import ApplicationError
from testkit.harness import ServiceHarness
from testkit.permissions import get_mode, run_unprivileged
from testkit.processes import ANY_FRAME, invoke_command

FRAMES_PATH = "docs/heat_maps.png"


@pytest.fixture(scope="module")
def bundle_with_frames(drawn, tmp_path_factory):
    root = tmp_path_factory.mktemp("card-frames") / "bundle"
    invoke_command("train", drawn, "--out", root, "--no-evaluate", "--card-frames", *ANY_FRAME)
    return root


def test_card_has_no_frames_by_default(bundle):
    assert not (bundle / FRAMES_PATH).exists()
    assert "heat_maps" not in (bundle / "docs/README.md").read_text()


def test_card_frames_writes_private_image(bundle_with_frames):
    with Image.open(bundle_with_frames / FRAMES_PATH) as image:
        assert image.format == "PNG"
    assert get_mode(bundle_with_frames / FRAMES_PATH) == 0o600
    assert "(heat_maps.png)" in (bundle_with_frames / "docs/README.md").read_text()


@pytest.mark.parametrize("mode", [0o600, 0], ids=["same account", "other account"])
def test_model_add_omits_frames(tmp_path, bundle_with_frames, mode):
    root = shutil.copytree(bundle_with_frames, tmp_path / "bundle")
    (root / FRAMES_PATH).chmod(mode)
    harness = ServiceHarness(tmp_path, None)
    process = run_unprivileged("model", "add", root, "--config", harness.config)
    assert process.returncode == 0, process.stderr
    stored_root = harness.installation.models_directory / Bundle.open(root).hash
    assert (stored_root / "docs/curves.png").exists()
    assert not (stored_root / FRAMES_PATH).exists()


def test_train_rejects_card_frames_with_reviewed(tmp_path):
    with pytest.raises(ApplicationError, match="--card-frames cannot be combined with --reviewed"):
        ServiceHarness(tmp_path, None).run_command("train", "--reviewed", "--card-frames")
