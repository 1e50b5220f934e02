"""Summarising held-out scores, and deciding whether a model meets the validation criteria."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, Field, computed_field

from monai_bundle.core.anatomy import Site
from monai_bundle.inference.decisions import CalibratedThresholds
from monai_bundle.inference.evidence import Performance
from monai_bundle.training.config import (
    DEFAULT_EVALUATION_CONFIG,
    EvaluationConfig,
    OperatingTarget,
)
from monai_bundle.training.data.feature_dataset import FeatureDataset
from monai_bundle.training.data.provenance import compute_data_digest
from monai_bundle.training.estimators.calibration import MIN_PATIENTS_TO_CALIBRATE
from monai_bundle.training.estimators.operating_point import choose_threshold
from monai_bundle.training.evaluation.baselines import (
    cross_validate_colour_baseline,
    predict_majority_class,
)
from monai_bundle.training.evaluation.comparison import PairedComparison
from monai_bundle.training.evaluation.confounders import FrameProvenance, find_confounders
from monai_bundle.training.evaluation.criteria import (
    MIN_PATIENTS_TO_VALIDATE,
    find_skill_failures,
    find_threshold_failures,
)
from monai_bundle.training.evaluation.cross_validation import (
    CrossValidationRepeat,
    assign_folds,
    can_split_dataset,
)
from monai_bundle.training.evaluation.flow import CaseFlow, count_case_flow
from monai_bundle.training.evaluation.levels import LevelPredictions, predict_levels
from monai_bundle.training.evaluation.metrics import (
    ClassificationMetrics,
    Predictions,
    compute_metrics,
)
from monai_bundle.training.evaluation.subgroups import Subgroups, find_subgroups

_NOT_EXTERNAL = "this is not a test on patients outside the model's training"


class BaselineMetrics(BaseModel):
    """The metrics of one baseline classifier."""

    image: ClassificationMetrics = ClassificationMetrics()
    patient: ClassificationMetrics = ClassificationMetrics()


class OperatingPoint(BaseModel):
    """The threshold for exams that reaches a requested sensitivity or specificity."""

    metric: str
    target: float
    threshold: float
    chosen_on: Literal["training data", "test data"]
    """On training data, each fold chose its own threshold, and `threshold` is the bundle's."""
    patient: ClassificationMetrics
    """Held out if it was chosen on training data, and otherwise optimistic."""


