"""Baseline classifiers, evaluated on the same folds and assessed frames as the model."""

from dataclasses import replace

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from monai_bundle.inference.decisions import DecisionConfig
from monai_bundle.training.data.feature_dataset import FeatureDataset
from monai_bundle.training.evaluation.cross_validation import CrossValidationRepeat
from monai_bundle.training.evaluation.metrics import Predictions


def predict_majority_class(predictions: Predictions) -> Predictions:
    """Return `predictions` with the prevalence as the probability of every assessed case."""
    is_assessed = ~np.isnan(predictions.probabilities)
    prevalence = predictions.is_positive[is_assessed].mean() if is_assessed.any() else np.nan
    return replace(
        predictions,
        probabilities=np.where(is_assessed, prevalence, np.nan),
        is_indeterminate=np.zeros_like(is_assessed),
        scores=None,
        thresholds=0.5,
    )


def cross_validate_colour_baseline(
    dataset: FeatureDataset,
    fold_assignment: np.ndarray,
    model_repeat: CrossValidationRepeat,
    decision_config: DecisionConfig,
) -> CrossValidationRepeat:
    """Return held-out scores of logistic regression on the mean and std of each colour channel.

    Frames that `model_repeat` rejected get NaN here too.
    """
    indices = np.flatnonzero(dataset.is_usable)
    colours = np.array([summary.colour_statistics for summary in dataset.get_summaries(indices)])
    scores = np.full_like(model_repeat.scores, np.nan)
    for fold in np.unique(fold_assignment[indices]):
        is_test = fold_assignment[indices] == fold
        is_train = ~is_test & ~dataset.is_other[indices]
        classifier = make_pipeline(StandardScaler(), LogisticRegression(class_weight="balanced"))
        classifier.fit(colours[is_train], dataset.is_positive[indices[is_train]])
        scores[indices[is_test]] = classifier.decision_function(colours[is_test])[:, None]
    scores[np.isnan(model_repeat.scores)] = np.nan
    return CrossValidationRepeat(np.zeros_like(fold_assignment), scores, {0: decision_config})
