"""The workflows behind `antrum train` and `antrum evaluate`."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from monai_bundle.core.errors import DataError
from monai_bundle.core.progress import ProgressCallback, ignore_progress
from monai_bundle.inference.decisions import DecisionConfig
from monai_bundle.inference.manifest import (
    METADATA_PATH,
    Bundle,
    Finding,
    Manifest,
)
from monai_bundle.training.bundle_scoring import (
    check_labels,
    list_overlap_warnings,
    score_with_bundle,
)
from monai_bundle.training.config import (
    DEFAULT_EVALUATION_CONFIG,
    EvaluationConfig,
    TrainingConfig,
)
from monai_bundle.training.data.discovery import get_finding_label
from monai_bundle.training.data.feature_dataset import FeatureDataset
from monai_bundle.training.data.labelled_image import (
    OTHER_LABEL,
    LabelledImage,
)
from monai_bundle.training.dataset_builder import build_dataset
from monai_bundle.training.estimators.calibration import MIN_PATIENTS_TO_CALIBRATE, Calibrator
from monai_bundle.training.estimators.model import fit_model
from monai_bundle.training.evaluation.case_tables import EXAM_TABLE_NAME, list_exam_rows
from monai_bundle.training.evaluation.comparison import (
    ScoresByExam,
    collect_exam_scores,
    compare_scores,
    read_exam_scores,
)
from monai_bundle.training.evaluation.cross_validation import (
    FOLD_COUNT,
    REPEAT_COUNT,
    CrossValidationRepeat,
    can_split_dataset,
    cross_validate,
)
from monai_bundle.training.evaluation.levels import predict_levels
from monai_bundle.training.evaluation.subgroups import find_subgroups
from monai_bundle.training.evaluation.validation import (
    Evaluation,
    OperatingPoint,
    evaluate_repeats,
    find_exam_subgroups,
    find_test_operating_point,
)
from monai_bundle.training.packaging.card import write_card
from monai_bundle.training.packaging.evaluation_files import (
    check_output_directory,
    write_evaluation_files,
)
from monai_bundle.training.packaging.writer import create_directory_atomically, write_bundle

_CROSS_VALIDATION_METHOD = (
    f"{FOLD_COUNT}-fold cross-validation by patient, mean of {REPEAT_COUNT} shuffles"
)
_TOO_FEW_FOR_TARGET = (
    f"--{{metric}} needs {MIN_PATIENTS_TO_CALIBRATE} positive and {MIN_PATIENTS_TO_CALIBRATE} "
    "negative patients with an assessable exam, to choose a threshold from."
)


class _OtherModel(NamedTuple):
    """The predictions of the model that --compare names."""

    scores: ScoresByExam
    warnings: list[str]


def train_bundle(
    images: list[LabelledImage],
    output_directory: Path,
    config: TrainingConfig,
    finding: Finding,
    *,
    evaluate: bool = True,
    demonstration: bool = False,
    card_frames: bool = False,
    evaluation_config: EvaluationConfig = DEFAULT_EVALUATION_CONFIG,
    progress: ProgressCallback = ignore_progress,
) -> Evaluation:
    """Write a bundle trained on `images` to `output_directory`, and return its evaluation.

    If `evaluate` is false, the bundle is neither calibrated nor validated.
    """
    _check_training_options(output_directory, evaluation_config, evaluate=evaluate)
    with create_directory_atomically(output_directory) as staging_directory:
        _check_target(images, evaluation_config)
        other_model = _prepare_evaluation(images, evaluation_config, progress)
        dataset = build_dataset(images, config, finding, progress)
        calibrator = Calibrator(
            dataset, is_atrophy=finding.is_atrophy, target=evaluation_config.target
        )
        failures = ["it is a demonstration"] if demonstration else []
        if evaluate:
            evaluation, repeats, decision_config = _run_cross_validation(
                dataset, config, evaluation_config, calibrator, failures, progress
            )
        else:
            failures.append("it was trained without evaluation")
            evaluation = evaluate_repeats(dataset, [], method="none", unmet_criteria=failures)
            repeats, decision_config = [], calibrator.default_config

        model = fit_model(dataset, np.arange(len(dataset)), config, progress)
        manifest = Manifest(
            finding=finding,
            profile=config.profile,
            decision_config=decision_config,
            scope=dataset.scope,
            checks_site=model.distribution_filter.detects_other_views,
            demonstration=demonstration,
            cross_validated=not evaluation.unmet_criteria,
            cross_validation_failures=tuple(evaluation.unmet_criteria),
            performance=evaluation.performance,
            site_performance=evaluation.site_performance,
            files={},
        )
        bundle = write_bundle(staging_directory, model, manifest)
        write_card(
            bundle,
            model,
            config,
            evaluation,
            repeats,
            card_frames=card_frames,
            named_subgroups=bool(evaluation_config.subgroups),
        )
    _complete_evaluation(evaluation, dataset, repeats, evaluation_config, other_model)
    return evaluation


def evaluate_config(
    images: list[LabelledImage],
    config: TrainingConfig,
    progress: ProgressCallback = ignore_progress,
    *,
    evaluation_config: EvaluationConfig = DEFAULT_EVALUATION_CONFIG,
) -> Evaluation:
    """Return the cross-validated evaluation of training on `images`, without writing a bundle."""
    finding = Finding.from_label(get_finding_label(images))
    _check_target(images, evaluation_config)
    other_model = _prepare_evaluation(images, evaluation_config, progress)
    dataset = build_dataset(images, config, finding, progress)
    calibrator = Calibrator(dataset, is_atrophy=finding.is_atrophy, target=evaluation_config.target)
    evaluation, repeats, _ = _run_cross_validation(
        dataset, config, evaluation_config, calibrator, [], progress
    )
    _complete_evaluation(evaluation, dataset, repeats, evaluation_config, other_model)
    return evaluation


def evaluate_bundle(
    images: list[LabelledImage],
    bundle: Bundle,
    progress: ProgressCallback = ignore_progress,
    *,
    evaluation_config: EvaluationConfig = DEFAULT_EVALUATION_CONFIG,
) -> Evaluation:
    """Return the evaluation of `bundle` on `images`. Raises DataError for other labels."""
    manifest = bundle.manifest
    check_labels(images, manifest)
    other_model = _prepare_evaluation(images, evaluation_config, progress)
    dataset, repeat, known_frames = score_with_bundle(images, bundle, progress)
    failures = ["it is a demonstration"] if manifest.demonstration else []
    if not manifest.decision_config.study.calibrated:
        failures.append("the bundle's study probabilities are not calibrated")
    evaluation = evaluate_repeats(
        dataset,
        [repeat],
        method="the bundle as trained",
        unmet_criteria=failures + list_overlap_warnings(known_frames),
        external=not known_frames,
        config=evaluation_config,
    )
    evaluation.known_frames = known_frames
    if target := evaluation_config.target:
        exams = predict_levels(dataset, repeat).patient
        evaluation.operating_point = find_test_operating_point(exams, target)
    _complete_evaluation(evaluation, dataset, [repeat], evaluation_config, other_model)
    return evaluation


def _check_training_options(bundle_root: Path, config: EvaluationConfig, *, evaluate: bool) -> None:
    directory = config.output_directory
    if not evaluate and (config.target or config.compare or config.subgroups or directory):
        raise DataError(
            "An operating point, a comparison, subgroups and evaluation files all need "
            "cross-validation, so they cannot be combined with --no-evaluate."
        )
    if directory and directory.resolve().is_relative_to(bundle_root.resolve()):
        raise DataError(
            f"{directory} is inside the bundle {bundle_root}. The evaluation files name patients, "
            "so choose a directory outside it."
        )


def _check_target(images: list[LabelledImage], config: EvaluationConfig) -> None:
    """Raise DataError if the labels alone show that no operating point can be chosen."""
    labels = {image.label for image in images} - {OTHER_LABEL}
    counts = (len({each.patient for each in images if each.label == label}) for label in labels)
    if config.target and min(counts, default=0) < MIN_PATIENTS_TO_CALIBRATE:
        raise DataError(_TOO_FEW_FOR_TARGET.format(metric=config.target.metric))


def _prepare_evaluation(
    images: list[LabelledImage], config: EvaluationConfig, progress: ProgressCallback
) -> _OtherModel | None:
    """Check `config` before any frame is read, and return the model to compare with, if any."""
    if config.output_directory:
        check_output_directory(config.output_directory)
    if config.subgroups:
        find_subgroups(images, config.subgroups)
    if config.compare is None:
        return None
    if not (config.compare / METADATA_PATH).exists():
        if not (table_path := config.compare / EXAM_TABLE_NAME).exists():
            raise DataError(
                f"--compare is {config.compare}, which is neither a bundle nor a directory from "
                "`antrum evaluate --out`."
            )
        return _OtherModel(read_exam_scores(table_path, images), [])
    bundle = Bundle.open(config.compare)
    check_labels(images, bundle.manifest)
    dataset, repeat, known_frames = score_with_bundle(images, bundle, progress)
    return _OtherModel(
        collect_exam_scores(list_exam_rows([predict_levels(dataset, repeat)], {})),
        [f"For the other model: {warning}." for warning in list_overlap_warnings(known_frames)],
    )


def _complete_evaluation(
    evaluation: Evaluation,
    dataset: FeatureDataset,
    repeats: Sequence[CrossValidationRepeat],
    config: EvaluationConfig,
    other_model: _OtherModel | None,
) -> None:
    """Add the comparison to `evaluation`, and write its files, as far as `config` asks."""
    if not (other_model or config.output_directory):
        return
    predictions = [predict_levels(dataset, repeat) for repeat in repeats]
    subgroups = find_exam_subgroups(dataset, predictions[0], config) if predictions else {}
    exam_rows = list_exam_rows(predictions, subgroups)
    if other_model:
        scores = collect_exam_scores(exam_rows)
        evaluation.comparison = compare_scores(scores, other_model.scores, str(config.compare))
        evaluation.comparison.warnings = other_model.warnings
    if config.output_directory:
        write_evaluation_files(config.output_directory, evaluation, dataset, predictions, exam_rows)


def _run_cross_validation(
    dataset: FeatureDataset,
    config: TrainingConfig,
    evaluation_config: EvaluationConfig,
    calibrator: Calibrator,
    validation_failures: Sequence[str],
    progress: ProgressCallback,
) -> tuple[Evaluation, list[CrossValidationRepeat], DecisionConfig]:
    """Return the evaluation, its repeats, and the decision config for a model of all frames."""
    target = calibrator.target
    if target and not calibrator.calibrates_studies:
        raise DataError(_TOO_FEW_FOR_TARGET.format(metric=target.metric))
    failures, repeats = list(validation_failures), []
    decision_config = calibrator.default_config
    if can_split_dataset(dataset):
        repeats = cross_validate(dataset, config, calibrator, progress)
        scores = np.array([repeat.scores for repeat in repeats])
        decision_config = calibrator.fit(np.arange(len(dataset)), scores)
    else:
        failures.append("patients share so many pictures that they cannot be split")
    if not calibrator.calibrates_studies:
        failures.append("too few patients to calibrate studies, so default thresholds apply")
    evaluation = evaluate_repeats(
        dataset,
        repeats,
        method=_CROSS_VALIDATION_METHOD,
        unmet_criteria=failures,
        config=evaluation_config,
    )
    if target:
        evaluation.operating_point = OperatingPoint(
            metric=target.metric,
            target=target.value,
            threshold=decision_config.study.binary_threshold,
            chosen_on="training data",
            patient=evaluation.patient,
        )
    return evaluation, repeats, decision_config