class Evaluation(BaseModel, serialize_by_alias=True, validate_by_name=True):
    """Metrics and data checks. Serialised, this is the output of `antrum evaluate --json`."""

    unmet_criteria: list[str]
    external: bool = False
    """Whether it tested a finished bundle on patients outside that bundle's training."""
    assessed_patients: tuple[int, int] = (0, 0)
    """The numbers of positive and of negative patients who got a conclusion."""
    data_digest: str = Field(default="", exclude=True)
    method: str
    region: ClassificationMetrics = ClassificationMetrics()
    image: ClassificationMetrics = ClassificationMetrics()
    patient: ClassificationMetrics = ClassificationMetrics()
    """One case for each exam."""
    sites: dict[Site, ClassificationMetrics] = {}
    """Of exams, by each site's own result."""
    image_sites: dict[Site, ClassificationMetrics] = {}
    """Of the images of each site."""
    subgroups: dict[str, dict[str, ClassificationMetrics]] = {}
    """Of exams, by a column of the label sheet and then by category."""
    operating_point: OperatingPoint | None = None
    comparison: PairedComparison | None = None
    flow: CaseFlow | None = None
    site_performance: dict[Site, Performance] = Field(default={}, exclude=True)
    """For a manifest: the sites with enough patients of each class, and an AUC above chance."""
    baselines: dict[str, BaselineMetrics] = {}
    other_rejected_fraction: float | None = Field(
        default=None, validation_alias="other_declined", serialization_alias="other_declined"
    )
    """The fraction of frames labelled `other` that were rejected."""
    confounders: list[str] = Field(validation_alias="shortcuts", serialization_alias="shortcuts")
    duplicates: list[tuple[str, str]]
    """Pairs of frame names that show the same image under different patients."""
    unusable: dict[str, str]
    """The reason for each frame that was left out, by frame name."""
    known_frames: dict[str, str] = {}
    """How each frame that the tested bundle was trained on was recognised, by frame name."""
    out_of_scope: dict[str, int] = {}
    """The number of frames of each site or light mode that is not assessed."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def validated(self) -> bool:
        """Whether it is an external test that passed. Cross-validation validates no model."""
        return self.external and not self.unmet_criteria

    @computed_field(alias="not_validated_because")  # type: ignore[prop-decorator]
    @property
    def validation_failures(self) -> list[str]:
        return [*self.unmet_criteria, *([] if self.external else [_NOT_EXTERNAL])]

    @property
    def conclusive(self) -> bool:
        """Whether it is an external test on enough patients, without a confounder."""
        has_enough_patients = min(self.assessed_patients) >= MIN_PATIENTS_TO_VALIDATE
        return self.external and has_enough_patients and not self.confounders

    @property
    def performance(self) -> Performance | None:
        """The patient-level metrics for a manifest, or None if any is undefined."""
        return _get_performance(self.patient)

    @property
    def case_name(self) -> str:
        """What the cases of `patient` are: "exams" if a patient has several, or else "patients"."""
        return "exams" if self.flow and self.flow.patients < self.patient.cases else "patients"

    def to_table(self) -> list[dict[str, Any]]:
        """Return one row for each metric of each level, site and subgroup."""
        levels = {"patient": self.patient, "image": self.image, "region": self.region}
        subsets = [(level, "all", "all", metrics) for level, metrics in levels.items()]
        subsets += [("patient", "site", str(site), each) for site, each in self.sites.items()]
        subsets += [("image", "site", str(site), each) for site, each in self.image_sites.items()]
        subsets += [
            ("patient", f"subgroup: {column}", category, metrics)
            for column, categories in self.subgroups.items()
            for category, metrics in categories.items()
        ]
        return [
            {"level": level, "grouping": grouping, "group": group, **row}
            for level, grouping, group, metrics in subsets
            for row in metrics.to_table()
        ]


def evaluate_repeats(
    dataset: FeatureDataset,
    repeats: Sequence[CrossValidationRepeat],
    *,
    method: str,
    unmet_criteria: Sequence[str],
    external: bool = False,
    config: EvaluationConfig = DEFAULT_EVALUATION_CONFIG,
) -> Evaluation:
    """Return the evaluation, with `unmet_criteria` followed by those that are found here.

    If `repeats` is empty, it has the data checks but no metrics.
    """
    evaluation = Evaluation(
        unmet_criteria=list(unmet_criteria),
        external=external,
        data_digest=compute_data_digest(dataset.records),
        method=method,
        confounders=find_confounders(_list_provenance(dataset)),
        duplicates=[
            (dataset.records[first].name, dataset.records[second].name)
            for first, second in dataset.duplicates
        ],
        unusable={
            record.name: record.rejection_reason
            for record in dataset.records
            if record.rejection_reason
        },
        out_of_scope=dataset.count_out_of_scope(),
    )
    if repeats:
        predictions = [predict_levels(dataset, repeat) for repeat in repeats]
        evaluation.region = compute_metrics([levels.region for levels in predictions])
        evaluation.image = compute_metrics([levels.image for levels in predictions])
        evaluation.patient = compute_metrics([levels.patient for levels in predictions])
        for site in predictions[0].sites:
            site_predictions = [levels.sites[site] for levels in predictions]
            evaluation.sites[site] = compute_metrics(site_predictions)
            performance = _get_performance(evaluation.sites[site])
            if (
                performance
                and performance.auc_interval[0] > 0.5
                and min(_count_assessed_patients(site_predictions)) >= MIN_PATIENTS_TO_CALIBRATE
            ):
                evaluation.site_performance[site] = performance
        evaluation.image_sites = _evaluate_image_sites(dataset, predictions)
        subgroups = find_exam_subgroups(dataset, predictions[0], config)
        for column, categories in subgroups.items():
            evaluation.subgroups[column] = {
                category: compute_metrics(
                    [each.patient.select_cases(indices) for each in predictions]
                )
                for category, indices in categories.items()
            }
        evaluation.flow = count_case_flow(dataset, predictions[0], config.exclusions)
        evaluation.baselines = _evaluate_baselines(dataset, repeats, predictions)
        if dataset.is_other.any():
            is_rejected = [np.isnan(repeat.scores[dataset.is_other, 0]) for repeat in repeats]
            evaluation.other_rejected_fraction = round(float(np.mean(is_rejected)), 4)
        evaluation.assessed_patients = _count_assessed_patients(
            [levels.patient for levels in predictions]
        )
        evaluation.unmet_criteria += find_skill_failures(
            evaluation.patient, evaluation.assessed_patients
        )
        if external:
            evaluation.unmet_criteria += find_threshold_failures(
                evaluation.patient, predictions[0].patient
            )
    evaluation.unmet_criteria += evaluation.confounders
    return evaluation


def find_exam_subgroups(
    dataset: FeatureDataset, predictions: LevelPredictions, config: EvaluationConfig
) -> Subgroups:
    """Return the subgroups, with indices into `predictions.patient`."""
    images = [dataset.records[index].image for index in predictions.exams.first_indices]
    return find_subgroups(images, config.subgroups)


def find_test_operating_point(exams: Predictions, target: OperatingTarget) -> OperatingPoint | None:
    """Return the threshold that `exams` would need for `target`, or None if its class is absent."""
    threshold = choose_threshold(exams.probabilities, exams.is_positive, target)
    if threshold is None:
        return None
    decided = replace(exams, thresholds=threshold, is_indeterminate=~exams.is_assessed)
    return OperatingPoint(
        metric=target.metric,
        target=target.value,
        threshold=threshold,
        chosen_on="test data",
        patient=compute_metrics([decided]),
    )


def _evaluate_image_sites(
    dataset: FeatureDataset, predictions: Sequence[LevelPredictions]
) -> dict[Site, ClassificationMetrics]:
    records = (dataset.records[index] for index in predictions[0].image_indices)
    sites = np.array([each.classification.site if each.classification else "" for each in records])
    return {
        site: compute_metrics([levels.image.select_cases(sites == site) for levels in predictions])
        for site in Site
        if site in sites
    }


def _get_performance(metrics: ClassificationMetrics) -> Performance | None:
    auc_interval = metrics.intervals.get("auc")
    if (
        not auc_interval
        or metrics.auc is None
        or metrics.sensitivity is None
        or metrics.specificity is None
    ):
        return None
    return Performance(
        patients=metrics.assessed_patients,
        auc=metrics.auc,
        auc_interval=auc_interval,
        sensitivity=metrics.sensitivity,
        specificity=metrics.specificity,
    )


def _count_assessed_patients(repeats: Sequence[Predictions]) -> tuple[int, int]:
    """Return the numbers of positive and of negative patients, each the minimum over `repeats`."""

    def count_patients(label: bool) -> int:
        return min(
            cases.count_patients((cases.is_positive == label) & cases.is_assessed)
            for cases in repeats
        )

    return count_patients(True), count_patients(False)


def _evaluate_baselines(
    dataset: FeatureDataset,
    repeats: Sequence[CrossValidationRepeat],
    predictions: Sequence[LevelPredictions],
) -> dict[str, BaselineMetrics]:
    baselines = {
        "majority": BaselineMetrics(
            image=compute_metrics([predict_majority_class(levels.image) for levels in predictions]),
            patient=compute_metrics(
                [predict_majority_class(levels.patient) for levels in predictions]
            ),
        )
    }
    if can_split_dataset(dataset):
        colour_predictions = [_predict_from_colour(dataset, repeat) for repeat in repeats]
        baselines["colour_only"] = BaselineMetrics(
            image=compute_metrics([levels.image for levels in colour_predictions]),
            patient=compute_metrics([levels.patient for levels in colour_predictions]),
        )
    return baselines


def _predict_from_colour(
    dataset: FeatureDataset, repeat: CrossValidationRepeat
) -> LevelPredictions:
    fold_assignment = repeat.fold_assignment
    if len(repeat.decision_configs) <= 1:
        # A trained bundle is evaluated as a single fold, but the baseline needs training folds.
        fold_assignment = assign_folds(dataset, np.random.default_rng(0))
    uncalibrated = dict.fromkeys(("region", "image", "study"), CalibratedThresholds())
    config = repeat.decision_configs[0].model_copy(update=uncalibrated)
    colour_repeat = cross_validate_colour_baseline(dataset, fold_assignment, repeat, config)
    return predict_levels(dataset, colour_repeat)


def _list_provenance(dataset: FeatureDataset) -> list[FrameProvenance]:
    indices = np.flatnonzero(dataset.is_usable & ~dataset.is_other)
    return [
        FrameProvenance(
            dataset.patient_ids[index],
            bool(dataset.is_positive[index]),
            summary.frame_size,
            summary.device,
            each.mode if (each := dataset.records[index].classification) else "unknown",
        )
        for index, summary in zip(indices, dataset.get_summaries(indices), strict=True)
    ]
