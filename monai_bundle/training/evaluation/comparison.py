"""A paired comparison of two models on the exams that both assessed."""

import csv
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel
from scipy.stats import binomtest, norm, rankdata

from monai_bundle.core.errors import DataError
from monai_bundle.training.data.labelled_image import LabelledImage
from monai_bundle.training.estimators.exams import ExamKey
from monai_bundle.training.evaluation.case_tables import Row
from monai_bundle.training.evaluation.intervals import MIN_PATIENTS_FOR_INTERVAL, Z_95


class ExamScores(NamedTuple):
    """One model's predictions for an exam that it assessed in every repeat."""

    is_positive: bool
    probabilities: list[float]
    """One for each repeat."""
    is_correct: bool
    """In the first repeat."""


type ScoresByExam = dict[ExamKey, ExamScores]


class PairedComparison(BaseModel):
    """This model against another. A value is None if there are too few exams to compute it."""

    other: str
    """The other model's bundle or evaluation directory."""
    exams: int
    """The number that both models assessed, under the same label."""
    unpaired_exams: int
    """The number that only one model assessed, or whose labels differ."""
    auc: float | None = None
    other_auc: float | None = None
    auc_difference: float | None = None
    auc_difference_interval: tuple[float, float] | None = None
    auc_p_value: float | None = None
    only_this_correct: int = 0
    only_other_correct: int = 0
    mcnemar_p_value: float | None = None
    warnings: list[str] = []


def collect_exam_scores(rows: Iterable[Row]) -> ScoresByExam:
    """Return the scores in rows of `list_exam_rows`, or in the same rows read as text."""
    exams = defaultdict(list)
    for row in rows:
        exams[ExamKey(_strip_escape(row["patient"]), _strip_escape(row["exam"]))].append(row)
    repeat_count = max(map(len, exams.values()), default=0)
    return {
        key: ExamScores(
            bool(int(repeats[0]["label"])),
            [float(row["probability"]) for row in repeats],
            int(repeats[0]["label"]) == int(repeats[0]["predicted"]),
        )
        for key, repeats in exams.items()
        if sum(row["probability"] not in (None, "") for row in repeats) == repeat_count
    }


def read_exam_scores(path: Path, images: Sequence[LabelledImage]) -> ScoresByExam:
    """Return the scores in an exam table. Raises DataError unless it has a patient of `images`."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            scores = collect_exam_scores(csv.DictReader(file, restval=""))
    except (OSError, KeyError, ValueError, csv.Error) as error:
        raise DataError(
            f"{path} is not a table as `antrum evaluate --out` writes it: {error!r}."
        ) from error
    if {key.patient for key in scores}.isdisjoint(_strip_escape(each.patient) for each in images):
        raise DataError(
            f"{path} has a probability for none of these patients. --compare needs an evaluation "
            "of the same patients."
        )
    return scores


def compare_scores(scores: ScoresByExam, other: ScoresByExam, other_name: str) -> PairedComparison:
    """Return DeLong's test of the mean AUCs, and McNemar's exact test of the first repeats.

    Both sum over a patient's exams first, so that patients are the independent units.
    """
    keys = [
        key for key in scores if key in other and scores[key].is_positive == other[key].is_positive
    ]
    comparison = PairedComparison(
        other=other_name, exams=len(keys), unpaired_exams=len(scores | other) - len(keys)
    )
    if not keys:
        return comparison
    patient_ids = np.unique([key.patient for key in keys], return_inverse=True)[1]
    gains = np.array([int(scores[key].is_correct) - other[key].is_correct for key in keys])
    comparison.only_this_correct = int((gains > 0).sum())
    comparison.only_other_correct = int((gains < 0).sum())
    patient_gains = np.bincount(patient_ids, gains)
    discordant_count = int(np.count_nonzero(patient_gains))
    comparison.mcnemar_p_value = (
        float(binomtest(int((patient_gains > 0).sum()), discordant_count).pvalue)
        if discordant_count
        else 1.0
    )
    is_positive = np.array([scores[key].is_positive for key in keys])
    if is_positive.all() or not is_positive.any():
        return comparison
    placements, other_placements = (
        _compute_placements(np.array([model[key].probabilities for key in keys]), is_positive)
        for model in (scores, other)
    )
    differences = placements - other_placements
    difference = float(differences[is_positive].mean())
    comparison.auc = round(float(placements[is_positive].mean()), 4)
    comparison.other_auc = round(float(other_placements[is_positive].mean()), 4)
    comparison.auc_difference = round(difference, 4)
    if std := _compute_standard_error(differences, is_positive, patient_ids):
        low, high = np.clip([difference - Z_95 * std, difference + Z_95 * std], -1, 1).round(4)
        comparison.auc_difference_interval = float(low), float(high)
        comparison.auc_p_value = float(2 * norm.sf(abs(difference) / std))
    return comparison


def _compute_placements(probabilities: np.ndarray, is_positive: np.ndarray) -> np.ndarray:
    """Return the fraction of the other class that each exam is ranked correctly against.

    `probabilities` has shape (n_exams, n_repeats). The mean over either class is the mean AUC.
    """
    lower_counts = rankdata(probabilities, axis=0)
    for mask in (is_positive, ~is_positive):
        lower_counts[mask] -= rankdata(probabilities[mask], axis=0)
    counts, positive_count = lower_counts.mean(1), int(is_positive.sum())
    negative_count = len(counts) - positive_count
    return np.asarray(np.where(is_positive, counts / negative_count, 1 - counts / positive_count))


def _compute_standard_error(
    placements: np.ndarray, is_positive: np.ndarray, patient_ids: np.ndarray
) -> float | None:
    """Return DeLong's standard error, for clusters as in Obuchowski, Biometrics 53:567, 1997.

    Returns None if a class is too small, or if `placements` do not vary.
    """
    influences = np.empty(len(placements))
    for mask in (is_positive, ~is_positive):
        patient_count = len(set(patient_ids[mask]))
        if patient_count < MIN_PATIENTS_FOR_INTERVAL:
            return None
        correction = (patient_count / (patient_count - 1)) ** 0.5
        influences[mask] = correction * (placements[mask] - placements[mask].mean()) / mask.sum()
    return round(float(np.linalg.norm(np.bincount(patient_ids, influences))), 12) or None


def _strip_escape(text: str) -> str:
    """Return `text` without the apostrophe that a CSV file puts before a formula."""
    return text.lstrip("'")
