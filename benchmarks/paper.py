"""The table of Yacob et al. on other data, split by region as published and by patient.

    python -m benchmarks.paper DATA [EPOCHS]

Takes 12 abnormal and 8 normal images of chgastro. Each split is 70/30, with its own fine-tuning.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from sklearn import metrics
from sklearn.model_selection import GroupShuffleSplit, train_test_split

from monai_bundle.core.constants import REGION_COUNT
from monai_bundle.inference.network import to_channels_first
from monai_bundle.training.config import Profile, TrainingConfig
from monai_bundle.training.data.discovery import read_labelled_images
from monai_bundle.training.data.feature_dataset import FeatureDataset
from monai_bundle.training.data.labelled_image import LabelledImage
from monai_bundle.training.dataset_builder import build_dataset
from monai_bundle.training.estimators.cca import RidgeCCA
from monai_bundle.training.estimators.fine_tuning import fine_tune_backbone
from monai_bundle.training.estimators.head import fit_head
from monai_bundle.training.estimators.model import load_region_pixels
from plugin.cli.output import print_table, track_progress


def select_images(data_directory: Path) -> list[LabelledImage]:
    """Return 12 abnormal and 8 normal images. Within a label, no patient occurs twice."""
    rng = np.random.default_rng(0)
    images = read_labelled_images(data_directory / "chgastro/labels.csv")
    selected = []
    for label, count in (("abnormal", 12), ("normal", 8)):
        image_by_patient = {
            image.patient: image for image in rng.permutation(images) if image.label == label
        }
        selected += list(image_by_patient.values())[:count]
    return sorted(selected)


def split_by_patient(
    is_positive: np.ndarray, patient_ids: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (train, test) indices, of 100 random splits, closest to 30% of each label."""
    splits = GroupShuffleSplit(100, test_size=0.3, random_state=0).split(
        is_positive, groups=patient_ids
    )
    expected_counts = 0.3 * np.bincount(is_positive)
    return min(
        splits,
        key=lambda split: np.abs(
            np.bincount(is_positive[split[1]], minlength=2) - expected_counts
        ).sum(),
    )


def compute_log_odds(
    dataset: FeatureDataset, config: TrainingConfig, train: np.ndarray, test: np.ndarray
) -> dict[str, np.ndarray]:
    """Fit on the regions `train`, and return each method's log odds, of shape (len(test),)."""
    frame_indices, region_indices = np.divmod(
        np.arange(len(dataset.records) * REGION_COUNT), REGION_COUNT
    )
    pixels = load_region_pixels(dataset, frame_indices, region_indices)
    is_positive = dataset.is_positive[frame_indices]
    classifier = fine_tune_backbone(
        dataset.feature_extractor,
        pixels[train],
        is_positive[train].tolist(),
        epochs=config.fine_tuning_epochs,
        seed=0,
        progress=track_progress,
    )
    with torch.no_grad():
        feature_maps = torch.cat(
            [
                classifier.feature_extractor(batch)
                for batch in to_channels_first(torch.from_numpy(pixels)).split(20)
            ]
        )
        network_log_odds = classifier.output(feature_maps[test].mean((2, 3))).diff()[:, 0]
    features = feature_maps.flatten(1)
    head = fit_head(
        RidgeCCA().fit(features[train].numpy()),
        features[train].numpy(),
        is_positive[train],
        frame_indices[train],
    )
    return {
        "network alone": network_log_odds.numpy(),
        "whole method": head(features[test])[:, 0].numpy(),
    }


def compute_metrics(is_positive: np.ndarray, score: np.ndarray) -> dict[str, float]:
    """Return the paper's metrics by name, with a threshold of 0 on the log odds `score`."""
    return {
        "accuracy": metrics.accuracy_score(is_positive, score > 0),
        "precision": metrics.precision_score(is_positive, score > 0),
        "recall": metrics.recall_score(is_positive, score > 0),
        "specificity": metrics.recall_score(~is_positive, score <= 0),
        "F1": metrics.f1_score(is_positive, score > 0),
        "AUC": metrics.roc_auc_score(is_positive, score),
        "test regions": len(is_positive),
    }


def main(data_directory: Path, epochs: int | None) -> None:
    config = TrainingConfig(Profile.PAPER, epochs)
    dataset = build_dataset(select_images(data_directory), config)
    is_positive = dataset.is_positive.repeat(REGION_COUNT)
    patient_ids = dataset.patient_ids.repeat(REGION_COUNT)
    splits = {
        "by region": train_test_split(
            np.arange(len(is_positive)), test_size=0.3, stratify=is_positive, random_state=0
        ),
        "by patient": split_by_patient(is_positive, patient_ids),
    }
    columns = {
        f"{split}, {method}": compute_metrics(is_positive[test], score)
        for split, (train, test) in splits.items()
        for method, score in compute_log_odds(dataset, config, train, test).items()
    }
    names = next(iter(columns.values()))
    print_table(
        ("", *columns),
        ((name, *(f"{column[name]:.3g}" for column in columns.values())) for name in names),
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else None)
