"""Validation of reviewers' labels."""

import pytest
from pydantic import ValidationError

from monai_bundle.inference.manifest import Finding
from plugin.core.annotations import FrameLabel, RegionLabel, StudyAnnotation

RELEASED_REGION = {"x": 410, "y": 236, "size": 272, "positive": True}


@pytest.mark.parametrize("extra", [{}, {"probability": 0.7}])
def test_frame_label_stores_released_region_keys_only(extra):
    label = FrameLabel.model_validate({"regions": [RELEASED_REGION | extra]})
    assert label.model_dump(mode="json")["regions"] == [RELEASED_REGION]


@pytest.mark.parametrize("key", RELEASED_REGION)
def test_region_label_names_both_spellings_of_renamed_key(key):
    values = dict(RELEASED_REGION)
    values[f"{key}_2"] = values.pop(key)
    with pytest.raises(ValidationError) as exc_info:
        RegionLabel.model_validate(values)
    assert {error["loc"] for error in exc_info.value.errors()} == {(key,), (f"{key}_2",)}


@pytest.mark.parametrize(
    ("finding", "is_contradiction"),
    [
        (Finding(label="cag", name="CAG", code="84568007", scheme="SCT"), True),
        (Finding.from_label("polyp"), False),
    ],
)
def test_grade_contradicts_outcome_only_for_atrophy(finding, is_contradiction):
    annotation = StudyAnnotation(outcome="negative", grade="C-2")
    assert bool(annotation.find_contradiction(finding)) is is_contradiction
