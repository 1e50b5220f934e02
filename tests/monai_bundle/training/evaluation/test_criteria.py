import pytest

from monai_bundle.core.anatomy import ImagingMode
from monai_bundle.training.evaluation.validation import evaluate_repeats
from tests.monai_bundle.training.evaluation.builders import (
    ConstructedDataset,
    create_cohort,
    create_exam,
    create_repeat,
)


def run_external_test(dataset, repeat):
    return evaluate_repeats(dataset, [repeat], method="", unmet_criteria=[], external=True)


@pytest.fixture(scope="module")
def dataset():
    return ConstructedDataset(create_cohort())


def test_external_test_passes_with_suitable_thresholds(dataset):
    assert run_external_test(dataset, create_repeat(dataset)).validated


def test_external_test_fails_with_good_auc_and_shifted_scores(dataset):
    evaluation = run_external_test(dataset, create_repeat(dataset, shift=3.5))
    assert evaluation.patient.auc > 0.95
    (failure,) = evaluation.validation_failures
    assert "thresholds do not suit this data" in failure
    assert evaluation.conclusive


def test_external_test_fails_if_most_exams_are_indeterminate(dataset):
    repeat = create_repeat(dataset)
    repeat.scores[:] /= 5
    (failure,) = run_external_test(dataset, repeat).validation_failures
    assert "most exams get no positive or negative result" in failure


def test_external_test_fails_if_light_mode_predicts_label():
    modes = {"normal": ImagingMode.WHITE, "atrophic": ImagingMode.NARROW_BAND}
    dataset = ConstructedDataset(create_cohort(), lambda image: modes[image.label])
    evaluation = run_external_test(dataset, create_repeat(dataset))
    assert "light mode narrow-band light predicts" in evaluation.validation_failures[0]


def test_exams_are_concluded_separately_and_patients_count_once():
    labels = {"a": "normal", "b": "atrophic", "c": "atrophic"}
    dataset = ConstructedDataset(
        [
            image
            for patient in "uvwxyz"
            for exam, label in labels.items()
            for image in create_exam(patient, label, exam)
        ]
    )
    evaluation = run_external_test(dataset, create_repeat(dataset, separation=11))
    assert (evaluation.patient.cases, evaluation.patient.positive_cases) == (18, 12)
    assert (evaluation.assessed_patients, evaluation.case_name) == ((6, 6), "exams")
    assert evaluation.patient.intervals["sensitivity"] == (0.6097, 1)
