"""Served probabilities against those of the float32 torch module, with the same preprocessing.

python -m benchmarks.fidelity DATA
"""

import sys
import tempfile
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

from monai_bundle.inference.loading import load_component, load_scorer
from monai_bundle.inference.manifest import Bundle
from monai_bundle.training.data.discovery import read_labelled_images
from plugin.cli.output import print_table
from testkit.processes import run_antrum

TRAINING_OPTIONS = {
    "default": (),
    "fine-tuned": ("--epochs", 2, "--no-evaluate"),
    "paper": ("--profile", "paper", "--epochs", 2, "--no-evaluate"),
}


def compare_runtimes(labels_path: Path, bundle: Bundle) -> tuple[int, str, str]:
    """Return the image count, the largest probability difference, and the AUC difference."""
    scorer = load_scorer(bundle)
    torch_scorer = replace(scorer, network=load_component(bundle, "torch_network"))
    rows = []
    for image in read_labelled_images(labels_path):
        with torch.no_grad():
            served, eager = (
                each.score_image(image.path).scores[0].result.probability
                for each in (scorer, torch_scorer)
            )
        if served is not None and eager is not None:
            rows.append((image.label != "normal", served, eager))
    is_positive, served, eager = np.array(rows).T
    auc_difference = roc_auc_score(is_positive, served) - roc_auc_score(is_positive, eager)
    return len(rows), f"{np.abs(served - eager).max():.1e}", f"{abs(auc_difference):.1e}"


if __name__ == "__main__":
    table = []
    for name, (model, options) in product(("lag", "chgastro"), TRAINING_OPTIONS.items()):
        with tempfile.TemporaryDirectory() as directory:
            labels_path = Path(sys.argv[1], name, "labels.csv")
            bundle_path = Path(directory, "bundle")
            run_antrum("train", labels_path, "--out", bundle_path, *options, check=True)
            table.append((name, model, *compare_runtimes(labels_path, Bundle.open(bundle_path))))
    print_table(("set", "model", "images", "largest difference", "difference in AUC"), table)
