import pytest

from monai_bundle.core.results import FrameResult


def test_frame_result_readable_is_independent_of_reason():
    stored = FrameResult.from_read_error("truncated").model_dump() | {"reason": "reworded"}
    assert not FrameResult.model_validate(stored).readable
    assert FrameResult.from_rejection("could not be read: a quotation").readable


@pytest.mark.parametrize("level", ["frame", "region"])
def test_frame_result_rejects_unknown_key(level):
    region = {"x": 0, "y": 0, "size": 1, "probability": 0.5}
    stored = {"outcome": "positive", "regions": [region]}
    FrameResult.model_validate(stored)
    (region if level == "region" else stored)["renamed"] = 1
    with pytest.raises(ValueError, match="renamed"):
        FrameResult.model_validate(stored)
