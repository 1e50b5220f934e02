import shutil

import numpy as np
from PIL import Image

from monai_bundle.training.config import TrainingConfig
from monai_bundle.training.data.discovery import read_labelled_images
from monai_bundle.training.dataset_builder import build_dataset
from monai_bundle.training.estimators.calibration import Calibrator
from monai_bundle.training.evaluation import cross_validation


def test_cross_validate_never_fits_on_held_out_patient(large_data_directory, monkeypatch):
    """Each score is replaced by the index of the model that computed it."""
    dataset = build_dataset(read_labelled_images(large_data_directory), TrainingConfig())
    training_patients, calibration_patients = [], []

    class RecordingModel:
        def __init__(self, dataset, indices, config):
            self.index = len(training_patients)
            training_patients.append(set(dataset.patient_ids[indices]))

        def compute_scores(self, indices):
            assert not training_patients[self.index] & set(dataset.patient_ids[indices])
            return np.full((len(indices), 20), self.index)

    class RecordingCalibrator(Calibrator):
        def fit(self, indices, scores):
            model_patients = (training_patients[index] for index in np.unique(scores).astype(int))
            calibration_patients.append(set(dataset.patient_ids[indices]).union(*model_patients))
            return len(calibration_patients) - 1

    monkeypatch.setattr(cross_validation, "fit_model", RecordingModel)
    repeats = cross_validation.cross_validate(
        dataset, TrainingConfig(), RecordingCalibrator(dataset)
    )
    assignments = {tuple(repeat.fold_assignment) for repeat in repeats}
    assert (len(repeats), len(training_patients), len(assignments)) == (3, 45, 3)
    for repeat in repeats:
        assert not np.isnan(repeat.scores).any()
        for fold, index in repeat.decision_configs.items():
            held_out_patients = set(dataset.patient_ids[repeat.fold_assignment == fold])
            assert not calibration_patients[index] & held_out_patients


def test_assign_folds_keeps_duplicates_in_one_fold(drawn, tmp_path):
    data = shutil.copytree(drawn, tmp_path / "data")
    original = next((data / "normal/n0").iterdir())
    Image.open(original).resize((800, 640)).save(data / "normal/n3/copy.jpg", quality=80)
    dataset = build_dataset(read_labelled_images(data), TrainingConfig(sites="any", light="any"))
    (pair,) = dataset.duplicates
    assert {dataset.records[index].image.path.name for index in pair} == {original.name, "copy.jpg"}
    for seed in range(10):
        fold_assignment = cross_validation.assign_folds(dataset, np.random.default_rng(seed))
        assert fold_assignment[pair[0]] == fold_assignment[pair[1]]
