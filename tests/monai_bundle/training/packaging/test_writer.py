import pytest

from monai_bundle.core.errors import BundleError
from monai_bundle.inference.manifest import Bundle
from testkit.processes import invoke_command


def test_train_writes_format_2(bundle):
    assert Bundle.open(bundle).manifest.format == 2


def test_bundle_files_have_default_permissions(bundle, tmp_path):
    (tmp_path / "reference").touch()
    modes = {path.stat().st_mode for path in bundle.rglob("*") if path.is_file()}
    assert modes == {(tmp_path / "reference").stat().st_mode}


def test_train_does_not_overwrite_bundle(bundle, drawn):
    with pytest.raises(BundleError, match="already exists"):
        invoke_command("train", drawn, "--out", bundle)
