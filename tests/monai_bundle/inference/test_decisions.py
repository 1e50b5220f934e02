import pytest
from hypothesis import given
from hypothesis import strategies as st

from monai_bundle.core.anatomy import STOMACH_SITES, Site
from monai_bundle.core.results import Outcome
from monai_bundle.inference.decisions import DecisionConfig
from monai_bundle.inference.scope import STOMACH_IN_WHITE_LIGHT, Scope
from monai_bundle.training.estimators.exams import EvaluatedFrame

CONFIG = DecisionConfig()
ATROPHY_CONFIG = CONFIG.apply_scope(STOMACH_IN_WHITE_LIGHT, is_atrophy=True)
DUODENUM_FRAME = EvaluatedFrame(None, Site.DUODENUM, in_scope=False)
probabilities = st.floats(0.003, 0.997)
probability_lists = st.lists(probabilities, min_size=3, max_size=30)
stomach_frames = st.lists(
    st.builds(EvaluatedFrame, probabilities, st.sampled_from(STOMACH_SITES), st.just(True))
)


def build_frames(values, site=None):
    return [EvaluatedFrame(probability, site, in_scope=True) for probability in values]


def classify_frames(values):
    return CONFIG.classify_study(build_frames(values))


def classify_sites(**values_by_site):
    return ATROPHY_CONFIG.classify_study(
        [
            frame
            for name, values in values_by_site.items()
            for frame in build_frames(values, Site(name))
        ]
    )


@given(probability_lists, st.integers(2, 20))
def test_classify_study_is_invariant_to_repeating_frames(values, repeat_count):
    expected = classify_frames(values).probability
    assert classify_frames(values * repeat_count).probability == pytest.approx(expected)


@given(probability_lists, st.integers(0, 200))
def test_classify_study_does_not_count_rejected_frames_as_negative(values, rejected_count):
    result = classify_frames(values + [None] * rejected_count)
    if len(values) < 0.25 * (len(values) + rejected_count):
        assert (result.outcome, result.probability) == (Outcome.NOT_ASSESSABLE, None)
    else:
        assert result.probability == classify_frames(values).probability


@pytest.mark.parametrize(
    ("values", "outcome"),
    [
        ([], Outcome.NOT_ASSESSABLE),
        ([0.99, 0.99, None], Outcome.NOT_ASSESSABLE),
        ([0.997, 0.1, 0.1], Outcome.INDETERMINATE),
        ([0.997] + [0.1] * 9, Outcome.NEGATIVE),
        ([0.9] * 10 + [0.02] * 30, Outcome.INDETERMINATE),
        ([0.9, 0.8, 0.6], Outcome.POSITIVE),
    ],
)
def test_classify_study_handles_outliers_and_patchy_findings(values, outcome):
    assert classify_frames(values).outcome is outcome


@pytest.mark.parametrize(
    ("values_by_site", "expected"),
    [
        ({"antrum": [0.9] * 2, "corpus": [0.05] * 30}, ("positive", "positive", "negative")),
        ({"antrum": [0.1] * 9, "corpus": [0.9] * 3}, ("positive", "negative", "positive")),
        ({"antrum": [0.1] * 2, "corpus": [0.1] * 2}, ("negative", "negative", "negative")),
        ({"antrum": [0.1], "corpus": [0.1] * 2}, ("negative", "not_assessable", "negative")),
        ({"antrum": [0.9], "corpus": [0.1] * 30}, ("indeterminate", "not_assessable", "negative")),
        ({"antrum": [0.6], "corpus": [0.1] * 10}, ("indeterminate", "not_assessable", "negative")),
        ({"antrum": [0.1] * 3, "corpus": [0.6]}, ("negative", "negative", "not_assessable")),
        ({"antrum": [0.1] * 3}, ("negative", "negative", "not_assessable")),
        ({"corpus": [0.1] * 9}, ("indeterminate", "not_assessable", "negative")),
        (
            {"antrum": [0.1] * 2, "corpus": [0.1] * 30, "stomach": [0.9] * 2},
            ("indeterminate", "negative", "negative"),
        ),
        ({"antrum": [0.9] * 2}, ("not_assessable",) * 3),
    ],
)
def test_classify_study_gives_study_antrum_and_corpus_outcomes(values_by_site, expected):
    result = classify_sites(**values_by_site)
    assert (result.outcome, *(site.outcome for site in result.sites.values())) == expected


@given(stomach_frames)
def test_classify_study_is_never_negative_without_antrum(frames):
    frames = [frame for frame in frames if frame.site is not Site.ANTRUM]
    assert ATROPHY_CONFIG.classify_study(frames).outcome is not Outcome.NEGATIVE


@given(stomach_frames)
def test_classify_study_is_at_least_as_severe_as_each_site(frames):
    severity = ["not_assessable", "negative", "indeterminate", "positive"].index
    result = ATROPHY_CONFIG.classify_study(frames)
    assert severity(result.outcome) >= max(severity(site.outcome) for site in result.sites.values())


@given(stomach_frames, st.integers(1, 200))
def test_classify_study_ignores_frames_out_of_scope(frames, count):
    expected = ATROPHY_CONFIG.classify_study(frames)
    result = ATROPHY_CONFIG.classify_study(frames + [DUODENUM_FRAME] * count)
    assert (result.outcome, result.probability) == (expected.outcome, expected.probability)


def test_classify_study_needs_no_antrum_for_another_finding():
    config = CONFIG.apply_scope(Scope(sites=STOMACH_SITES), is_atrophy=False)
    assert config.classify_study(build_frames([0.1] * 3, Site.CORPUS)).outcome is Outcome.NEGATIVE
