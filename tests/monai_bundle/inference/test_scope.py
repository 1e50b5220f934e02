import pytest

from monai_bundle.core.anatomy import FrameClassification, ImagingMode, Site
from monai_bundle.core.errors import DataError
from monai_bundle.core.results import FrameResult, Outcome
from monai_bundle.inference.manifest import Finding
from monai_bundle.inference.scope import STOMACH_IN_WHITE_LIGHT, Scope

ATROPHY_SCOPE = STOMACH_IN_WHITE_LIGHT


@pytest.mark.parametrize(
    ("sites", "light", "expected"),
    [
        (None, None, "the stomach in white light"),
        ("Antrum, CORPUS", None, "the stomach in white light"),
        ("antrum", "Any", "the antrum in any light"),
        ("any", "enhanced", "any site in enhanced light"),
        ("stomach,esophagus", None, "the oesophagus and the stomach in white light"),
    ],
)
def test_apply_options_parses_sites_and_light(sites, light, expected):
    assert ATROPHY_SCOPE.apply_options(sites, light).format_description() == expected


@pytest.mark.parametrize(("sites", "light"), [("", None), ("any,colon", None), (None, "nbi")])
def test_apply_options_names_invalid_option(sites, light):
    with pytest.raises(DataError, match="--light" if light else "--sites"):
        ATROPHY_SCOPE.apply_options(sites, light)


@pytest.mark.parametrize(
    ("site", "mode", "reason"),
    [
        (Site.STOMACH, ImagingMode.WHITE, None),
        (Site.DUODENUM, ImagingMode.WHITE, "duodenum"),
        (Site.ANTRUM, ImagingMode.NARROW_BAND, "narrow-band light"),
        (Site.CORPUS, ImagingMode.DYE, "dye"),
    ],
)
def test_apply_removes_probability_of_frame_out_of_scope(site, mode, reason):
    classification = FrameClassification(site=site, upper_site=site, colon_probability=0, mode=mode)
    score = FrameResult(outcome=Outcome.NEGATIVE, probability=0.1)
    result = ATROPHY_SCOPE.apply(score, classification)
    assert (result.site, result.light, result.reason) == (site, mode.light, reason)
    assert result.in_scope == (result.probability is not None) == (reason is None)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["atrophic"], True),
        (["atrophy"], True),
        (["chronic_atrophic_gastritis"], True),
        (["cag", "Atrophic gastritis"], True),
        (["cag", None, "84568007"], True),
        (["villous-atrophy"], False),
        (["polyp"], False),
    ],
)
def test_default_scope_follows_code_name_or_label_of_finding(arguments, expected):
    scope = Finding.from_label(*arguments).default_scope
    assert scope == (STOMACH_IN_WHITE_LIGHT if expected else Scope())
