import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from monai_bundle.core.anatomy import FrameClassification, ImagingMode, Site
from monai_bundle.inference.procedure import resolve_sites

FRAMES = {"s": (Site.CORPUS, 0.01), "d": (Site.DUODENUM, 0.02), "c": (Site.CORPUS, 0.98)}


def build_classification(upper_site, colon_probability, mode=ImagingMode.WHITE):
    return FrameClassification(
        site=Site.COLON if colon_probability > 0.5 else upper_site,
        upper_site=upper_site,
        colon_probability=colon_probability,
        mode=mode,
    )


def resolve_pattern(pattern):
    """Letters are stomach, duodenum and colon, and a dot is a frame without a classification."""
    frames = [build_classification(*FRAMES[name]) if name in FRAMES else None for name in pattern]
    letters = {Site.CORPUS: "s", Site.DUODENUM: "d", Site.COLON: "c"}
    return "".join(letters[frame.site] if frame else "." for frame in resolve_sites(frames))


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        pytest.param("", "", id="empty"),
        pytest.param("..", "..", id="unclassified"),
        pytest.param("sssssccccssss.ssd", "sssssssssssss.ssd", id="atrophy resembles colon"),
        pytest.param("sssssssssccc", "ssssssssssss", id="atrophy at the end"),
        pytest.param("ddddddccsccsc", "ccccccccccccc", id="colonoscopy with ileum"),
        pytest.param("sscsssdscccsccc", "ssssssdsccccccc", id="gastroscopy first"),
        pytest.param("ccccccccccccccssss", "ccccccccccccccssss", id="short gastroscopy last"),
        pytest.param("ccccccccccccsss", "ccccccccccccccc", id="rectum resembles stomach"),
    ],
)
def test_resolve_sites_decides_procedure_from_whole_study(pattern, expected):
    assert resolve_pattern(pattern) == expected


def test_resolve_sites_decides_procedure_from_white_light():
    narrow_band = build_classification(Site.OESOPHAGUS, 0.9, ImagingMode.NARROW_BAND)
    frames = resolve_sites([narrow_band] * 15 + [build_classification(Site.ANTRUM, 0.1)] * 3)
    assert {frame.site for frame in frames} == {Site.OESOPHAGUS, Site.ANTRUM}


def test_resolve_sites_judges_frames_alone_when_procedures_are_interleaved():
    pattern = "".join(random.Random(0).sample("sc" * 20, 40))
    assert resolve_pattern(pattern) == pattern


@given(st.sampled_from([Site.ANTRUM, Site.DUODENUM]), st.integers(0, 100))
def test_resolve_sites_of_single_frame_equals_frame_alone(upper_site, percent):
    frame = build_classification(upper_site, percent / 100)
    assert resolve_sites([frame]) == [frame]
