"""Image AUC on nine tasks and their mean, with and without whole-frame features.

    python -m benchmarks.tasks DATA [BACKBONE]

Each figure is from the real head, in 5 folds by patient where a set has patients, and is the mean
of 3 shuffles. No shipped network was trained on these frames. Every frame that passes the quality
checks is scored, so that both columns rank the same frames.
"""

import csv
import sys
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

from monai_bundle.core.constants import REGION_COUNT
from monai_bundle.inference.decisions import compute_image_score
from monai_bundle.training.config import TrainingConfig
from monai_bundle.training.data.feature_dataset import FeatureDataset
from monai_bundle.training.data.labelled_image import NORMAL_LABEL, LabelledImage
from monai_bundle.training.dataset_builder import build_dataset
from monai_bundle.training.estimators.model import fit_model
from monai_bundle.training.evaluation.cross_validation import REPEAT_COUNT, assign_folds
from plugin.cli.output import print_table

MAX_CLASS_SIZE = 66
Z_LINE = "gastroesophageal-junction-normal-z-line"
NORMAL_COLON = "normal-mucosa-and-vascular-pattern-in-the-large-bowel"


def list_tasks(data_directory: Path) -> dict[str, list[LabelledImage]]:
    """Return each task's images, labelled `finding` or NORMAL_LABEL."""

    def read_rows(name: str) -> list[dict[str, str]]:
        with (data_directory / name).open(newline="") as file:
            return list(csv.DictReader(file))

    def from_label_file(name: str) -> list[LabelledImage]:
        return [
            LabelledImage(
                (data_directory / name).parent / row["path"],
                NORMAL_LABEL if row["label"] == NORMAL_LABEL else "finding",
                row["patient"],
            )
            for row in read_rows(name)
        ]

    def from_paths(positives: Iterable[Path], negatives: Iterable[Path]) -> list[LabelledImage]:
        return [
            LabelledImage(path, label, str(path))
            for label, paths in (("finding", positives), (NORMAL_LABEL, negatives))
            for path in sorted(paths)[:MAX_CLASS_SIZE]
        ]

    def list_test_split(class_name: str) -> list[Path]:
        return [
            data_directory / "gastrovision" / row["path"]
            for row in read_rows("gastrovision/labels.csv")
            if (row["class"], row["split"]) == (class_name, "test")
        ]

    def list_classes(name: str, *patterns: str) -> list[Path]:
        return [path for each in patterns for path in (data_directory / name).glob(f"{each}/*")]

    gastrovision_tasks = {
        "oesophagitis": ("esophagitis", Z_LINE),
        "Barrett's oesophagus": ("barretts-esophagus", Z_LINE),
        "gastric polyp": ("gastric-polyps", "normal-stomach"),
        "colon polyp": ("colon-polyps", NORMAL_COLON),
    }
    return {
        "metaplasia under dye (chgastro)": from_label_file("chgastro/labels.csv"),
        "atrophy (egid)": from_label_file("egid/labels.csv"),
        "atrophy or metaplasia (lag)": from_label_file("lag/all.csv"),
        "gastric neoplasia (endoatlas)": from_paths(
            list_classes("endoatlas", "*gin", "advanced-cancer"),
            list_classes("endoatlas", "atrophic", "metaplasia"),
        ),
        "colitis (gi-views)": from_paths(
            list_classes("gi-views", "ulcerative-colitis*"),
            list_classes("gi-views", "bbps-2-3", "cecum", "polyp", "retroflex-rectum"),
        ),
        **{
            f"{name} (gastrovision)": from_paths(*map(list_test_split, class_names))
            for name, class_names in gastrovision_tasks.items()
        },
    }


def measure_auc(dataset: FeatureDataset, config: TrainingConfig) -> float:
    """Return the cross-validated AUC of the usable frames."""
    rng, aucs = np.random.default_rng(config.seed), []
    for _ in range(REPEAT_COUNT):
        folds, scores = assign_folds(dataset, rng), np.zeros(len(dataset))
        for fold in np.unique(folds[dataset.is_usable]):
            head = fit_model(dataset, np.flatnonzero(folds != fold), config).head
            indices = np.flatnonzero((folds == fold) & dataset.is_usable)
            log_odds = torch.cat([head(batch) for batch in dataset.iter_frame_maps(indices)])
            scores[indices] = compute_image_score(log_odds.view(-1, REGION_COUNT).numpy())
        aucs.append(
            roc_auc_score(dataset.is_positive[dataset.is_usable], scores[dataset.is_usable])
        )
    return float(np.mean(aucs))


def main(data_directory: Path, backbone: str | None = None) -> None:
    config, rows, aucs = TrainingConfig(backbone=backbone, whole_frame=True), [], []
    for name, images in list_tasks(data_directory).items():
        dataset = build_dataset(images, config)
        fused_auc = measure_auc(dataset, config)
        dataset.frame_encoder = None
        aucs.append((measure_auc(dataset, config), fused_auc))
        counts = f"{dataset.is_usable.sum()} ({(dataset.is_usable & dataset.is_positive).sum()})"
        rows.append((name, counts, *(f"{auc:.3f}" for auc in aucs[-1])))
    rows.append(("mean", "", *(f"{auc:.3f}" for auc in np.mean(aucs, axis=0))))
    print_table(("task", "images (positive)", "regions", "regions and whole frame"), rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
