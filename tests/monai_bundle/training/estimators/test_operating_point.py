import numpy as np
import pytest

from monai_bundle.core.errors import DataError
from monai_bundle.training.config import EvaluationConfig, OperatingTarget
from monai_bundle.training.estimators.calibration import Calibrator
from monai_bundle.training.estimators.operating_point import choose_threshold
from monai_bundle.training.evaluation.levels import predict_levels
from tests.monai_bundle.training.evaluation.builders import (
    ConstructedDataset,
    create_cohort,
    create_repeat,
)


@pytest.mark.parametrize(
    ("metric", "value", "expected"),
    [("sensitivity", 0.75, 0.45), ("sensitivity", 0.76, 0.15), ("specificity", 0.9, 0.7)],
)
def test_choose_threshold_returns_midpoint_that_reaches_target(metric, value, expected):
    probabilities = np.array([0.2, 0.5, 0.5, 0.8, np.nan, 0.1, 0.4, 0.6])
    threshold = choose_threshold(probabilities, np.arange(8) < 5, OperatingTarget(metric, value))
    assert threshold == pytest.approx(expected)


@pytest.mark.parametrize("metric", ["sensitivity", "specificity"])
def test_calibrator_stores_threshold_that_reaches_target(metric):
    dataset = ConstructedDataset(create_cohort())
    calibrator = Calibrator(dataset, is_atrophy=True, target=OperatingTarget(metric, 0.9))
    config = calibrator.fit(np.arange(len(dataset)), create_repeat(dataset, 1).scores[None])
    assert config.study.negative_below == config.study.positive_above != 0.5
    exams = predict_levels(dataset, create_repeat(dataset, 1, config=config)).patient
    label = metric == "sensitivity"
    assert ((exams.outcomes[exams.is_positive == label] == "positive") == label).mean() == 0.9


@pytest.mark.parametrize(
    "options",
    [
        {"sensitivity": 90},
        {"specificity": float("nan")},
        {"sensitivity": 0.9, "specificity": 0.9},
        {"subgroups": "sex"},
    ],
)
def test_evaluation_config_rejects_invalid_options(options):
    with pytest.raises(DataError, match=next(iter(options))):
        EvaluationConfig(**options)
