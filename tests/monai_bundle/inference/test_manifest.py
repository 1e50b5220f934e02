import copy
import json
from functools import reduce
from operator import getitem

import pytest

from monai_bundle.core.errors import BundleError, DataError
from monai_bundle.inference.manifest import METADATA_PATH, Bundle, Finding

# Every key of bundle format 1 as released, with values that differ from the defaults. Do not edit.
RELEASED_THRESHOLDS = {
    "calibrated": True,
    "slope": 1.5,
    "offset": -0.5,
    "negative_below": 0.1,
    "positive_above": 0.8,
}
RELEASED_MANIFEST = {
    "format": 1,
    "finding": {"label": "atrophic", "name": "Atrophy", "code": "84568007", "scheme": "SCT"},
    "profile": "default",
    "rules": {
        **{level: dict(RELEASED_THRESHOLDS) for level in ("region", "image", "study")},
        "min_frames": 5,
        "min_share": 0.1,
        "patchy_share": 0.3,
    },
    "checks_site": False,
    "demonstration": False,
    "validated": False,
    "not_validated_because": ["too few patients"],
    "performance": {
        "patients": 8,
        "auc": 0.9,
        "auc_interval": [0.7, 1.0],
        "sensitivity": 0.8,
        "specificity": 0.7,
    },
    "files": {},
}


def list_key_paths(values):
    for key, value in values.items():
        yield (key,)
        if isinstance(value, dict):
            yield from ((key, *path) for path in list_key_paths(value))


def open_bundle(root, manifest):
    (root / METADATA_PATH).parent.mkdir()
    (root / METADATA_PATH).write_text(json.dumps({"antrum": manifest}))
    return Bundle.open(root)


def test_bundle_open_loads_every_released_key(tmp_path):
    manifest = open_bundle(tmp_path, RELEASED_MANIFEST).manifest
    added_keys = dict.fromkeys(("scope", "site_performance", "measured_without_scope"), True)
    added_keys["decision_config"] = {"result_sites", "requires_antrum"}
    values = manifest.model_dump(mode="json", exclude=added_keys)
    values["validated"] = values.pop("cross_validated")
    values["not_validated_because"] = values.pop("cross_validation_failures")
    assert values == RELEASED_MANIFEST


@pytest.mark.parametrize(
    ("label", "expected"),
    [("atrophic", "the stomach in white light"), ("gim", "any site in any light")],
)
def test_bundle_open_gives_format_1_its_findings_default_scope(tmp_path, label, expected):
    finding = Finding.from_label(label).model_dump()
    manifest = open_bundle(tmp_path, RELEASED_MANIFEST | {"finding": finding}).manifest
    assert manifest.scope.format_description() == expected
    assert manifest.measured_without_scope == (label == "atrophic")
    assert manifest.decision_config.requires_antrum == (label == "atrophic")


@pytest.mark.parametrize("key_path", list(list_key_paths(RELEASED_MANIFEST)), ids=".".join)
@pytest.mark.parametrize("edit", ["rename", "remove", "add"])
def test_bundle_open_names_missing_or_unknown_key(tmp_path, key_path, edit):
    manifest, key = copy.deepcopy(RELEASED_MANIFEST), key_path[-1]
    parent = reduce(getitem, key_path[:-1], manifest)
    if edit != "remove":
        parent[f"{key}_2"] = parent[key]
    if edit != "add":
        del parent[key]
    expected = f"unknown key '{key}_2'" if edit == "add" else f"missing key '{key}'"
    with pytest.raises(BundleError, match=expected):
        open_bundle(tmp_path, manifest)


def test_bundle_open_rejects_field_name_in_place_of_stored_key(tmp_path):
    manifest = copy.deepcopy(RELEASED_MANIFEST)
    manifest["rules"]["patchy_fraction"] = manifest["rules"].pop("patchy_share")
    expected = "missing key 'patchy_share', unknown key 'patchy_fraction'"
    with pytest.raises(BundleError, match=expected):
        open_bundle(tmp_path, manifest)


def test_bundle_open_rejects_newer_format(tmp_path):
    with pytest.raises(BundleError, match="bundle format 3"):
        open_bundle(tmp_path, RELEASED_MANIFEST | {"format": 3})


def test_bundle_open_rejects_empty_directory(tmp_path):
    with pytest.raises(BundleError, match="not a complete bundle"):
        Bundle.open(tmp_path)


def test_finding_gets_atrophy_code_only_for_atrophy():
    assert Finding.from_label("atrophic").code == "84568007"
    assert (
        Finding.from_label("abnormal").scheme
        == Finding.from_label("atrophic", "Pallor").scheme
        == "99ANTRUM"
    )
    assert Finding.from_label("gim", "Intestinal metaplasia", "SCT:72519002").code == "72519002"
    with pytest.raises(DataError, match="must look like"):
        Finding.from_label("gim", code="not a code")
