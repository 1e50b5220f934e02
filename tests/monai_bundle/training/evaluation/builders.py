"""Datasets and scores that are constructed without reading any image."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np

from monai_bundle.core.anatomy import FrameClassification, ImagingMode, Site
from monai_bundle.core.constants import REGION_COUNT
from monai_bundle.inference.decisions import DecisionConfig
from monai_bundle.inference.scope import STOMACH_IN_WHITE_LIGHT
from monai_bundle.training.data.feature_dataset import FeatureDataset
from monai_bundle.training.data.frame_records import FrameRecord
from monai_bundle.training.data.labelled_image import LabelledImage
from monai_bundle.training.evaluation.cross_validation import CrossValidationRepeat, assign_folds

DECISION_CONFIG = DecisionConfig().apply_scope(STOMACH_IN_WHITE_LIGHT, is_atrophy=True)


def create_exam(patient, label, exam="", frame_count=4, **attributes):
    return [
        LabelledImage(
            Path(f"/absent/{patient}/{exam}{index}.jpg"),
            label,
            patient,
            exam=exam,
            attributes=tuple(attributes.items()),
        )
        for index in range(frame_count)
    ]


def create_cohort(patient_count=60):
    """Return one exam for each patient, of whom the odd-numbered ones are positive."""
    return [
        image
        for index in range(patient_count)
        for image in create_exam(
            f"p{index:02}",
            ("normal", "atrophic")[index % 2],
            Sex="FFMM"[index % 4],
            Age=str(30 + index),
            Name=f"name {index}",
        )
    ]


class ConstructedDataset(FeatureDataset):
    """One usable frame for each image, alternately of the antrum and the corpus."""

    def __init__(self, images, get_mode=lambda image: ImagingMode.WHITE):
        rng = np.random.default_rng(0)
        self.images, self.scope, self.duplicates = images, STOMACH_IN_WHITE_LIGHT, []
        self.records = []
        for index, image in enumerate(images):
            site = (Site.ANTRUM, Site.CORPUS)[index % 2]
            classification = FrameClassification(
                site=site, upper_site=site, colon_probability=0, mode=get_mode(image)
            )
            summary = SimpleNamespace(colour_statistics=rng.random(6), frame_size=(9, 9), device="")
            self.records.append(FrameRecord(image, 1, summary, None, str(index), classification))
        labels = np.array([image.label for image in images])
        self.in_scope = self.is_usable = np.ones(len(images), bool)
        self.is_other, self.is_positive = labels == "other", labels == "atrophic"
        self.region_labels = self.is_positive[:, None].repeat(REGION_COUNT, 1)
        self.patient_ids = np.unique([image.patient for image in images], return_inverse=True)[1]


def create_repeat(dataset, separation=3.0, shift=0.0, seed=0, config=DECISION_CONFIG):
    """Return scores with the class means `separation` apart, and noise by patient and frame."""
    rng = np.random.default_rng(seed)
    noise = rng.normal(size=len(dataset))[dataset.patient_ids] + rng.normal(0, 0.5, len(dataset))
    scores = shift + separation * (dataset.is_positive - 0.5) + noise
    return CrossValidationRepeat(
        assign_folds(dataset, rng),
        scores[:, None].repeat(REGION_COUNT, 1),
        dict.fromkeys(range(5), config),
    )
