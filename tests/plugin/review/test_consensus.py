"""What several reviewers agree on."""

import pytest

from plugin.core.annotations import FrameLabel
from plugin.review.consensus import get_agreed_label


@pytest.mark.parametrize(
    ("second_site", "signer", "expected"),
    [(None, None, "antrum"), ("corpus", None, None), ("corpus", "second", "corpus")],
)
def test_get_agreed_label_returns_signer_or_unanimous_site(second_site, signer, expected):
    labels = {"first": FrameLabel(site="antrum"), "second": FrameLabel(site=second_site)}
    assert get_agreed_label(labels, signer).site == expected
