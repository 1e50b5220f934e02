"""Results by site, and the explanation of a study's outcome."""

import re

import pytest

from monai_bundle.core.anatomy import Site
from monai_bundle.core.results import FrameResult
from monai_bundle.inference.scope import Scope
from plugin.core.annotations import FrameLabel
from plugin.core.result_types import ResultType
from plugin.reports import wording
from plugin.reports.site_wording import format_site_line
from testkit import dicom
from tests.plugin.reports.report_builders import (
    PERFORMANCE,
    build_dataset,
    build_datasets,
    build_excluded_results,
    build_report_text,
    build_results,
    build_study_data,
    get_code_values,
    sign_report,
)

FINDING, FINDING_SITE = "121071", "363698007"
ANTRUM_CODE, CORPUS_CODE, STOMACH_CODE = "66051006", "68560004", "69695003"
SR_TYPES = [ResultType.TEXT, ResultType.OUTLINES]
POSITIVE_ANTRUM = build_results("antrum", 0.9, 0.95, 0.8)
NEGATIVE_CORPUS = build_results("corpus", 0.1, 0.05, 0.2)


def get_site_outcomes(report):
    return {
        site: item.ConceptCodeSequence[0].CodeValue
        for item in dicom.iter_items(report, "CODE")
        if item.ConceptNameCodeSequence[0].CodeValue == FINDING
        for site in get_code_values(item, FINDING_SITE)
    }


def test_text_report_orders_conclusion_sites_key_images_and_counts(tmp_path):
    results = [
        *POSITIVE_ANTRUM,
        *NEGATIVE_CORPUS,
        *build_results("corpus", None),
        *build_excluded_results("duodenum", 6),
    ]
    assert build_report_text(build_study_data(tmp_path, results)).splitlines()[1:14] == [
        "Suggests atrophic gastritis, seen in 3 of 6 assessed images.",
        "Gastric antrum: suggests atrophic gastritis (3 of 3 assessed images positive).",
        "Gastric corpus: suggests no atrophic gastritis (3 assessed images).",
        "6 of 13 images could be assessed. The uncalibrated score for the study is 88%.",
        "For research only: the model has not been validated.",
        "Image 2, antrum: positive (95%).",
        "Image 1, antrum: positive (90%).",
        "Image 3, antrum: positive (80%).",
        "Image 6, corpus: negative (20%).",
        "Image 4, corpus: negative (10%).",
        "Image 5, corpus: negative (5%).",
        "Not assessed: duodenum, 6 images.",
        "Not assessed: too dark, 1 image.",
    ]


@pytest.mark.parametrize("result_type", SR_TYPES)
@pytest.mark.parametrize(
    ("corpus_results", "expected"), [(NEGATIVE_CORPUS, dicom.ABSENT), ([], dicom.NOT_ASSESSABLE)]
)
def test_structured_report_codes_each_site(tmp_path, result_type, corpus_results, expected):
    report = build_dataset(
        build_study_data(tmp_path, POSITIVE_ANTRUM + corpus_results), result_type
    )
    assert get_site_outcomes(report) == {ANTRUM_CODE: dicom.ATROPHY, CORPUS_CODE: expected}


@pytest.mark.parametrize(
    ("results", "expected"),
    [
        (POSITIVE_ANTRUM, "not photographed."),
        (build_results("stomach", 0.9, 0.9, 0.9), "no image was recognised as this site."),
        (POSITIVE_ANTRUM + build_results(None, 0.9), "no image was recognised as this site."),
        (build_results(None, 0.9, 0.9, 0.9), "the images' sites are not known."),
        (
            POSITIVE_ANTRUM + build_results("corpus", 0.1, None),
            "photographed but not assessable (1 of 2 images assessed, and a result needs 2).",
        ),
        (
            POSITIVE_ANTRUM + build_excluded_results("corpus", 1, "narrow-band light"),
            "not photographed in white light.",
        ),
        (NEGATIVE_CORPUS[:2], "(too few of the study's images could be assessed)."),
    ],
)
def test_format_site_line_explains_missing_result(tmp_path, results, expected):
    assert format_site_line(build_study_data(tmp_path, results), Site.CORPUS).endswith(expected)


def test_text_report_states_site_without_evidence(tmp_path):
    text = build_report_text(
        build_study_data(
            tmp_path, POSITIVE_ANTRUM + NEGATIVE_CORPUS, site_performance={Site.ANTRUM: PERFORMANCE}
        )
    )
    assert re.findall(r"Gastric (\w+).*untested at this site", text) == ["corpus"]
    assert "For the gastric antrum, on 80 patients: AUC 0.90" in text
    assert "no evidence of its accuracy for the gastric corpus" in text


