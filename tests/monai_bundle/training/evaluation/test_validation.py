import numpy as np

from monai_bundle.training.config import TrainingConfig
from monai_bundle.training.data.discovery import read_labelled_images
from monai_bundle.training.dataset_builder import build_dataset
from monai_bundle.training.estimators.calibration import Calibrator
from monai_bundle.training.evaluation.cross_validation import CrossValidationRepeat
from monai_bundle.training.evaluation.validation import evaluate_repeats
from plugin.demo.drawing import FINDING


def test_evaluate_repeats_fails_perfect_model_with_confounder(large_data_directory, tmp_path):
    rows = [
        f"{image.path},{image.label},{image.patient},{'new' if image.label == FINDING else 'old'}"
        for image in read_labelled_images(large_data_directory)
    ]
    (tmp_path / "labels.csv").write_text("\n".join(["path,label,patient,device", *rows]))
    dataset = build_dataset(read_labelled_images(tmp_path / "labels.csv"), TrainingConfig())
    scores = np.where(dataset.is_positive, 5.0, -5.0)[:, None].repeat(20, 1)
    decision_configs = {0: Calibrator(dataset).default_config}
    repeat = CrossValidationRepeat(np.zeros(len(scores), int), scores, decision_configs)
    evaluation = evaluate_repeats(dataset, [repeat], method="", unmet_criteria=[], external=True)
    assert (evaluation.patient.auc, evaluation.validated) == (1, False)
    assert evaluation.validation_failures == evaluation.confounders != []
