"""`antrum upgrade-bundle`, on the format 1 bundle that Antrum 0.1.0 wrote."""

import json
from pathlib import Path

import pytest

from monai_bundle.core.errors import BundleError
from monai_bundle.inference.manifest import (
    CARD_FRAMES_PATH,
    CARD_PATH,
    CONFIG_PATH,
    METADATA_PATH,
    Bundle,
)
from testkit.permissions import get_mode
from testkit.processes import ANY_FRAME, invoke_command
from tests.monai_bundle.helpers import assert_graphs_match_network, list_probabilities, run_predict

FIXTURE_DIRECTORY = Path(__file__).parents[3] / "released/0.1.0"
EXPECTED = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())


@pytest.fixture(scope="module")
def released(release_directory):
    return Bundle.open(release_directory / "bundle")


@pytest.fixture(scope="module")
def upgraded(released, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("upgraded") / "bundle"
    invoke_command("upgrade-bundle", released.root, "--out", output_directory, *ANY_FRAME)
    return Bundle.open(output_directory)


def read_files(root):
    return {
        str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()
    }


def test_upgraded_bundle_returns_recorded_probabilities(upgraded, release_directory):
    results = run_predict(upgraded.root, release_directory / "inputs")
    actual = {Path(result["path"]).name: result for result in results}
    assert actual.keys() == EXPECTED["predictions"].keys()
    for name, expected in EXPECTED["predictions"].items():
        assert actual[name]["outcome"] == expected["outcome"]
        assert list_probabilities(actual[name]) == pytest.approx(
            list_probabilities(expected), abs=1e-4
        )


def test_released_weights_load_before_and_after_upgrade(released, upgraded):
    assert_graphs_match_network(released.root)
    assert_graphs_match_network(upgraded.root)


def test_upgrade_changes_only_config_metadata_and_card(released, upgraded, bundle):
    before, after = read_files(released.root), read_files(upgraded.root)
    assert after.keys() >= {*before, *Bundle.open(bundle).manifest.files}
    changed_names = {name for name in before if before[name] != after[name]}
    assert changed_names == {CONFIG_PATH, METADATA_PATH, CARD_PATH}


def test_upgrade_keeps_manifest_except_format_and_digests(released, tmp_path):
    invoke_command("upgrade-bundle", released.root, "--out", tmp_path / "bundle")
    upgraded = Bundle.open(tmp_path / "bundle")
    expected = released.manifest.model_copy(update={"format": 2, "files": upgraded.manifest.files})
    assert upgraded.manifest == expected


def test_upgrade_to_other_scope_removes_evidence(released, tmp_path):
    invoke_command("upgrade-bundle", released.root, "--out", tmp_path / "new", "--sites", "colon")
    assert released.manifest.performance
    assert Bundle.open(tmp_path / "new").manifest.performance is None
    assert "not evaluated on the colon" in (tmp_path / "new" / CARD_PATH).read_text().split("#")[0]


def test_upgrade_replaces_hash_on_card(released, upgraded):
    expected = (released.root / CARD_PATH).read_text().replace(released.hash, upgraded.hash)
    assert upgraded.hash != released.hash == EXPECTED["bundle_hash"]
    card = (upgraded.root / CARD_PATH).read_text()
    assert card.partition("## Data")[2] == expected.partition("## Data")[2] != ""
    assert (upgraded.hash in card, released.hash in card) == (True, False)
    assert card.count("Research only") == 1


def test_upgrade_makes_card_frames_private(upgraded):
    assert get_mode(upgraded.root / CARD_FRAMES_PATH) == 0o600


def test_upgrade_rejects_current_format(upgraded, tmp_path):
    with pytest.raises(BundleError, match="already has bundle format 2"):
        invoke_command("upgrade-bundle", upgraded.root, "--out", tmp_path / "bundle")


def test_upgrade_does_not_overwrite_source(released):
    with pytest.raises(BundleError, match="already exists"):
        invoke_command("upgrade-bundle", released.root, "--out", released.root)
