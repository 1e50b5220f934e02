import csv
import json
from xml.etree import ElementTree

import numpy as np
import pytest
from sklearn import metrics as sklearn_metrics

from monai_bundle.core.errors import DataError
from monai_bundle.training import train
from monai_bundle.training.config import EvaluationConfig, TrainingConfig
from monai_bundle.training.evaluation import cross_validation
from plugin.cli.evaluation_output import print_evaluation
from tests.monai_bundle.training.evaluation.builders import (
    ConstructedDataset,
    create_cohort,
    create_exam,
    create_repeat,
)

IMAGES = [
    *create_cohort(),
    *create_exam("=1+1", "atrophic"),
    *create_exam("short", "normal", frame_count=2),
    *create_exam("unlabelled", "other"),
]


def run_evaluation(separation, **options):
    """Return `evaluate_config`, with constructed scores in place of features and fitted models."""

    class ConstructedModel:
        def __init__(self, dataset, indices, config):
            self.scores = create_repeat(dataset, separation).scores
            self.scores += np.random.default_rng(indices).normal(0, 0.5, (len(dataset), 1))
            self.scores[::31] = np.nan

        def compute_scores(self, indices):
            return self.scores[indices]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(train, "build_dataset", lambda images, *_: ConstructedDataset(images))
        patch.setattr(cross_validation, "fit_model", ConstructedModel)
        config = EvaluationConfig(**options)
        return train.evaluate_config(IMAGES, TrainingConfig(), evaluation_config=config)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("evaluation") / "out"
    exclusions = {"blank label": 3, "no exam for $ID$": 2}
    run_evaluation(2, output_directory=directory, sensitivity=0.9, exclusions=exclusions)
    return directory


def read_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(("level", "score"), [("patient", "probability"), ("image", "score")])
def test_metrics_are_recomputable_from_predictions(directory, level, score):
    rows = [row for row in read_rows(directory / f"{level}s.csv") if not row["excluded_because"]]
    results = []
    for repeat in "123":
        labels, scores, probabilities, thresholds = (
            np.array([float(row[name]) for row in rows if row["repeat"] == repeat])
            for name in ("label", score, "probability", "threshold")
        )
        predicted = probabilities > thresholds
        results.append(
            {
                "auc": sklearn_metrics.roc_auc_score(labels, scores),
                "sensitivity": sklearn_metrics.recall_score(labels, predicted),
                "specificity": sklearn_metrics.recall_score(labels, predicted, pos_label=0),
                "npv": sklearn_metrics.precision_score(labels, predicted, pos_label=0),
                "balanced_accuracy": sklearn_metrics.balanced_accuracy_score(labels, predicted),
                "brier": sklearn_metrics.brier_score_loss(labels, probabilities),
            }
        )
    metrics = json.loads((directory / "metrics.json").read_text())[level]
    table = {
        row["metric"]: float(row["value"])
        for row in read_rows(directory / "metrics.csv")
        if (row["level"], row["grouping"]) == (level, "all")
    }
    for name in results[0]:
        expected = np.mean([result[name] for result in results])
        assert metrics[name] == table[name] == pytest.approx(expected, abs=1e-4)


def test_each_fold_has_its_own_threshold(directory):
    rows = read_rows(directory / "patients.csv")
    assert len({(row["repeat"], row["fold"], row["threshold"]) for row in rows}) == 15
    assert len({row["threshold"] for row in rows}) == 15


def test_flow_accounts_for_every_exam_and_frame(directory):
    flow = json.loads((directory / "metrics.json").read_text())["flow"]
    included_count = sum(map(sum, flow["outcomes"].values()))
    assert flow["exams"] == sum(flow["exclusions"].values()) + included_count == 68
    assert flow["outcomes"]["not_assessable"] == [0, 1]
    rows = [row for row in read_rows(directory / "images.csv") if row["repeat"] == "1"]
    assert len(rows) == flow["frames"] == len(IMAGES)
    assert sum(not row["probability"] for row in rows) == sum(flow["frame_exclusions"].values())
    assert "no exam for $ID$: 2" in (directory / "flow.svg").read_text()


def test_files_are_private_and_plots_are_vectors(directory):
    assert [path.stat().st_mode & 0o777 for path in directory.iterdir()] == [0o600] * 12
    for path in directory.glob("*.svg"):
        assert ElementTree.parse(path).find(".//{*}image") is None
        assert path.with_suffix(".pdf").read_bytes().startswith(b"%PDF")
    assert read_rows(directory / "patients.csv")[0]["patient"] == "'=1+1"


def test_evaluate_config_compares_with_earlier_directory(directory, capsys):
    evaluation = run_evaluation(0.5, compare=directory)
    comparison = evaluation.comparison
    assert (comparison.exams, comparison.unpaired_exams) == (61, 0)
    earlier_auc = json.loads((directory / "metrics.json").read_text())["patient"]["auc"]
    assert (comparison.auc, comparison.other_auc) == (evaluation.patient.auc, earlier_auc)
    assert comparison.auc_difference_interval[1] < 0
    print_evaluation(evaluation)
    output = capsys.readouterr().out
    assert all(text in output for text in ("NPV", "by column Sex", "DeLong p < 0.001", "McNemar"))


def test_evaluate_config_checks_options_before_reading_frames(directory):
    for options, message in (
        ({"output_directory": directory}, "already holds patients.csv"),
        ({"output_directory": directory / "roc.svg" / "out"}, "not a writable directory"),
        ({"compare": directory.parent}, "neither a bundle nor"),
        ({"compare": directory}, "none of these patients"),
        ({"subgroups": ("Ward",)}, "names Ward"),
        ({"sensitivity": 0.9}, "needs 12 positive"),
    ):
        images = create_exam("a", "normal") + create_exam("b", "atrophic")
        config = EvaluationConfig(**options)
        with pytest.raises(DataError, match=message):
            train.evaluate_config(images, TrainingConfig(), evaluation_config=config)
