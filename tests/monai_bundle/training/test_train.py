import json
import shutil

import numpy as np
import pytest
import torch

from monai_bundle.core.errors import DataError
from monai_bundle.inference.backbone_file import load_backbone
from monai_bundle.inference.loading import load_component, load_scorer
from monai_bundle.inference.manifest import Bundle
from monai_bundle.training.config import (
    NARROW_BACKBONE_PATH,
    WIDE_BACKBONE_PATH,
    Profile,
    TrainingConfig,
)
from monai_bundle.training.evaluation import cross_validation
from testkit import requirements
from testkit.processes import ANY_FRAME, invoke_command
from tests.monai_bundle.helpers import assert_graphs_match_network


def run_evaluate(*arguments):
    return json.loads(invoke_command("evaluate", *arguments, "--json").stdout)


@pytest.fixture
def single_repeat(monkeypatch):
    monkeypatch.setattr(cross_validation, "REPEAT_COUNT", 1)


@pytest.mark.usefixtures("single_repeat")
def test_evaluate_with_random_labels_reports_no_skill(tmp_path):
    exams = [
        exam
        for exam in sorted(requirements.require_data("zju-gastric").glob("exam*"))
        if len(list(exam.iterdir())) >= 3
    ]
    labels = np.random.default_rng(0).choice(["normal", "atrophic"], len(exams))
    rows = [
        f"{path},{label},{exam.name}"
        for exam, label in zip(exams, labels, strict=True)
        for path in exam.iterdir()
    ]
    (tmp_path / "labels.csv").write_text("\n".join(["path,label,patient", *rows]))
    evaluation = run_evaluate(tmp_path / "labels.csv")
    assert not evaluation["validated"]
    assert any("skill is not shown" in reason for reason in evaluation["not_validated_because"])
    # With 47 exams, the AUC under random labels has a mean of 0.5 and a std of 0.11.
    assert evaluation["image"]["auc"] < 0.5 + 2.5 * 0.11
    assert evaluation["image"]["indeterminate"] > 0.6


def test_train_on_ten_frames_writes_unvalidated_bundle(lag_bundle):
    manifest = Bundle.open(lag_bundle).manifest
    assert not manifest.validated
    assert not manifest.decision_config.image.calibrated
    assert json.loads((lag_bundle / "docs/evaluation.json").read_text())["patient"]["auc"] is None


def test_train_on_chromoendoscopy_reaches_target_auc(tmp_path):
    invoke_command(
        "train", requirements.require_data("chgastro/labels.csv"), "--out", tmp_path / "bundle"
    )
    metrics = json.loads((tmp_path / "bundle/docs/evaluation.json").read_text())["image"]
    assert metrics["auc"] >= 0.90
    assert metrics["assessed"] >= 0.90
    assert Bundle.open(tmp_path / "bundle").manifest.finding.name == "Abnormal"


def test_train_with_same_seed_writes_identical_bundle(drawn, tmp_path):
    for name in "ab":
        invoke_command("train", drawn, "--out", tmp_path / name, "--no-evaluate", *ANY_FRAME)
    first, second = (
        {path.name: path.read_bytes() for path in (tmp_path / name).rglob("*.*")} for name in "ab"
    )
    assert first == second
    assert not Bundle.open(tmp_path / "a").manifest.validated


@pytest.mark.parametrize("profile", ["default", "paper"])
def test_train_with_epochs_exports_fine_tuned_backbone(drawn, tmp_path, profile):
    for patient in ("normal/n0", "normal/n1", "atrophic/p0", "atrophic/p1"):
        (tmp_path / "data" / patient).mkdir(parents=True)
        shutil.copy(next((drawn / patient).iterdir()), tmp_path / "data" / patient)
    options = "--profile", profile, "--epochs", 1, "--no-evaluate"
    invoke_command("train", tmp_path / "data", "--out", tmp_path / "bundle", *options, *ANY_FRAME)
    network = load_component(Bundle.open(tmp_path / "bundle"), "torch_network")
    assert network.head.select.in_features == {"default": 4896, "paper": 26656}[profile]
    assert network.features.backbone.wide == (profile == "paper")
    pretrained = load_backbone(TrainingConfig(Profile(profile)).backbone_path)
    assert not torch.equal(next(network.parameters()), next(pretrained.parameters()))
    assert torch.equal(next(network.features.buffers()), next(pretrained.buffers()))
    assert_graphs_match_network(tmp_path / "bundle")


def test_train_with_whole_frame_scores_fused_features(drawn, tmp_path):
    options = "--whole-frame", "--no-evaluate", *ANY_FRAME
    invoke_command("train", drawn, "--out", tmp_path / "bundle", *options)
    bundle = Bundle.open(tmp_path / "bundle")
    weights = load_component(bundle, "torch_network").head.select.weight
    assert weights[:, 4896:].abs().sum(0).count_nonzero() > 480  # of 960 whole-frame features
    assert_graphs_match_network(bundle.root)
    scorer = load_scorer(bundle)
    for label, expected in (("normal", "negative"), ("atrophic", "positive")):
        (result,) = scorer.score_file(min((drawn / label).glob("*/*")))
        assert result.outcome == expected


def test_train_in_paper_profile_rejects_narrow_backbone(drawn, tmp_path):
    options = "--no-evaluate", "--backbone", NARROW_BACKBONE_PATH, "--profile", "paper"
    with pytest.raises(DataError, match="is a narrow backbone"):
        invoke_command("train", drawn, "--out", tmp_path / "bundle", *options, *ANY_FRAME)


def test_train_in_default_profile_accepts_wide_backbone(drawn, tmp_path):
    options = "--no-evaluate", "--backbone", WIDE_BACKBONE_PATH
    invoke_command("train", drawn, "--out", tmp_path / "bundle", *options, *ANY_FRAME)
    assert_graphs_match_network(tmp_path / "bundle")


def write_label_file(directory, paths):
    rows = [
        f"{path},{('normal', 'atrophic')[index % 2]},p{index}" for index, path in enumerate(paths)
    ]
    (directory / "labels.csv").write_text("\n".join(["path,label,patient", *rows]))
    return directory / "labels.csv"


@pytest.mark.usefixtures("single_repeat")
def test_evaluate_lists_frames_out_of_scope(tmp_path):
    exams = requirements.require_data("whole-exams")
    white_paths = [exams / f"exam-a/{number:02}.jpg" for number in range(8)]
    narrow_band_paths = [exams / f"exam-b/{number}.jpg" for number in (61, 62)]
    evaluation = run_evaluate(write_label_file(tmp_path, white_paths + narrow_band_paths))
    assert evaluation["out_of_scope"]["narrow-band light"] == 2
    assert evaluation["unusable"][str(narrow_band_paths[0])] == "narrow-band light"
    assert list(evaluation["sites"]) == ["antrum", "corpus"]


def test_train_stops_and_names_option_if_most_frames_are_out_of_scope(tmp_path):
    exam = requirements.require_data("whole-exams/exam-b")
    labels_path = write_label_file(tmp_path, [exam / f"{number}.jpg" for number in range(61, 67)])
    with pytest.raises(DataError, match=r"narrow-band light \(6\).*--light any"):
        invoke_command("train", labels_path, "--out", tmp_path / "bundle")
