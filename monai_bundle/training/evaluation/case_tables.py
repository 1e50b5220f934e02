"""The prediction for each exam and image, from which every metric can be recomputed."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from monai_bundle.core.results import Outcome
from monai_bundle.training.data.feature_dataset import FeatureDataset
from monai_bundle.training.estimators.exams import read_exam_keys
from monai_bundle.training.evaluation.flow import TOO_FEW_FRAMES_REASON, list_frame_exclusions
from monai_bundle.training.evaluation.levels import LevelPredictions
from monai_bundle.training.evaluation.metrics import Predictions
from monai_bundle.training.evaluation.subgroups import Subgroups

EXAM_TABLE_NAME = "patients.csv"
IMAGE_TABLE_NAME = "images.csv"

type Row = dict[str, Any]


def list_exam_rows(repeats: Sequence[LevelPredictions], subgroups: Subgroups) -> list[Row]:
    """Return one row for each exam in each repeat. `subgroups` indexes the exams."""
    categories = {
        f"subgroup: {column}": {index: name for name, group in groups.items() for index in group}
        for column, groups in subgroups.items()
    }
    rows = []
    for number, levels in enumerate(repeats, 1):
        sites = {site: _list_predictions(each) for site, each in levels.sites.items()}
        for index, prediction in enumerate(_list_predictions(levels.patient)):
            row = levels.exams.keys[index]._asdict() | {
                "repeat": number,
                "fold": int(levels.fold_assignment[levels.exams.first_indices[index]]) + 1,
                "label": int(levels.patient.is_positive[index]),
                **prediction,
                "excluded_because": TOO_FEW_FRAMES_REASON * (prediction["probability"] is None),
            }
            for site, site_predictions in sites.items():
                for name in ("probability", "outcome"):
                    row[f"{site}_{name}"] = site_predictions[index][name]
            rows.append(row | {column: names[index] for column, names in categories.items()})
    return rows


def list_image_rows(dataset: FeatureDataset, repeats: Sequence[LevelPredictions]) -> list[Row]:
    """Return one row for each frame in each repeat, including the frames that are not cases."""
    rows = []
    keys = read_exam_keys(dataset)
    for number, levels in enumerate(repeats, 1):
        reasons = list_frame_exclusions(dataset, levels)
        predictions = _list_predictions(levels.image)
        cases = {
            index: {**prediction, "score": _replace_nan(score)}
            for index, prediction, score in zip(
                levels.image_indices, predictions, levels.image.ranking_scores, strict=True
            )
        }
        no_case = dict.fromkeys(("probability", "threshold", "predicted", "outcome", "score"))
        for index, record in enumerate(dataset.records):
            classification = record.classification
            rows.append(
                keys[index]._asdict()
                | {
                    "path": str(record.image.path),
                    "frame": record.frame_number,
                    "site": classification and str(classification.site),
                    "light": classification and str(classification.mode.light),
                    "repeat": number,
                    "fold": int(levels.fold_assignment[index]) + 1,
                    "label": None if dataset.is_other[index] else int(dataset.is_positive[index]),
                    **cases.get(index, no_case),
                    "excluded_because": reasons[index],
                }
            )
    return rows


def _list_predictions(predictions: Predictions) -> list[Row]:
    columns = (
        predictions.probabilities,
        np.broadcast_to(predictions.thresholds, predictions.probabilities.shape),
        predictions.is_predicted_positive,
        predictions.outcomes,
    )
    return [
        {
            "probability": _replace_nan(probability),
            "threshold": float(threshold),
            "predicted": None if outcome == Outcome.NOT_ASSESSABLE else int(predicted),
            "outcome": str(outcome),
        }
        for probability, threshold, predicted, outcome in zip(*columns, strict=True)
    ]


def _replace_nan(value: float) -> float | None:
    return None if np.isnan(value) else float(value)
