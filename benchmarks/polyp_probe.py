"""Is a backbone's gain general? Polyp against background in white light, split by exam.

    python -m benchmarks.polyp_probe DATA [WEIGHTS ...]

The backbone was pretrained on these frames, though without their labels.
"""

import csv
import sys
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from monai_bundle.core.constants import DEFAULT_INPUT_SIZE
from monai_bundle.frames.loader import load_frame
from monai_bundle.frames.pixels import Pixels
from monai_bundle.inference.backbone_file import load_backbone
from monai_bundle.inference.graphs import OnnxFeatureExtractor, export_feature_extractor
from monai_bundle.inference.network import ShuffleNetExtractor, to_channels_first
from monai_bundle.inference.shufflenet import ShuffleNet
from monai_bundle.training.config import NARROW_BACKBONE_PATH, WIDE_BACKBONE_PATH
from plugin.cli.output import print_table


def extract_patches(directory: Path) -> tuple[Pixels, list[bool], list[str]]:
    """Return patches of shape (n_patches, 128, 128, 3), their labels, and their exams.

    Each frame gives one patch centred on a polyp, and one illuminated patch that overlaps none.
    """
    rng = np.random.default_rng(0)
    boxes = {}
    _, *rows = csv.reader((directory / "polyp-boxes.csv").read_text().splitlines())
    for name, *box in rows:
        boxes.setdefault(name, []).append([int(value) for value in box])
    samples = []
    for name, polyps in boxes.items():
        frame = load_frame(directory / name)
        max_origin = np.array(frame.shape[1::-1]) - 128
        x, y = np.clip(np.reshape(polyps[0], (2, 2)).mean(0).astype(int) - 64, 0, max_origin)
        polyp = frame[y : y + 128, x : x + 128]
        for x, y in rng.integers(20, max_origin - 20, (50, 2)):
            background = frame[y : y + 128, x : x + 128]
            is_disjoint = all(
                x > x2 or x + 128 < x1 or y > y2 or y + 128 < y1 for x1, y1, x2, y2 in polyps
            )
            if is_disjoint and background.max(2).min() > 40:
                samples += [
                    (polyp, True, name.split("/")[0]),
                    (background, False, name.split("/")[0]),
                ]
                break
    pixels, labels, exams = zip(*samples, strict=True)
    return np.stack(pixels), list(labels), list(exams)


def build_untrained_backbone(pixels: Pixels) -> ShuffleNet:
    """Return a backbone with random weights, and batch norm statistics from `pixels`."""
    torch.manual_seed(0)
    feature_extractor = ShuffleNetExtractor(ShuffleNet(wide=False), DEFAULT_INPUT_SIZE)
    with torch.no_grad():
        for batch in to_channels_first(torch.from_numpy(pixels)).split(16):
            feature_extractor(batch)
    return feature_extractor.backbone


def main(data_directory: Path, weight_paths: list[Path]) -> None:
    pixels, labels, exams = extract_patches(data_directory / "zju-gastric")
    backbones = {"random weights": build_untrained_backbone(pixels)} | {
        path.name: load_backbone(path) for path in weight_paths
    }
    features = {"colour": np.hstack([pixels.mean((1, 2)), pixels.std((1, 2))])}
    features |= {
        name: OnnxFeatureExtractor(
            *export_feature_extractor(ShuffleNetExtractor(backbone, DEFAULT_INPUT_SIZE))
        )(pixels).mean((2, 3))
        for name, backbone in backbones.items()
    }
    probe = make_pipeline(StandardScaler(), LogisticRegression(alpha=33, max_iter=500))
    aucs = {
        name: cross_val_score(
            probe, x, labels, groups=exams, cv=GroupKFold(5), scoring="roc_auc"
        ).mean()
        for name, x in features.items()
    }
    print_table(
        (f"features of {len(labels)} patches", "AUC"),
        ((name, f"{auc:.3f}") for name, auc in aucs.items()),
    )


if __name__ == "__main__":
    main(
        Path(sys.argv[1]),
        [Path(name) for name in sys.argv[2:]] or [NARROW_BACKBONE_PATH, WIDE_BACKBONE_PATH],
    )