@pytest.mark.parametrize(
    ("site", "expected"),
    [
        ("corpus", "the antrum, where atrophy starts, was not assessed"),
        ("stomach", "no assessed image was recognised as the antrum"),
    ],
)
def test_format_headline_explains_missing_antrum(tmp_path, site, expected):
    headline = wording.format_headline(build_study_data(tmp_path, build_results(site, *[0.1] * 3)))
    assert headline.startswith("Indeterminate")
    assert expected in headline


def test_format_basis_explains_indeterminate_study_with_low_probability(tmp_path):
    report_data = build_study_data(tmp_path, build_results("antrum", *[0.02] * 6, 0.8, 0.9))
    assert wording.format_basis(report_data).endswith(
        "is 23%. That is low, but the finding may be patchy: 2 images suggested atrophic "
        "gastritis (see image 8)."
    )


@pytest.mark.parametrize(
    ("dark_count", "colon_count", "expected"),
    [
        (1, 0, "needs at least 3."),
        (1, 30, "needs at least 3 of the stomach in white light."),
        (18, 0, "needs at least 5, which is 25% of all."),
        (18, 30, "needs at least 5, which is 25% of the 20 in the model's scope."),
    ],
)
def test_format_basis_states_required_frame_count(tmp_path, dark_count, colon_count, expected):
    results = [
        *build_results("antrum", 0.1, 0.1, *[None] * dark_count),
        *build_excluded_results("colon", colon_count),
    ]
    assert wording.format_basis(build_study_data(tmp_path, results)).endswith(expected)


@pytest.mark.parametrize("measured_without_scope", [False, True])
def test_format_limitations_states_scope_and_earlier_rules(tmp_path, measured_without_scope):
    text = wording.format_limitations(
        build_study_data(tmp_path, POSITIVE_ANTRUM, measured_without_scope=measured_without_scope)
    )
    assert "assesses the stomach in white light" in text
    assert "does not check the site" not in text
    assert ("measured under the earlier rules" in text) == measured_without_scope


def test_results_name_no_site_if_scope_is_any(tmp_path):
    for result in build_datasets(build_study_data(tmp_path, POSITIVE_ANTRUM, scope=Scope())):
        assert "antrum" not in dicom.get_report_text(result) + result.get("ImageComments", "")
        assert get_code_values(result, FINDING_SITE) == []


def test_results_omit_decoder_message(tmp_path):
    results = [*POSITIVE_ANTRUM, *map(FrameResult.from_read_error, ("bad marker", "bad table"))]
    datasets = build_datasets(build_study_data(tmp_path, results))
    assert "Not assessed: could not be read, 2 images." in dicom.get_report_text(datasets[0])
    assert not any(b"bad marker" in dicom.encode_dataset(dataset) for dataset in datasets)


def test_measurement_groups_carry_frame_site_or_reviewer_correction(tmp_path):
    report_data = sign_report(
        build_study_data(tmp_path, POSITIVE_ANTRUM + build_results("stomach", 0.9)),
        {2: FrameLabel(site="corpus"), 3: FrameLabel(site="duodenum")},
        outcome="positive",
    )
    measurements = build_dataset(report_data, ResultType.OUTLINES).ContentSequence[-2]
    expected = [ANTRUM_CODE] * 2 + [CORPUS_CODE] * 2 + [STOMACH_CODE] * 2
    assert get_code_values(measurements, FINDING_SITE) == expected


@pytest.mark.parametrize("result_type", SR_TYPES)
def test_signed_report_codes_grade_but_no_site_result_of_model(tmp_path, result_type):
    report_data = build_study_data(tmp_path, POSITIVE_ANTRUM + NEGATIVE_CORPUS)
    report = build_dataset(sign_report(report_data, outcome="negative", grade="C-0"), result_type)
    text = dicom.get_report_text(report)
    assert text.index("Reviewed by Reviewer: no atrophic gastritis seen") < text.index(
        "The model, before review, on the gastric antrum: suggests atrophic gastritis"
    )
    assert get_code_values(report, FINDING) == []
    assert get_code_values(report, "KIMURA-TAKEMOTO") == ["C-0"]


def test_unsigned_results_state_no_grade(tmp_path):
    for result in build_datasets(build_study_data(tmp_path, POSITIVE_ANTRUM)):
        assert b"Kimura" not in dicom.encode_dataset(result)
