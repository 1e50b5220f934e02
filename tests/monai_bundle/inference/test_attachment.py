"""Attached tests, and the level of evidence that follows from them."""

import shutil
from datetime import UTC, datetime

import pytest

from monai_bundle.inference.attachment import attach_tests
from monai_bundle.inference.manifest import Bundle
from tests.plugin.reports.report_builders import build_test


@pytest.fixture(params=["format 1", "format 2"])
def root(request, tmp_path, bundle, release_directory):
    source = bundle if request.param == "format 2" else release_directory / "bundle"
    return shutil.copytree(source, tmp_path / "bundle")


def attach_test(root, day, name, failures=(), **updates):
    created_at = datetime(2027, 1, day, tzinfo=UTC)
    updates |= {"created_at": created_at, "model_hash": Bundle.open(root).hash}
    attach_tests(root, [test := build_test(name, failures, **updates)])
    return test


def test_latest_conclusive_test_decides_and_all_are_on_card(root):
    model_hash = Bundle.open(root).hash
    steps = [
        ("small", ("too few patients",), False, False),
        ("<b>[north](x)`", (), True, True),
        ("small again", ("too few patients",), False, True),
        ("south", ("skill is not shown",), True, False),
    ]
    for day, (name, failures, conclusive, expected) in enumerate(steps, 1):
        attach_test(root, day, name, failures, conclusive=conclusive)
        bundle, card = Bundle.open(root), (root / "docs/README.md").read_text()
        assert (bundle.manifest.validated, bundle.hash) == (expected, model_hash)
        assert ("Research only" in card, card.count("`test-")) == (not expected, day)
    assert card.count("## Evidence") == 1
    assert r"\<b\>\[north\]" in card
    assert "## Performance" in card


@pytest.mark.parametrize("edit", ["remove", "change"])
def test_bundle_is_research_only_after_failed_test_is_tampered_with(root, edit):
    attach_test(root, 1, "north")
    path = root / f"docs/tests/{attach_test(root, 2, 'south', ('no skill',)).id}.json"
    if edit == "remove":
        path.unlink()
    else:
        path.write_text(path.read_text().replace('"no skill"', ""))
    attach_test(root, 3, "east")
    assert "was edited or removed" in Bundle.open(root).manifest.validation_failures[-1]


def test_test_of_another_model_does_not_validate_bundle(root):
    attach_tests(root, [build_test(model_hash="0" * 64)])
    assert not Bundle.open(root).manifest.validated
