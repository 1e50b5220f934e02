import json
import shutil

import pytest

from monai_bundle.core.errors import BundleError
from monai_bundle.inference.loading import load_component
from monai_bundle.inference.manifest import (
    CHECKSUM_KEY,
    CONFIG_PATH,
    METADATA_PATH,
    Bundle,
    compute_checksum,
    compute_file_digest,
)
from tests.monai_bundle.helpers import run_predict


@pytest.fixture
def released_root(release_directory, tmp_path):
    return shutil.copytree(release_directory / "bundle", tmp_path / "released")


@pytest.fixture
def current_root(bundle, tmp_path):
    return shutil.copytree(bundle, tmp_path / "current")


def edit_manifest(root, edit):
    metadata = json.loads((root / METADATA_PATH).read_text())
    edit(metadata["antrum"])
    (root / METADATA_PATH).write_text(json.dumps(metadata))


def replace_file(root, name, text):
    """Write `text` to a file of the bundle in `root`, with a matching digest and checksum."""

    def update_digests(manifest):
        manifest["files"][name] = compute_file_digest(root / name)
        if manifest.pop(CHECKSUM_KEY, None):
            manifest[CHECKSUM_KEY] = compute_checksum(manifest)

    (root / name).write_text(text)
    edit_manifest(root, update_digests)


def replace_config(root, **config):
    replace_file(root, CONFIG_PATH, json.dumps(config))


def test_bundle_in_path_with_monai_syntax_gives_same_results(bundle, drawn, tmp_path):
    moved = shutil.copytree(bundle, tmp_path / "@odd $name 100%")
    assert run_predict(moved, drawn / "normal/n0") == run_predict(bundle, drawn / "normal/n0")


def test_load_component_rejects_bundle_replaced_on_disk(bundle, tmp_path):
    opened = Bundle.open(shutil.copytree(bundle, tmp_path / "bundle"))
    with (opened.root / METADATA_PATH).open("a") as metadata:
        metadata.write(" ")
    with pytest.raises(BundleError, match="now holds another model"):
        load_component(opened, "scorer")


@pytest.mark.parametrize("root_fixture", ["released_root", "current_root"])
def test_predict_runs_no_code_of_bundle(request, root_fixture, drawn):
    root = request.getfixturevalue(root_fixture)
    expected = run_predict(root, drawn / "normal/n0")
    expressions = dict.fromkeys(("imports", "scorer", "network", "preprocessing"), "$1 / 0")
    replace_config(root, input_size=96, wide=False, **expressions)
    if root_fixture == "current_root":
        replace_file(root, "scripts/__init__.py", "1 / 0")
    assert run_predict(root, drawn / "normal/n0") == expected


def test_load_component_rejects_expression_as_parameter(current_root):
    replace_config(current_root, input_size="$48 * 2", wide=False)
    with pytest.raises(BundleError, match="input_size: Input should be a valid integer"):
        load_component(Bundle.open(current_root), "scorer")


def lower_threshold(manifest):
    manifest["rules"]["study"]["positive_above"] /= 2


@pytest.mark.parametrize(
    "edit",
    [
        lower_threshold,
        lambda manifest: manifest.update(cross_validated=True),
        lambda manifest: manifest["scope"].update(light="white"),
        lambda manifest: manifest["files"].pop("models/head.onnx"),
    ],
    ids=["threshold", "evidence", "scope", "weights"],
)
def test_bundle_open_rejects_edited_manifest(current_root, edit):
    edit_manifest(current_root, edit)
    with pytest.raises(BundleError, match="was edited after training"):
        Bundle.open(current_root)


def test_bundle_open_removes_evidence_of_edited_format_1(released_root):
    assert Bundle.open(released_root).manifest.performance
    edit_manifest(released_root, lower_threshold)
    edit_manifest(released_root, lambda manifest: manifest.update(validated=True))
    manifest = Bundle.open(released_root).manifest
    assert (manifest.cross_validated, manifest.performance) == (False, None)
    assert "edited after evaluation" in manifest.cross_validation_failures[-1]


def test_bundle_open_rejects_file_outside_bundle(released_root):
    replace_file(released_root, "../other", "")
    with pytest.raises(BundleError, match="outside the bundle"):
        Bundle.open(released_root)
