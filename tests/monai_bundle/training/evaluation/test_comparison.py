import numpy as np
import pytest
from scipy.stats import binomtest, norm
from sklearn.metrics import roc_auc_score

from monai_bundle.training.estimators.exams import ExamKey
from monai_bundle.training.evaluation.comparison import ExamScores, compare_scores

LABELS = np.arange(50) < 20
FIRST, SECOND = np.random.default_rng(0).normal(np.outer([2, 0.7], LABELS - 0.5))


def create_scores(values, exams=("",)):
    return {
        ExamKey(f"p{index}", exam): ExamScores(label, [value], (value > 0) == label)
        for index, (label, value) in enumerate(zip(LABELS.tolist(), values.tolist(), strict=True))
        for exam in exams
    }


def test_compare_scores_matches_delong_and_mcnemar():
    comparison = compare_scores(create_scores(FIRST), create_scores(SECOND), "other")
    difference = roc_auc_score(LABELS, FIRST) - roc_auc_score(LABELS, SECOND)
    first, second = (1.0 * (each[LABELS, None] > each[~LABELS]) for each in (FIRST, SECOND))
    pairs = first - second
    std = (pairs.mean(1).var(ddof=1) / 20 + pairs.mean(0).var(ddof=1) / 30) ** 0.5
    assert comparison.auc_difference == pytest.approx(difference, abs=1e-4)
    assert comparison.auc_difference_interval == pytest.approx(
        norm.interval(0.95, difference, std), abs=1e-4
    )
    assert comparison.auc_p_value == pytest.approx(2 * norm.sf(difference / std))
    gains = 1 * ((FIRST > 0) == LABELS) - ((SECOND > 0) == LABELS)
    expected = binomtest((gains > 0).sum(), np.count_nonzero(gains)).pvalue
    assert comparison.mcnemar_p_value == pytest.approx(expected)


def test_compare_scores_gains_no_significance_from_repeated_exams():
    single, repeated = (
        compare_scores(create_scores(FIRST, exams), create_scores(SECOND, exams), "other")
        for exams in ("a", "abc")
    )
    assert (repeated.auc_p_value, repeated.mcnemar_p_value) == pytest.approx(
        (single.auc_p_value, single.mcnemar_p_value)
    )


def test_compare_scores_of_identical_models_has_no_interval():
    comparison = compare_scores(create_scores(FIRST), create_scores(FIRST), "other")
    assert (comparison.auc_difference, comparison.auc_difference_interval) == (0, None)


def test_compare_scores_counts_missing_and_relabelled_exams():
    other = create_scores(SECOND)
    del other["p0", ""]
    other["p1", ""] = other["p1", ""]._replace(is_positive=False)
    comparison = compare_scores(create_scores(FIRST), other, "other")
    assert (comparison.exams, comparison.unpaired_exams) == (48, 2)
